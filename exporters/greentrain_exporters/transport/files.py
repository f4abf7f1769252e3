"""Files that another program polls: written whole, readable by it, and cleared away in time."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from pathlib import Path

from greentrain.core.io.atomic import write_atomically
from greentrain.ledger.layout import file_stem
from greentrain.ledger.records import Header

PREFIX = "greentrain-"
# Long enough for Prometheus to see a run's last totals, and for alerts on a dead one to fire.
KEEP_SECONDS = 3600.0
# The prefix alone would also match a site's own greentrain-static.json, or our dashboards.
_OWN_STEM = re.compile(rf"{PREFIX}([0-9a-f]{{12}}|.+@.+)")


def run_file(folder: Path, header: Header, suffix: str) -> Path:
    """The run's own file. Whichever node leads a later attempt writes over it."""
    return folder / f"{PREFIX}{file_stem(header.run_id)}{suffix}"


def node_file(folder: Path, header: Header, suffix: str) -> Path:
    return run_file(folder, header, f"@{file_stem(header.node)}{suffix}")


def replace_file(path: Path, content: bytes) -> None:
    write_atomically(path, content, 0o644)  # the reader runs as another user, whatever our umask


def sweep(folder: Path, suffix: str, older_seconds: float = KEEP_SECONDS) -> list[Path]:
    """Remove greentrain's files that no agent has touched for a while, where that is allowed."""
    removed = []
    for path in sorted(folder.glob(f"{PREFIX}*{suffix}")):
        with suppress(OSError):
            is_old = time.time() - path.stat().st_mtime > older_seconds
            if is_old and _OWN_STEM.fullmatch(path.stem):
                path.unlink()
                removed.append(path)
    return removed
