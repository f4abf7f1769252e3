"""Measures one node, and says what it has used."""

from __future__ import annotations

import time

from msgspec.structs import replace

from greentrain.agent.ipc.gpu_levels import node_levels
from greentrain.agent.ipc.protocol import Assignment, NodeReport, mean_loss, shared_precisions
from greentrain.agent.measuring.gpu_marks import GpuMarks
from greentrain.agent.measuring.meter_totals import MeterTotals
from greentrain.agent.measuring.ranks import Ranks
from greentrain.agent.measuring.timeline import Timeline
from greentrain.agent.notices import Notices
from greentrain.control.types import Notice, Sharing
from greentrain.core.processes import machine_id
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.node import NodeHardware
from greentrain.ledger.overlap import metering_of, shared_joules
from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import Header, Reading, Status
from greentrain.settings import Settings

_READ_WAIT_SECONDS = 0.05
_FINAL_READ_WAIT_SECONDS = 0.5


class Node:
    """Owns the node's samples. Each takes the meters' totals and the ranks' marks at one time."""

    def __init__(
        self,
        header: Header,
        assignment: Assignment,
        settings: Settings,
        ranks: Ranks,
        hardware: NodeHardware,
        notices: Notices,
        predecessor: NodeLedger | None,
    ) -> None:
        clock_offset = assignment.clock_offset
        self.header = header
        self.hardware = hardware
        self.status: Status = "running"
        self.time = time.monotonic() + clock_offset  # of the latest sample
        if predecessor:
            hardware.keep({meter.id for meter in predecessor.meters})
        states = hardware.read(0.0) if predecessor else ()
        first = {meter.id: state for meter, state in zip(hardware.meters, states, strict=False)}
        self.totals = MeterTotals(predecessor, self.time, first)
        snapshot = predecessor.snapshot if predecessor else None
        self.timeline = Timeline(
            header.time - clock_offset,
            self.time - clock_offset,
            self.totals.energy,
            snapshot.phases if snapshot else {},
            settings.scope,
            header.pue,
        )
        if predecessor:  # it has counted the marks so far; only the phase in force is still needed
            now = self.time - clock_offset
            self.timeline.add(now, self.totals.energy, ranks.read_marks(now)[-1:])
        self.ranks = ranks
        self._notices = notices
        self._replicas = settings.replicas
        self._clock_offset = clock_offset
        self._index = assignment.node_index
        self._gpu_marks = GpuMarks()
        self._asked_level = 1.0
        self._asked_each: tuple[float, ...] = ()
        self._devices = {device for rank in ranks.all for device in rank.hello.view.devices}

    def sample(self, final: bool = False) -> None:
        ranks = self.ranks.all  # one may have joined late
        self._add_devices([d for r in ranks for d in (*r.hello.view.devices, *r.state.devices)])
        states = self.hardware.read(_FINAL_READ_WAIT_SECONDS if final else _READ_WAIT_SECONDS)
        now = time.monotonic()
        self.time = now + self._clock_offset
        self.totals.update(self.hardware.meters, states)
        marks, until = self.ranks.read_marks(now, final), self.ranks.timing.marks.known_until
        self.timeline.add(now, self.totals.energy, marks, final, until)
        self._gpu_marks.add(now, self.hardware.meters, states, marks, until)
        self.collect_notices()

    def collect_notices(self) -> None:
        for found in self.hardware.take_notices():
            self._notices.add(Notice(found.key, found.text, found.warning))
        for rank in self.ranks.all:
            for notice in rank.state.notices:
                self._notices.add_once(notice)

    def set_level(self, level: float, packed: Sharing | None) -> None:
        each = node_levels(packed, self._index) if packed else ()
        if (level, each) != (self._asked_level, self._asked_each) and self.status == "running":
            self._asked_level, self._asked_each = level, each
            self.hardware.set_level(level, each)

    def note_restored_caps(self) -> None:
        """Once the hardware is closed, show each cap as it was left. Totals stay as they are."""
        self.totals.update_caps(self.hardware.meters, self.hardware.read(0.0))

    def reading(self) -> Reading:
        timing, steps = self.ranks.timing, self.ranks.timing.marks.newest.step
        caps = [state.cap_watts for state in self.totals.states]
        while caps and caps[-1] is None:
            caps.pop()
        return Reading(
            time=round(self.time, 3),
            step=timing.state.progress(self.header.first_step, steps),
            executed_steps=steps,
            tokens=self.ranks.tokens() / self._replicas,
            joules=[_short(state.joules) for state in self.totals.states],
            caps=[_short(cap) for cap in caps],
        )

    def report(self) -> NodeReport:
        states = [rank.state for rank in self.ranks.all]
        mark, meters = self.timeline.mark, self.totals.meters
        end = None if self.status == "running" else self.time
        return NodeReport(
            node=self.header.node,
            index=self._index,
            status=self.status,
            seconds=self.time - self.header.time,
            energy=self.totals.energy,
            filled_joules=self.totals.filled_gpu_joules,
            shortfall_joules=self.totals.shortfall_joules,
            most_gpu_watts=self.totals.most_gpu_watts,
            metering=metering_of(machine_id(), self.header.time, end, meters),
            shared_joules=shared_joules(meters, [_short(s.joules) for s in self.totals.states]),
            mark=replace(mark, tokens=self.ranks.tokens(mark.step) / self._replicas),
            gpus=self._gpu_marks.report(self.ranks.all),
            executed_steps=self.ranks.timing.marks.newest.step,
            newest_step=max(rank.marks.newest.step for rank in self.ranks.all),
            finished_step=max(rank.marks.finished.step for rank in self.ranks.all),
            waiting_at=max(
                (s.waiting_at for s in states if s.waiting_at is not None), default=None
            ),
            tokens=self.ranks.tokens() / self._replicas,
            phase=self.timeline.overhead_phase,
            phases=self.timeline.overheads,
            devices=sum(meter.devices for meter in self.totals.meters),
            ranks=len(states),
            covered_ranks=max(len(states), self.ranks.on_node),
            methods=self.totals.methods(gpu=True),
            host_methods=self.totals.methods(gpu=False),
            lever=self.hardware.lever,
            asked_level=self._asked_level,
            level=self.hardware.level,
            precisions=shared_precisions([state.precisions for state in states]),
            loss=mean_loss([state.loss for state in states]),
            verdict_index=min(state.verdict_index for state in states),
            notices=tuple(self._notices.latest_warnings),
        )

    def _add_devices(self, devices: list[DeviceRef]) -> None:
        if new := [device for device in dict.fromkeys(devices) if device not in self._devices]:
            self._devices.update(new)
            self.hardware.add_devices(new)


def _short(value: float | None) -> float | None:
    """Rounded well below any sensor's error, to keep a month's ledger small."""
    if value is None:
        return None
    return round(value) if value >= 1e5 or value == int(value) else round(value, 3)
