"""Where things are in a run directory."""

from __future__ import annotations

import re
from pathlib import Path
from zlib import crc32

from greentrain.core.io.system_text import without_surrogates

LEDGER_SUFFIX = ".jsonl"
LATEST_SUFFIX = ".latest.json"
LOG_SUFFIX = ".log"
EXCHANGE = ".exchange"  # where tasks of `greentrain run` meet; no part of the record
CLAIM = ".starting"  # with a number: a job is beginning an attempt; no part of the record
_ATTEMPT = re.compile(r"attempt-(\d{4,9})")


def attempt_dir(run_dir: Path, attempt: int) -> Path:
    return run_dir / f"attempt-{attempt:04d}"


def earlier_file(run_dir: Path, attempt: int) -> Path:
    return attempt_dir(run_dir, attempt) / "earlier.json"


def request_file(run_dir: Path, attempt: int, number: int) -> Path:
    return attempt_dir(run_dir, attempt) / f"request-{number}.json"


def stall_dir(run_dir: Path, attempt: int, step: int) -> Path:
    return attempt_dir(run_dir, attempt) / f"stall-{step}"


def attempt_numbers(run_dir: Path) -> list[int]:
    matches = (_ATTEMPT.fullmatch(path.name) for path in run_dir.glob("attempt-*"))
    return sorted(int(match[1]) for match in matches if match)


def file_stem(text: str) -> str:
    """`text` as a file name. If that changes it, a checksum keeps two names apart."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip(".-")[:80]
    if safe == text:
        return safe
    return f"{safe}-{crc32(without_surrogates(text).encode()):08x}".lstrip("-")


def node_file(run_dir: Path, attempt: int, node: str, suffix: str) -> Path:
    return attempt_dir(run_dir, attempt) / (file_stem(node) + suffix)
