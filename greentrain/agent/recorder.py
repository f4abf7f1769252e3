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
from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import MeterAdded, Methods, Snapshot
from greentrain.ledger.writer import LedgerWriter

SIDE_FILE_SECONDS = 0.9  # just under the longest tick, so that none is skipped


class Recorder:
    """Owns the ledger's cadence: which readings are kept, and when the side file is written."""

    def __init__(
        self,
        assignment: Assignment,
        writer: LedgerWriter,
        node: Node,
        notices: Notices,
        predecessor: NodeLedger | None,
    ) -> None:
        self._writer = writer
        self._node = node
        self._notices = notices
        self._restarts = assignment.restarts
        self._earlier_joules, self._earlier_energy = earlier_use(
            Path(assignment.run_dir), node.header.attempt, node.header.node
        )
        self._meters_written = len(predecessor.meters) if predecessor else 0
        self._methods: list[Method] = []
        self._next_reading = self._next_job = self._next_side_file = 0.0

    @property
    def is_due(self) -> bool:
        return self._node.time >= min(self._next_reading, self._next_side_file)

    def make_due(self) -> None:
        self._next_reading = self._next_side_file = 0.0

    def snapshot(self, lead: Lead | None) -> Snapshot:
        node = self._node
        ranks, nodes = node.ranks.numbers, tuple(lead.totals.nodes) if lead else ()
        if len(ranks) > len(node.header.ranks) or len(nodes) > len(node.header.nodes):
            node.header = replace(node.header, ranks=ranks, nodes=nodes or node.header.nodes)
            self._writer.append(node.header)  # some have joined late
        reading = node.reading()
        snapshot = Snapshot(
            time=reading.time,
            header=node.header,
            status=node.status,
            pid=os.getpid(),
            machine=machine_id(),
            born=birth(os.getpid()),
            meters=node.totals.meters,
            states=node.totals.states,
            reading=reading,
            earlier_joules=self._earlier_joules,
            earlier_energy=self._earlier_energy,
            phase=node.timeline.phase,
            phases=dict(node.timeline.phases),
            step_seconds=node.timeline.step_seconds,
            step_energy=node.timeline.step_energy,
            faults=dict(self._notices.faults),
            agent_restarts=self._restarts,
        )
        return lead.add_to(snapshot) if lead else snapshot

    def record(self, snapshot: Snapshot) -> None:
        """Write what is due. Readings thin out with the run's age, to one a minute."""
        now, ended = snapshot.time, snapshot.status != "running"
        age = now - snapshot.header.time
        self._record_meters(snapshot)
        if ended or now >= self._next_reading:
            self._writer.append(snapshot.reading)
            self._next_reading = now + min(60.0, max(0.5, age / 100))
        if snapshot.job and (ended or now >= self._next_job):
            self._writer.append(snapshot.job)
            self._next_job = now + min(600.0, max(1.0, age / 50))
        if ended:
            self._writer.append(snapshot)
        self._writer.replace_side_file(snapshot)
        self._next_side_file = now + SIDE_FILE_SECONDS

    def _record_meters(self, snapshot: Snapshot) -> None:
        for meter in snapshot.meters[self._meters_written :]:
            self._writer.append(MeterAdded(time=snapshot.time, meter=meter))
            self._meters_written += 1
        methods = [state.method for state in snapshot.states]
        if methods != self._methods:
            self._methods = methods
            self._writer.append(Methods(time=snapshot.time, methods=methods))
