"""What `greentrain top` knows of a run. It reads the lead's ledger once, then only side files."""

from __future__ import annotations

import time
from pathlib import Path

from greentrain.core.errors import LedgerError
from greentrain.ledger import layout
from greentrain.ledger.reader import (
    NodeLedger,
    is_live,
    ledger_files,
    read_node,
    read_run,
    read_side_file,
)
from greentrain.ledger.recorded_settings import recorded_settings
from greentrain.ledger.records import Action, JobState, Note, Snapshot, Status
from greentrain.settings import Settings

MAX_HISTORY = 2000


def status_now(lead: Snapshot) -> Status:
    return "interrupted" if lead.status == "running" and not is_live(lead) else lead.status


class LiveRun:
    """Holds the figures of a run's newest attempt. `refresh` follows it on after a resume."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.settings = Settings()
        self.nodes: dict[Path, Snapshot] = {}
        self.history: list[JobState] = []
        self.actions: list[Action] = []
        self.warnings: list[str] = []
        self._attempt = 0
        self._faults: set[str] = set()
        self._lead_path = Path()  # known once there are `nodes`
        self.refresh()
        if not self.nodes:
            read_run(run_dir, max_readings=1)  # raises if this is no run directory
            raise LedgerError(
                f"{run_dir} has no live figures from its lead node. If the run has just begun, "
                "try again in a moment; greentrain report reads what there is"
            )

    @property
    def lead(self) -> Snapshot:
        return self.nodes[self._lead_path]

    @property
    def job(self) -> JobState:
        return self.history[-1]

    @property
    def status(self) -> Status:
        return status_now(self.lead)

    @property
    def age_seconds(self) -> float:
        return max(0.0, time.time() - self.lead.time)

    def refresh(self) -> None:
        """A file that cannot be read just now leaves its last figures standing."""
        for number in reversed(layout.attempt_numbers(self.run_dir)):
            if number <= self._attempt or self._enter(number):
                break
        if not self.nodes:
            return
        for path in ledger_files(self.run_dir, self._attempt):
            ended = path in self.nodes and self.nodes[path].status != "running"
            if not ended and (snapshot := read_side_file(path) or self._from_ledger(path)):
                self.nodes[path] = snapshot
        self._follow(self.lead)

    def _from_ledger(self, path: Path) -> Snapshot | None:
        node = None if path in self.nodes else read_node(path, max_readings=1)
        return node.snapshot if node else None

    def _enter(self, attempt: int) -> bool:
        for path in ledger_files(self.run_dir, attempt):
            side = read_side_file(path)
            node = read_node(path, max_readings=1) if side is None or side.header.lead else None
            if node and node.snapshot and node.snapshot.job:
                self._attempt, self._lead_path = attempt, path
                self.nodes = {path: node.snapshot}
                self.settings = recorded_settings(node.header)
                self.history = [*node.of_type(JobState), node.snapshot.job]
                self.actions = node.of_type(Action)
                self._read_warnings(node)
                return True
        return False

    def _follow(self, lead: Snapshot) -> None:
        if lead.job and lead.job.time >= self.job.time and lead.job != self.job:
            self.history.append(lead.job)
        if len(self.history) > MAX_HISTORY:
            self.history = self.history[:-1:2] + self.history[-1:]
        known = self.actions[-len(lead.actions) :]
        self.actions += [action for action in lead.actions if action not in known]
        if set(lead.faults) - self._faults and (node := read_node(self._lead_path, max_readings=1)):
            self._read_warnings(node)
            self._faults |= set(lead.faults)

    def _read_warnings(self, node: NodeLedger) -> None:
        notes = [note for note in node.of_type(Note) if note.warning and note.key != "stall"]
        self.warnings = [note.text for note in notes]
        self._faults = {note.key for note in notes}
