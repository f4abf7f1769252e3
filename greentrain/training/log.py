"""A rank's messages: through `logging` where the script has set that up, else to stderr."""

from __future__ import annotations

import logging
import sys
from contextlib import suppress

_logger = logging.getLogger("greentrain")


def warn(text: str) -> None:
    _logger.warning("greentrain: %s", text)


def inform(text: str) -> None:
    if _logger.level != logging.NOTSET or (
        _logger.isEnabledFor(logging.INFO) and _logger.hasHandlers()
    ):
        _logger.info("greentrain: %s", text)
        return
    with suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
        sys.stderr.write(f"greentrain: {text}\n")
        sys.stderr.flush()
