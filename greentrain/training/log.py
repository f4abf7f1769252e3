"""A rank's messages: through `logging` where the script has set that up, else to stderr."""

from __future__ import annotations

import logging
import sys
import threading
from contextlib import suppress

_logger = logging.getLogger("greentrain")
command_runs = threading.Event()  # under `greentrain run`, which cannot see the command's bars


def warn(text: str) -> None:
    _log(logging.WARNING, text)


def inform(text: str) -> None:
    has_handler = _logger.isEnabledFor(logging.INFO) and _logger.hasHandlers()
    if has_handler or _logger.level != logging.NOTSET:
        _log(logging.INFO, text)
    else:
        _write(f"{_line_break()}greentrain: {text}\n")


def _log(level: int, text: str) -> None:
    if _logger.isEnabledFor(level):
        _write(_line_break())
        _logger.log(level, "greentrain: %s", text)


def _line_break() -> str:
    """A progress bar never ends its line. tqdm's own `write` takes a lock, and so could hang."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return "\n" if command_runs.is_set() or getattr(tqdm, "_instances", None) else ""


def _write(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
        sys.stderr.write(text)
        sys.stderr.flush()
