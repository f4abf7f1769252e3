"""The lead's sum over all nodes, whose reports come late, unevenly or not at all."""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from statistics import fmean

from greentrain.agent.ipc.protocol import NodeMark, NodeReport
from greentrain.agent.lead.shared_meters import SharedMeters
from greentrain.agent.measuring.meter_totals import doubt_ratio
from greentrain.control.types import GpuMark
from greentrain.core.energy import Energy, Lever, PhaseTotal
from greentrain.ledger.overlap import Metering, least_parts, share_out

_POWER_WINDOW_SECONDS = 2.0


class NodeTotals:
    def __init__(self, report: NodeReport, now: float) -> None:
        self.report = report
        self.silent = False
        self.energy = report.energy  # as reported, or as charged while it was silent
        self.watts = Energy()
        self._marks = deque([NodeMark(), report.mark], maxlen=16)
        self._samples = deque([(0.0, Energy()), (report.seconds, report.energy)], maxlen=64)
        self._began = now - report.seconds
        self.doubles = SharedMeters()
        self.doubles.update(report)

    def update(self, report: NodeReport, now: float) -> None:
        if report.seconds <= self.report.seconds and report.status == self.report.status:
            return
        self.report = report
        self.doubles.update(report)
        self.energy += report.energy.minus(self.energy)
        # Clocks differ between nodes. The report that came fastest places the node's start best.
        self._began = min(self._began, now - report.seconds)
        if report.mark.step > self._marks[-1].step:
            self._marks.append(report.mark)
        samples = self._samples
        while len(samples) > 1 and report.seconds - samples[1][0] >= _POWER_WINDOW_SECONDS:
            samples.popleft()
        seconds = max(report.seconds - samples[0][0], 1e-3)
        self.watts = report.energy.minus(samples[0][1]).times(1 / seconds)
        samples.append((report.seconds, report.energy))

    @property
    def running(self) -> bool:
        return self.report.status == "running"

    def age_seconds(self, now: float) -> float:
        return max(0.0, now - self._began - self.report.seconds) if self.running else 0.0

    def unreported(self, now: float) -> Energy:
        """What it has probably used beyond `energy`."""
        expected = self.report.energy + self.watts.times(self.age_seconds(now))
        return expected.minus(self.energy)

    @property
    def counted(self) -> Energy:
        """`energy` without what other nodes count."""
        if not self.doubles.spans:
            return self.energy
        guessed = self.doubles.counted(self.energy.minus(self.report.energy), lately=True)
        return self.doubles.counted(self.report.energy) + guessed

    def counted_gpu(self, joules: float) -> float:
        return self.doubles.counted(Energy(joules)).gpu_joules or 0.0

    @property
    def doubt_joules(self) -> float:
        guessed = self.energy.minus(self.report.energy).gpu_joules or 0.0
        ratio = doubt_ratio(self.watts.gpu_joules, self.report.most_gpu_watts)
        return self.counted_gpu(self.report.doubt_joules + ratio * guessed)

    def at_step(self, step: int) -> NodeMark:
        """Interpolated between the marks it reported, or carried on from the last two."""
        pairs = [pair for pair in pairwise(self._marks) if pair[0].step < pair[1].step]
        if not pairs:
            return NodeMark(step)
        low, high = next((pair for pair in pairs if pair[1].step >= step), pairs[-1])
        if step < low.step:
            low, high = NodeMark(), low
        share = (step - low.step) / (high.step - low.step)
        return NodeMark(
            step,
            low.tokens + share * (high.tokens - low.tokens),
            low.seconds + share * (high.seconds - low.seconds),
            low.energy + high.energy.minus(low.energy).times(share),
        )


