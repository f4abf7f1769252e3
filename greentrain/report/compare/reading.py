"""Finding runs and reading them, in several processes if there are many."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from greentrain.allowance.status import is_allowance, run_dirs
from greentrain.core.errors import LedgerError
from greentrain.core.formatting import listed
from greentrain.ledger import layout
from greentrain.report.analysis.run import analyse_run
from greentrain.report.analysis.summary import RunSummary, SummaryFile, summarise
from greentrain.report.compare.codecarbon_runs import read_codecarbon
from greentrain.report.compare.run_line import RunLine
from greentrain.report.model import Interval

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[str, int, int | None], None]  # what is being done, and how many of how many

RUNS_FOR_CACHE = 200  # fewer are read in a second or two
TASKS_FOR_PROCESSES = 64
MAX_PROCESSES = 4  # each takes about 40 MB, and a login node is shared
_BATCHES = 200


class RunReader:
    """Its processes last until `close`: forked again later, each would hold all that was read."""

    def __init__(self, repricing: Mapping[str, Any], progress: Progress | None) -> None:
        """`repricing` has the settings that price every run again."""
        self.repricing, self.progress = repricing, progress
        self._pool: ProcessPoolExecutor | None = None

    def each(self, title: str, function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """The results in order. `function` may run in another process."""
        results = []
        for result in self._mapped(function, tasks):
            results.append(result)
            if self.progress:
                self.progress(title, len(results), len(tasks))
        return results

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _mapped(self, function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
        processes = min(MAX_PROCESSES, os.cpu_count() or 1)
        if self._pool is None and processes > 1 and len(tasks) >= TASKS_FOR_PROCESSES:
            # Ctrl-C is for the parent, which then ends the others.
            ignore = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
            with suppress(OSError):  # a container may have no /dev/shm for the pool's semaphores
                self._pool = ProcessPoolExecutor(processes, initializer=ignore)
        if self._pool is None:
            return map(function, tasks)
        return self._pool.map(function, tasks, chunksize=1 + len(tasks) // _BATCHES)


def summary_cache() -> Path | None:
    """For runs that left no summary. It is the reader's own, who may not write in their folders."""
    with suppress(OSError, RuntimeError):  # a container's user may have no home
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := home / "greentrain" / "summaries").mkdir(0o700, parents=True, exist_ok=True)
        return folder
    return None


def read_summary(
    repricing: Mapping[str, Any], cache: Path | None, run_dir: Path
) -> RunSummary | LedgerError:
    try:
        file = SummaryFile(run_dir, cache)
        if not repricing and (stored := file.read()):
            return stored
        run = analyse_run(run_dir, 1, repricing, None)
        return file.store(run) if cache else summarise(run)
    except LedgerError as error:
        return error
    except OSError as error:
        return LedgerError(f"cannot read {run_dir}: {error.strerror}")


def read_series(repricing: Mapping[str, Any], run_dir: Path, rows: int) -> list[Interval]:
    return analyse_run(run_dir, rows, repricing, None).report.series


@dataclass
class Found:
    """All that the paths hold, before anything is left out for being there twice."""

    summaries: dict[Path, RunSummary] = field(default_factory=dict)
    rows: list[RunLine] = field(default_factory=list)  # of CodeCarbon's files
    allowances: list[Path] = field(default_factory=list)  # that were given as paths
    unread: list[str] = field(default_factory=list)  # folders
    notes: list[str] = field(default_factory=list)


def read_paths(paths: Iterable[Path], reader: RunReader) -> Found:
    found = Found()
    unread = found.unread
    folders: dict[str, tuple[Path, bool]] = {}  # by real path; and whether that very one was given
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise LedgerError(
                f"{path} does not exist. Give run directories, allowances or emissions.csv files"
            )
        if not path.is_dir():
            rows, remarks = read_codecarbon(path)
            found.rows += rows
            found.notes += remarks
            continue
        if is_allowance(path):
            found.allowances.append(path)
            runs, is_meant = sorted(run_dirs(path, found.notes)), False
        else:
            runs, closed = find_runs(path, reader.progress)
            runs, is_meant = runs or [path], len(runs) < 2
            unread += closed
        for run_dir in runs:
            folders.setdefault(os.path.realpath(run_dir), (run_dir, is_meant))
    cache = summary_cache() if len(folders) >= RUNS_FOR_CACHE and not reader.repricing else None
    read = partial(read_summary, reader.repricing, cache)
    results = reader.each("Reading runs", read, [run_dir for run_dir, _ in folders.values()])
    for (run_dir, is_meant), result in zip(folders.values(), results, strict=True):
        if isinstance(result, RunSummary):
            found.summaries[run_dir] = result
        elif is_meant:
            raise result
        else:
            unread.append(str(run_dir))
    if unread and not (found.summaries or found.rows or found.allowances):
        raise LedgerError(f"could not read {listed(unread)}.")
    if unread:
        found.notes.append(f"The total may be too low: could not read {listed(unread)}.")
    return found


def find_runs(folder: Path, progress: Progress | None = None) -> tuple[list[Path], list[str]]:
    """The runs, `folder` itself included, and the folders that could not be looked into."""
    runs: dict[Path, None] = {}
    visited = set()
    errors: list[OSError] = []
    for name, inner, files in os.walk(folder, onerror=errors.append, followlinks=True):
        try:
            status = os.stat(name)  # noqa: PTH116 (a Path costs as much as the call)
        except OSError:  # it has just been deleted
            continue
        if (identity := (status.st_dev, status.st_ino)) in visited:  # a link may lead in a circle
            inner.clear()
            continue
        visited.add(identity)
        inner.sort()
        # A job that failed as it started leaves a folder with no ledger.
        has_ledger = any(f.endswith((layout.LEDGER_SUFFIX, layout.LATEST_SUFFIX)) for f in files)
        if has_ledger and name != str(folder) and _is_attempt(path := Path(name)):
            runs[path.parent] = None
            if progress:
                progress("Finding runs", len(runs), None)
    return sorted(runs), [str(error.filename) for error in errors]


def _is_attempt(path: Path) -> bool:
    number = path.name.rpartition("-")[2]
    return number.isdecimal() and path == layout.attempt_dir(path.parent, int(number))
