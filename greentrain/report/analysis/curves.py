"""Cumulative energy over time. Between two readings, power is taken to be constant."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import add

from greentrain.core.energy import Energy
from greentrain.core.numeric import interpolate
from greentrain.report.analysis.losses import Stretch

MAX_SAMPLES = 800_000  # look-ups in all nodes' curves, for one call of `sample`


def latest_index(times: Sequence[float], time: float) -> int:
    """Of the last of `times` up to `time`, or else of the first."""
    return max(0, bisect_right(times, time) - 1)


def running_max(values: Iterable[float], first: float) -> array[float]:
    """`first`, and then the most so far. Calling `max` for each takes several times as long."""
    most = first
    return array("d", [first, *[most := value if value > most else most for value in values]])


class EnergyCurve:
    """Cumulative GPU and host joules. They start at zero, never fall, and end at `total`."""

    def __init__(
        self,
        total: Energy,
        start: float,
        times: Iterable[float],
        gpu: Iterable[float],
        host: Iterable[float],
    ) -> None:
        def rising(values: Iterable[float], end: float) -> array[float]:
            inner = running_max(values, 0.0)
            below = bisect_right(inner, end)
            return inner[:below] + array("d", [end]) * (len(inner) - below + 1)

        self.total = total
        self.times = running_max(times, start)
        self.times.append(self.times[-1])
        self.gpu = rising(gpu, total.gpu_joules or 0.0)
        self.host = rising(host, total.host_joules or 0.0)

    @property
    def end(self) -> float:
        return self.times[-1]


def add_curves(
    curves: Iterable[EnergyCurve], times: Sequence[float]
) -> tuple[array[float], array[float]]:
    """Their GPU and host joules together, at each time."""
    gpu, host = (array("d", [0.0]) * len(times) for _ in range(2))
    for curve in curves:
        gpu = array("d", map(add, gpu, _resampled(times, curve.times, curve.gpu)))
        host = array("d", map(add, host, _resampled(times, curve.times, curve.host)))
    return gpu, host


@dataclass
class AttemptCurves:
    """One attempt over time. It is all that pricing needs, and it holds no ledger."""

    energy: list[EnergyCurve]  # these add up to the job's
    nodes: float
    gpus: float
    late_gpus: Sequence[tuple[float, int]] = ()  # when the job came to more GPUs, and how many
    times: Sequence[float] = (0.0,)  # the start, then the lead node's readings
    steps: Sequence[float] = (0.0,)  # at those times
    caps: Sequence[float] = (0.0,)
    losses: Sequence[Stretch] = ()  # in the order of time

    def sample(self, times: Sequence[float]) -> tuple[array[float], array[float]]:
        """The job's cumulative GPU and host joules at each time."""
        # The curves of very many nodes have been thinned, and hold no detail at every time.
        stride = 1 + len(times) * len(self.energy) // MAX_SAMPLES
        if stride == 1:
            return add_curves(self.energy, times)
        coarse = array("d", chain(times[:-1:stride], times[-1:]))
        gpu, host = add_curves(self.energy, coarse)
        return _resampled(times, coarse, gpu), _resampled(times, coarse, host)

    def gpu_seconds(self, start: float, end: float) -> float:
        unused = sum(n * (min(end, time) - start) for time, n in self.late_gpus if time > start)
        return max(0.0, (end - start) * self.gpus - unused)


def _resampled(at: Sequence[float], xs: Sequence[float], ys: Sequence[float]) -> array[float]:
    return array("d", map(interpolate, at, repeat(xs), repeat(ys)))
