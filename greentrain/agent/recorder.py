"""Decides what goes into the node's ledger, and builds its snapshots."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import Assignment
from greentrain.agent.lead.lead import Lead
from greentrain.agent.measuring.node import Node
from greentrain.agent.notices import Notices
from greentrain.core.energy import Method
from greentrain.core.processes import birth, machine_id
from greentrain.ledger.attempts import earlier_use
from greentrain.ledger.overlap import by_meter
from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import Header, MeterAdded, Methods, Snapshot
from greentrain.ledger.requests import with_changes
from greentrain.ledger.writer import LedgerWriter

SIDE_FILE_SECONDS = 0.9  # just under the longest tick, so that none is skipped


class Recorder:
    """Owns the node's ledger: which readings are kept, and when the side file is written."""

    def __init__(
        self,
        assignment: Assignment,
        node: Node,
        lead: Lead | None,
        notices: Notices,
        predecessor: NodeLedger | None,
    ) -> None:
        self.writer = LedgerWriter(assignment.node_file(), notices.warn)
        self.parts: tuple[float, ...] = ()  # that the node counts, of meters that others read too
        self._node, self._lead = node, lead
        self._notices = notices
        self._restarts = assignment.restarts
        self._earlier_joules, self._earlier_energy = earlier_use(
            Path(assignment.run_dir), node.header.attempt, node.header.node
        )
        self._meters_written = len(predecessor.meters) if predecessor else 0
        self._methods: list[Method] = []
        self._next_reading = self._next_job = self._next_side_file = 0.0
        self._header = self._header_now()
        self.writer.append(self._header)

    @property
    def is_due(self) -> bool:
        return self._node.time >= min(self._next_reading, self._next_side_file)

    def make_due(self) -> None:
        self._next_reading = self._next_side_file = 0.0

    def record(self) -> Snapshot:
        """Write what is due of a new snapshot. Readings thin out with age, to one a minute."""
        snapshot = self._snapshot()
        now, ended = snapshot.time, snapshot.status != "running"
        age = now - snapshot.header.time
        self._record_changes(snapshot)
        if ended or now >= self._next_reading:
            self.writer.append(snapshot.reading)
            self._next_reading = now + min(60.0, max(0.5, age / 100))
        if snapshot.job and (ended or now >= self._next_job):
            self.writer.append(snapshot.job)
            self._next_job = now + min(600.0, max(1.0, age / 50))
        if ended:
            self.writer.append(snapshot)
        self.writer.replace_side_file(snapshot)
        self._next_side_file = now + SIDE_FILE_SECONDS
        return snapshot

    def _record_changes(self, snapshot: Snapshot) -> None:
        if snapshot.header != self._header:  # ranks or nodes have joined late
            self._header = snapshot.header
            self.writer.append(snapshot.header)
        for meter in snapshot.meters[self._meters_written :]:
            self.writer.append(MeterAdded(time=snapshot.time, meter=meter))
            self._meters_written += 1
        methods = [state.method for state in snapshot.states]
        if methods != self._methods:
            self._methods = methods
            self.writer.append(Methods(time=snapshot.time, methods=methods))

    def _header_now(self) -> Header:
        header = self._node.header
        ranks = sorted(rank.hello.rank for rank in self._node.ranks.all)
        nodes = dict.fromkeys((header.node, *self._lead.totals.nodes)) if self._lead else ()
        settings = with_changes(
            header.settings, self._lead.requests.state.changes if self._lead else ()
        )
        return replace(header, ranks=tuple(ranks), nodes=tuple(nodes), settings=settings)

    def _snapshot(self) -> Snapshot:
        node, reading = self._node, self._node.reading()
        snapshot = Snapshot(
            time=reading.time,
            header=self._header_now(),
            status=node.status,
            aborted=node.is_aborted,
            hands_over=node.header.wrapper and node.ranks.timing.state.handed_over,
            pid=os.getpid(),
            machine=machine_id(),
            born=birth(os.getpid()),
            meters=node.totals.meters,
            states=node.totals.states,
            reading=reading,
            earlier_joules=self._earlier_joules,
            earlier_energy=self._earlier_energy,
            parts=by_meter(node.totals.meters, self.parts),
            phase=node.timeline.phase,
            phases=dict(node.timeline.phases),
            step_seconds=node.timeline.step_seconds,
            step_energy=node.timeline.step_energy,
            faults=dict(self._notices.faults),
            agent_restarts=self._restarts,
            activity=node.activity.now(node.ranks.all, node.timeline, node.hardware),
        )
        return self._lead.add_to(snapshot) if self._lead else snapshot
