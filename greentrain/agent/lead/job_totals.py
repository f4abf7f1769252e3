"""The lead's sum over all nodes, whose reports come late, unevenly or not at all."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from statistics import fmean

from greentrain.agent.ipc.protocol import NodeReport
from greentrain.agent.lead.shared_meters import SharedMeters
from greentrain.control.types import GpuMark, PhaseCost, StepMark
from greentrain.core.energy import Energy, Lever, Scope
from greentrain.core.gaps import shortfall
from greentrain.ledger.overlap import Metering, least_parts, share_out

_POWER_WINDOW_SECONDS = 2.0


class NodeTotals:
    """One node as the lead knows it: its newest report, and what it has probably used since."""

    def __init__(self, report: NodeReport, now: float) -> None:
        self.report = report
        self.silent = False
        self.energy = report.energy  # as reported, or as charged while it was silent
        self.watts = Energy()
        self._marks = deque([StepMark(), report.mark], maxlen=16)
        self._samples = deque([(0.0, Energy()), (report.seconds, report.energy)], maxlen=64)
        self._began = now - report.seconds
        self.shared = SharedMeters()
        self.shared.update(report)

    def update(self, report: NodeReport, now: float) -> None:
        if report.seconds <= self.report.seconds and report.status == self.report.status:
            return
        self.report = report
        self.shared.update(report)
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
        if not self.shared.spans:
            return self.energy
        filled = self.shared.counted(self.energy.minus(self.report.energy), lately=True)
        return self.shared.counted(self.report.energy) + filled

    def counted_ratio(self, scope: Scope) -> float:
        """The share of its joules in `scope` that no other node counts."""
        energy = self.report.energy
        if not self.shared.spans or not (whole := energy.in_scope(scope, 1.0)):
            return 1.0
        return self.shared.counted(energy).in_scope(scope, 1.0) / whole

    @property
    def shortfall_joules(self) -> float:
        """What its GPUs may have drawn beyond what was filled in for them, here or on the node."""
        filled = self.energy.minus(self.report.energy).gpu_joules or 0.0
        while_silent = shortfall(filled, self.watts.gpu_joules, self.report.most_gpu_watts)
        return self.report.shortfall_joules + while_silent

    def at_step(self, step: int) -> StepMark:
        """Interpolated between the marks it reported, or carried on from the last two."""
        pairs = [pair for pair in pairwise(self._marks) if pair[0].step < pair[1].step]
        if not pairs:
            return StepMark(step)
        low, high = next((pair for pair in pairs if pair[1].step >= step), pairs[-1])
        if step < low.step:
            low, high = StepMark(), low
        share = (step - low.step) / (high.step - low.step)
        return StepMark(
            step,
            low.tokens + share * (high.tokens - low.tokens),
            low.seconds + share * (high.seconds - low.seconds),
            low.joules + share * max(0.0, high.joules - low.joules),
        )


class JobTotals:
    """Owns the nodes' newest reports, and adds them up so that no meter counts twice."""

    def __init__(self, scope: Scope) -> None:
        self.nodes: dict[str, NodeTotals] = {}
        self._scope = scope
        self._meterings: list[Metering] = []

    def update(self, report: NodeReport, now: float) -> None:
        if node := self.nodes.get(report.node):
            node.update(report, now)
        else:
            self.nodes[report.node] = NodeTotals(report, now)

    def share_out(self) -> None:
        """Settle which node counts a meter that several read: the first in the job's order."""
        nodes = sorted(self.nodes.values(), key=lambda node: node.report.index)
        metered = [(node, node.report.metering) for node in nodes if node.report.metering]
        if (meterings := [metering for _, metering in metered]) != self._meterings:
            self._meterings = meterings
            for (node, _), spans in zip(metered, share_out(meterings), strict=True):
                node.shared.spans = spans

    @property
    def parts(self) -> dict[str, tuple[float, ...]]:
        spans = {name: node.shared.spans for name, node in self.nodes.items()}
        return {name: least_parts(found) for name, found in spans.items() if found}

    @property
    def sharing_gpus(self) -> list[str]:
        """The nodes that have a GPU of another, and so are no machines of their own."""
        return [name for name, n in self.nodes.items() if n.shared.spans and n.shared.devices]

    @property
    def machines(self) -> int:
        return len(self.nodes) - len(self.sharing_gpus)

    @property
    def devices(self) -> int:
        doubled = sum(self.nodes[name].shared.devices for name in self.sharing_gpus)
        return sum(report.devices for report in self.reports) - round(doubled)

    @property
    def filled_joules(self) -> float:
        return sum(n.report.filled_joules * n.counted_ratio("gpu") for n in self.nodes.values())

    def charge_silent_nodes(self, now: float, patience_seconds: float) -> None:
        for node in self.nodes.values():
            node.silent = node.age_seconds(now) > patience_seconds
            if node.silent:
                node.energy += node.unreported(now)

    @property
    def silent(self) -> tuple[str, ...]:
        return tuple(name for name, node in self.nodes.items() if node.silent)

    @property
    def reports(self) -> list[NodeReport]:
        return [node.report for node in self.nodes.values()]

    @property
    def heard(self) -> list[NodeReport]:
        """The reports of the nodes that still speak, or of all if none does."""
        live = [n.report for n in self.nodes.values() if n.running and not n.silent]
        return live or self.reports

    @property
    def energy(self) -> Energy:
        return sum((node.counted for node in self.nodes.values()), Energy())

    def most_unreported(self, now: float) -> Energy:
        """What a budget allows for beyond `energy`: use since the reports, and every shortfall."""
        nodes = self.nodes.values()
        since = (node.shared.counted(node.unreported(now), lately=True) for node in nodes)
        return sum(since, Energy(sum(n.shortfall_joules * n.counted_ratio("gpu") for n in nodes)))

    @property
    def watts(self) -> Energy:
        parts = (n.shared.counted(n.watts, lately=True) for n in self.nodes.values())
        return sum(parts, Energy())

    def mark(self) -> StepMark:
        """The job's totals at the latest step that all nodes have reported."""
        step = min(report.mark.step for report in self.heard)
        marks = [(n.at_step(step), n.counted_ratio(self._scope)) for n in self.nodes.values()]
        return StepMark(
            step,
            sum(mark.tokens for mark, _ in marks),
            fmean(mark.seconds for mark, _ in marks),
            sum(mark.joules * ratio for mark, ratio in marks),
        )

    def phases(self) -> dict[str, PhaseCost]:
        totals: dict[str, PhaseCost] = {}
        for node in self.nodes.values():
            for name, part in node.report.phases.items():
                total = totals.get(name, PhaseCost(0, 0.0, 0.0))
                totals[name] = PhaseCost(
                    max(total.count, part.count),
                    max(total.seconds, part.seconds),
                    total.joules + part.joules * node.counted_ratio(self._scope),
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
    def _in_order(self) -> list[NodeReport]:
        return sorted(self.reports, key=lambda report: report.index)

    def gpus(self) -> tuple[GpuMark, ...]:
        """All of the job's, node by node, or none if a node cannot tell."""
        reports = self._in_order
        unknown = (
            r.index != index or (r.devices and not r.gpus) for index, r in enumerate(reports)
        )
        if any(unknown) or self.sharing_gpus:
            return ()
        return tuple(mark for report in reports for mark in report.gpus)

    @property
    def gpus_by_node(self) -> tuple[int, ...]:
        return tuple(len(report.gpus) for report in self._in_order)

    def gpu_places(self, gpus: Iterable[int]) -> tuple[tuple[str, int], ...]:
        """The node of each GPU, and its place among that node's."""
        places = [(r.node, index) for r in self._in_order for index in range(len(r.gpus))]
        return tuple(places[gpu] for gpu in gpus if gpu < len(places))
