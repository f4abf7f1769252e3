"""The run directories under a folder, however deep."""

from __future__ import annotations

import os
from pathlib import Path

from greentrain.ledger import layout
from greentrain.ledger.reader import ledger_files


def find_runs(folder: Path) -> tuple[list[Path], list[str]]:
    """The runs, `folder` itself included, and the folders that could not be looked into."""
    runs, visited = [], set()
    errors: list[OSError] = []
    for name, inner, _ in os.walk(folder, onerror=errors.append, followlinks=True):
        path = Path(name)
        if (real := path.resolve()) in visited:  # a link may lead in a circle
            inner.clear()
            continue
        visited.add(real)
        inner.sort()
        # A job that failed as it started leaves a folder with no ledger.
        if any(ledger_files(path, number) for number in layout.attempt_numbers(path)):
            runs.append(path)
    return runs, [str(error.filename) for error in errors]
