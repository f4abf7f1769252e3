"""What `greentrain top` knows of a folder of runs or an allowance, from the leads' side files."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from greentrain.allowance.status import Holding, is_allowance, read_status, run_dirs
from greentrain.cli.top.live_run import status_now
from greentrain.core.errors import GreentrainError, LedgerError
from greentrain.ledger import layout
from greentrain.ledger.reader import ledger_files, no_run_error, read_node, read_side_file
from greentrain.ledger.records import JobState, Snapshot, Status
from greentrain.report.compare.allowances import MAX_ALLOWANCES
from greentrain.report.compare.reading import find_runs

MAX_INDEXED_RUNS = 2000  # of an allowance; of a longer list, only the live ones are shown
_SEARCH_SECONDS = 5.0
_SEARCH_SHARE = 0.05  # of the time, at most, goes to looking for new runs and resumed ones


@dataclass(frozen=True)
class GroupRun:
    lead: Snapshot
    job: JobState
    path: Path  # of the lead's ledger

    @property
    def status(self) -> Status:
        return status_now(self.lead)


class LiveGroup:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_allowance = is_allowance(folder)
        self.runs: dict[Path, GroupRun] = {}
        self.allowances = {folder: read_status(folder)} if self.is_allowance else {}
        self.lacks_ended_runs = False
        self._next_search = 0.0
        self.refresh()
        if not (self.runs or self.allowances):
            raise no_run_error(folder)

    @property
    def live_runs(self) -> list[Path]:
        return [run_dir for run_dir, run in self.runs.items() if run.status == "running"]

    def refresh(self) -> None:
        """A file that cannot be read just now leaves its last figures standing."""
        began = time.monotonic()
        is_search = began >= self._next_search
        wanted = [*(self._search() if is_search else ()), *self.live_runs]
        if self.is_allowance:
            self._read_allowances()
            holders = (holding.holder for holding in self.allowances[self.folder].live)
            wanted += [Path(holder.run_dir) for holder in holders if holder.run_dir]
        for run_dir in dict.fromkeys(wanted):
            with suppress(OSError, ValueError, LedgerError):
                if run := _newest(run_dir, self.runs.get(run_dir)):
                    self.runs[run_dir] = run
        if not self.is_allowance:
            self._read_allowances()
        if is_search:
            now = time.monotonic()
            self._next_search = now + max(_SEARCH_SECONDS, (now - began) / _SEARCH_SHARE)

    def _search(self) -> list[Path]:
        if not self.is_allowance:
            return find_runs(self.folder)[0]
        found = list(islice(run_dirs(self.folder), MAX_INDEXED_RUNS + 1))
        self.lacks_ended_runs = len(found) > MAX_INDEXED_RUNS
        return [] if self.lacks_ended_runs else found

    def _read_allowances(self) -> None:
        named = (run.job.allowance.folder for run in self.runs.values() if run.job.allowance)
        folders = [self.folder] if self.is_allowance else map(Path, sorted(set(named)))
        for folder in islice(folders, MAX_ALLOWANCES):
            with suppress(GreentrainError, ValueError):
                self.allowances[folder] = read_status(folder)

    def unread_holders(self) -> list[Holding]:
        """Live runs of the allowance whose folders cannot be read, as another user's may not be."""
        live = self.allowances[self.folder].live if self.is_allowance else ()
        return [holding for holding in live if Path(holding.holder.run_dir) not in self.runs]


def _newest(run_dir: Path, known: GroupRun | None) -> GroupRun | None:
    """The newest attempt whose lead has left figures; None if nothing is new."""
    for number in reversed(layout.attempt_numbers(run_dir)):
        if known and known.path.parent == layout.attempt_dir(run_dir, number):
            lead = read_side_file(known.path)
            return GroupRun(lead, lead.job, known.path) if lead and lead.job else None
        for path in ledger_files(run_dir, number):
            if (lead := read_side_file(path) or _from_ledger(path)) and lead.job:
                return GroupRun(lead, lead.job, path)
    return None


def _from_ledger(path: Path) -> Snapshot | None:
    node = read_node(path, max_readings=1)
    return node.snapshot if node else None
