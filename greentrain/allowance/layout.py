"""Where things are in an allowance's folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

TERMS = ("allowance.terms", "allowance.terms.copy")
LOG = "log"  # numbered segments, each with its opening books, its drafts, and numbered entries
BOOKS = "books"
DRAFTS = "drafts"
COPIES = "copies"  # the books as each user last left them
RUNS = "runs"  # a file for each run directory; the only part that grows
_NUMBER = re.compile(r"0|[1-9][0-9]{0,14}")


def segment(folder: Path, number: int) -> Path:
    return folder / LOG / str(number)


def numbers(names: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in names if _NUMBER.fullmatch(name))
