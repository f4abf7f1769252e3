"""What nodes report twice, because they are containers that read the same meters."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from greentrain.agent.ipc.protocol import NodeReport
from greentrain.core.energy import Energy
from greentrain.core.numeric import interpolate
from greentrain.ledger.overlap import Span, devices_elsewhere, least_parts


class SharedMeters:
    """The part of one node's totals that nodes before it count."""

    def __init__(self) -> None:
        self.spans: Sequence[Span] = ()
        self._samples: deque[tuple[float, tuple[float, ...]]] = deque(maxlen=64)
        self._at_edges: dict[tuple[int, float], float] = {}
        self._report: NodeReport | None = None

    def update(self, report: NodeReport) -> None:
        if report.metering:
            self._report = report
            self._samples.append((report.metering.start + report.seconds, report.shared_joules))

    @property
    def devices(self) -> float:
        metering = self._report and self._report.metering
        return devices_elsewhere(metering, least_parts(self.spans)) if metering else 0.0

    def counted(self, energy: Energy, *, lately: bool = False) -> Energy:
        """Energy of the node, less the share that other nodes count.

        That is the share over the whole attempt, or with `lately` the share that holds now.
        """
        if not self.spans or self._report is None:
            return energy
        (now, joules), whole = self._samples[-1], self._report.energy
        doubled = [0.0] * len(joules)
        for start, end, parts in self.spans:
            for index, part in enumerate(parts[: len(joules)]):
                if lately:
                    doubled[index] += (1 - part) * joules[index] * (start <= now < end)
                else:
                    doubled[index] += (1 - part) * (self._at(index, end) - self._at(index, start))
        return Energy(
            _less(energy.gpu_joules, sum(doubled[1:]), whole.gpu_joules),
            _less(energy.host_joules, sum(doubled[:1]), whole.host_joules),
        )

    def _at(self, index: int, time: float) -> float:
        """One shared total at the edge of a span.

        It is looked up once and kept, since the samples around the edge are soon dropped.
        """
        now, newest = self._samples[-1]
        if time >= now:
            return newest[index]
        if (index, time) not in self._at_edges:
            assert self._report and self._report.metering
            known = {self._report.metering.start: 0.0}
            known |= {then: joules[index] for then, joules in self._samples if joules[index:]}
            self._at_edges[index, time] = interpolate(time, list(known), list(known.values()))
        return self._at_edges[index, time]


def _less(value: float | None, doubled: float, whole: float | None) -> float | None:
    return value and value * max(0.0, 1 - doubled / whole) if whole else value
