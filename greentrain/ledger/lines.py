"""One record as one line of JSON that ends in a checksum of itself."""

from __future__ import annotations

from functools import cache
from zlib import crc32

import msgspec

from greentrain.core.io.system_text import without_surrogates
from greentrain.ledger.records import Record

MAX_LINE_BYTES = 4 << 20
READING_PREFIX = b'{"type":"reading"'
_SEAL = b',"crc":"%08x"}'
_SEAL_LENGTH = len(_SEAL % 0)


class DamagedLine(ValueError):
    """The line is torn, or differs from what was written."""


@cache
def _decoder() -> msgspec.json.Decoder[Record]:
    """Built on first use, since a new run's start reads no ledger."""
    return msgspec.json.Decoder(Record)


def _sealed(body: bytes) -> bytes:
    return body + _SEAL % crc32(body)


def encode_line(record: Record) -> bytes:
    try:
        text = msgspec.json.encode(record)
    except UnicodeEncodeError:
        text = msgspec.json.encode(without_surrogates(msgspec.to_builtins(record)))
    return _sealed(text[:-1]) + b"\n"


def decode_line(line: bytes) -> Record | None:
    """None for an intact record that only a later version understands."""
    line = line.rstrip().lstrip(b"\0")  # a crash can leave a run of zeros on NFS
    if not line.endswith(_SEAL % crc32(line[:-_SEAL_LENGTH])):
        raise DamagedLine
    try:
        return _decoder().decode(line)
    except msgspec.ValidationError:
        return None
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise DamagedLine from None
