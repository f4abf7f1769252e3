"""From a checkpoint back to its run: the folder to go on in, and what the run has spent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.energy import Totals
from greentrain.core.errors import LedgerError
from greentrain.ledger.attempts import History, beyond, read_history
from greentrain.ledger.lineage import by_run, copy_key, merged, other_runs, read_lineage
from greentrain.ledger.reader import is_live
from greentrain.ledger.records import Header, Lineage
from greentrain.settings import Settings
from greentrain.training.default_dirs import default_places
from greentrain.training.resume.checkpoint_state import Origin
from greentrain.training.resume.kept_settings import without_services
from greentrain.training.resume.new_run import branches_off

_MOST_SEARCHED = 200  # of the newest runs in a default folder, for a checkpoint that names none
_RECORD_LAG_SECONDS = 2.0  # by which a killed attempt's checkpoint may be ahead of its ledger


class FoundRun(Struct, frozen=True):
    lineage: Lineage  # what a run in another folder takes over
    home: Path | None = None  # where the run may go on instead


def find_run(origin: Origin, steps: int, settings: Settings) -> FoundRun:
    """`steps` is the checkpoint's. A job that branches off takes over only what led up to it."""
    saved = without_services(origin.lineage)
    if (found := _find(origin)) is None:
        return FoundRun(saved)
    run_dir, history, recorded = found
    if not is_ours(run_dir):
        recorded = without_services(recorded)
    is_branch = branches_off(run_dir, history, steps, settings)
    home = run_dir if is_ours(run_dir) and not is_branch else None
    if is_branch or any(map(is_live, history.snapshots)):
        # An attempt that ended at the checkpoint's step also knows what saving it cost.
        ends = {(item.id, item.steps) for item in saved.attempts}
        exact = (item for item in recorded.attempts if (item.id, item.steps) in ends)
        attempts, settings_ = merged(saved.attempts, exact), saved.settings or recorded.settings
        return FoundRun(replace(saved, attempts=attempts, settings=settings_), home)
    return FoundRun(replace(recorded, attempts=merged(saved.attempts, recorded.attempts)), home)


def includes(lineage: Lineage, run_id: str, origin: Origin) -> bool:
    """Whether the run `run_id`, with this past, already counts the checkpoint's spending."""
    last = origin.lineage.attempts[-1:]
    known = {name for item in lineage.attempts for name in (item.id, item.run_id)}
    return origin.run_id == run_id or all(item.id in known for item in last)


def joined(own: Lineage, other: Lineage, header: Header) -> Lineage:
    """`own`, the past of the attempt with this header, with what `other` knows beyond it."""
    known = {item.id: item.totals.seconds + _RECORD_LAG_SECONDS for item in own.attempts}
    others = (item for item in other.attempts if item.id not in (header.run_id, header.identity))
    new = (item for item in others if item.totals.seconds > known.get(item.id, -1.0))
    return replace(own, attempts=merged(own.attempts, new))


def carried_runs(lineage: Lineage, run_id: str) -> dict[str, Totals]:
    """What the lead must count beside the folder's own record, by run."""
    runs = by_run(lineage.attempts)
    copied = beyond(runs.get(run_id, Totals()), lineage.recorded)
    return other_runs(runs, run_id) | ({copy_key(run_id): copied} if copied.seconds > 1e-3 else {})


def is_ours(run_dir: Path) -> bool:
    with suppress(OSError):
        return run_dir.stat().st_uid == os.geteuid() and os.access(run_dir, os.W_OK | os.X_OK)
    return False


def _find(origin: Origin) -> tuple[Path, History, Lineage] | None:
    """Of several copies of the folder, the nearest that has the checkpoint's attempt."""
    found = []
    for folder in dict.fromkeys(_candidates(origin)):
        with suppress(OSError, ValueError, LedgerError):
            history = read_history(folder)
            if history and history.header.run_id == origin.run_id:
                found.append((folder, history, lineage := read_lineage(folder)))
                if includes(lineage, "", origin):
                    return found[-1]
    return found[0] if found else None


def _candidates(origin: Origin) -> Iterator[Path]:
    for folder in origin.folders:
        with suppress(OSError):  # the working folder may have been deleted
            yield Path(folder).absolute()
    for place in default_places():
        if origin.folders:
            yield place / Path(origin.folders[-1]).name
            continue
        with suppress(OSError):
            runs = sorted(place.iterdir(), key=lambda run: run.lstat().st_mtime, reverse=True)
            yield from runs[:_MOST_SEARCHED]