class JobTotals:
    def __init__(self) -> None:
        self.tracks: dict[str, NodeTotals] = {}
        self._watches: list[Metering] = []

    def update(self, report: NodeReport, now: float) -> None:
        if track := self.tracks.get(report.node):
            track.update(report, now)
        else:
            self.tracks[report.node] = NodeTotals(report, now)

    def share_out(self) -> None:
        """Settle which node counts a meter that several read. The lead's word is the freshest."""
        tracks = sorted(self.tracks.values(), key=lambda track: track.report.index)
        watching = [(track, track.report.watch) for track in tracks if track.report.watch]
        if (watches := [watch for _, watch in watching]) != self._watches:
            self._watches = watches
            for (track, _), spans in zip(watching, share_out(watches), strict=True):
                track.doubles.spans = spans

    @property
    def parts(self) -> dict[str, tuple[float, ...]]:
        spans = {name: track.doubles.spans for name, track in self.tracks.items()}
        return {name: least_parts(found) for name, found in spans.items() if found}

    @property
    def sharing_gpus(self) -> list[str]:
        """The nodes that have a GPU of another, and so are no machines of their own."""
        return [name for name, t in self.tracks.items() if t.doubles.spans and t.doubles.devices]

    @property
    def machines(self) -> int:
        return len(self.tracks) - len(self.sharing_gpus)

    @property
    def devices(self) -> int:
        doubled = sum(self.tracks[name].doubles.devices for name in self.sharing_gpus)
        return sum(report.devices for report in self.reports) - round(doubled)

    @property
    def filled_joules(self) -> float:
        return sum(t.counted_gpu(t.report.filled_joules) for t in self.tracks.values())

    def charge_the_silent(self, now: float, patience_seconds: float) -> None:
        for track in self.tracks.values():
            track.silent = track.age_seconds(now) > patience_seconds
            if track.silent:
                track.energy += track.unreported(now)

    @property
    def reports(self) -> list[NodeReport]:
        return [track.report for track in self.tracks.values()]

    @property
    def heard(self) -> list[NodeReport]:
        """The reports of the nodes that still speak, or of all if none does."""
        live = [t.report for t in self.tracks.values() if t.running and not t.silent]
        return live or self.reports

    @property
    def energy(self) -> Energy:
        return sum((track.counted for track in self.tracks.values()), Energy())

    def unreported(self, now: float) -> Energy:
        parts = (t.doubles.counted(t.unreported(now), lately=True) for t in self.tracks.values())
        return sum(parts, Energy())

    @property
    def doubt_joules(self) -> float:
        """What silent GPUs and silent nodes may have drawn beyond what they were charged."""
        return sum(track.doubt_joules for track in self.tracks.values())

    @property
    def watts(self) -> Energy:
        parts = (t.doubles.counted(t.watts, lately=True) for t in self.tracks.values())
        return sum(parts, Energy())

    def mark(self) -> NodeMark:
        """The job's totals at the latest step that all nodes have reported."""
        step = min(report.mark.step for report in self.heard)
        tracks = self.tracks.values()
        marks = [track.at_step(step) for track in tracks]
        energies = (t.doubles.counted(mark.energy) for t, mark in zip(tracks, marks, strict=True))
        return NodeMark(
            step,
            sum(mark.tokens for mark in marks),
            fmean(mark.seconds for mark in marks),
            sum(energies, Energy()),
        )

    def phases(self) -> dict[str, PhaseTotal]:
        totals: dict[str, PhaseTotal] = {}
        for track in self.tracks.values():
            for name, part in track.report.phases.items():
                total = totals.get(name, PhaseTotal())
                totals[name] = PhaseTotal(
                    max(total.count, part.count),
                    max(total.seconds, part.seconds),
                    total.energy + track.doubles.counted(part.energy),
                )
        return totals

    def lever(self) -> Lever | None:
        """Only if every node with GPUs has one: slowing some would keep the others waiting."""
        wanted = [report.lever for report in self.heard if report.devices]
        levers = [lever for lever in wanted if lever is not None]
        if not levers or len(levers) < len(wanted) or len({lever.kind for lever in levers}) > 1:
            return None
        lowest = max(lever.lowest_level for lever in levers)
        return Lever(levers[0].kind, fmean(lever.found for lever in levers), lowest)

    def level(self, asked: float) -> float | None:
        """As read back, once every node has acted on `asked`."""
        reports = [report for report in self.heard if report.lever]
        levels = [
            (report.level, len(report.gpus) or 1)
            for report in reports
            if report.asked_level == asked and report.level is not None
        ]
        if len(levels) < len(reports):
            return None
        gpus = sum(count for _, count in levels)
        return sum(level * count for level, count in levels) / gpus if levels else 1.0

    @property
    def in_order(self) -> list[NodeReport]:
        return sorted(self.reports, key=lambda report: report.index)

    def gpus(self) -> tuple[GpuMark, ...]:
        """All of the job's, node by node, or none if a node cannot tell."""
        reports = self.in_order
        unknown = (
            r.index != index or (r.devices and not r.gpus) for index, r in enumerate(reports)
        )
        if any(unknown) or self.sharing_gpus:
            return ()
        return tuple(mark for report in reports for mark in report.gpus)
