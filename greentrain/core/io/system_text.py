"""Text from the system, such as a path or a variable, whose bytes may not be UTF-8.

Python keeps such bytes as lone surrogates, which msgspec neither writes nor reads.
"""

from __future__ import annotations

import re
from typing import Any

import msgspec

_SURROGATE = re.compile("[\ud800-\udfff]")


def without_surrogates(value: Any) -> Any:
    """Text, or lists and dictionaries of it, with a question mark for each such byte."""
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_surrogates(item) for item in value]
    return _SURROGATE.sub("?", value) if isinstance(value, str) else value


def to_json(value: object) -> bytes:
    """JSON from which `from_json` gets the very same text back."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        import json

        return json.dumps(msgspec.to_builtins(value)).encode()


def from_json(text: bytes | str, kind: Any) -> Any:
    """Raises ValueError or msgspec.DecodeError if it is no `kind`."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        import json

        return msgspec.convert(json.loads(text), kind)
