"""A run's readings as curves of cumulative energy, small enough for thousands of nodes."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import add, mul
from pathlib import Path

from greentrain.core.energy import Energy, Meter
from greentrain.ledger import layout
from greentrain.ledger.reader import (
    Attempt,
    NodeLedger,
    RunLedger,
    ledger_files,
    read_node,
    read_run,
)
from greentrain.ledger.records import JobState, Reading
from greentrain.report.analysis.shared_meters import Shared, drop_doubles, find_shared
from greentrain.report.coverage import Coverage, partial_coverage

# Readings kept over all files. Only a very large run is thinned, and its totals stay exact.
MAX_READINGS = 400_000
MAX_SAMPLES = 2 * MAX_READINGS
MIN_READINGS_PER_FILE = 100
# An unfinished node whose record ends this long before the lead's has gone silent.
SILENT_SECONDS = 5.0
SKEW_SECONDS = 60.0


class Curve:
    """A quantity known at some times, and taken to change evenly in between."""

    def __init__(self, times: Iterable[float], values: Iterable[float]) -> None:
        self.times = array("d", accumulate(times, max))
        self.values = array("d", values)

    def at(self, time: float) -> float:
        times, values = self.times, self.values
        after = bisect_right(times, time)
        if after == len(times):
            return values[-1]
        if after == 0:
            return values[0]
        share = (time - times[after - 1]) / (times[after] - times[after - 1])
        return values[after - 1] + share * (values[after] - values[after - 1])

    def held_at(self, time: float) -> float:
        return self.values[max(0, bisect_right(self.times, time) - 1)]


@dataclass
class EnergyCurve:
    gpu: Curve
    host: Curve
    total: Energy

    @property
    def end(self) -> float:
        return self.gpu.times[-1]

    @classmethod
    def rising_to(
        cls, total: Energy, times: Sequence[float], gpu: Sequence[float], host: Sequence[float]
    ) -> EnergyCurve:
        """A curve that starts at zero, never falls, and ends exactly at `total`."""

        def rising(values: Sequence[float], end: float) -> Curve:
            inner = (min(value, end) for value in accumulate((0.0, *values), max))
            return Curve((times[0], *times, times[-1]), (*inner, end))

        return cls(rising(gpu, total.gpu_joules or 0), rising(host, total.host_joules or 0), total)


@dataclass
class AttemptTrack:
    """One attempt. `cover` is the energy of nodes that only the lead's record holds."""

    attempt: Attempt
    curves: list[EnergyCurve]  # in the order of attempt.nodes
    steps: Curve
    caps: Curve  # 0 where no cap is known
    shared: Shared = field(default_factory=Shared)
    start: float = field(init=False)
    end: float = field(init=False)
    job: JobState | None = field(init=False)
    silent_nodes: list[str] = field(init=False)
    cover: EnergyCurve | None = field(init=False)

    def __post_init__(self) -> None:
        nodes, lead = self.attempt.nodes, self.attempt.lead
        self.job = lead.job if lead else None
        self.start = self.attempt.header.time
        self._set_clocks_right()
        ends = [curve.end for curve in self.curves]
        if lead and _has_ended(lead):  # the lead's span is what the budget was kept by
            ends = [lead.last.time]
        self.end = max(self.start, *ends, self.job.time if self.job else self.start)
        self.silent_nodes = [
            node.header.node
            for node, curve in zip(nodes, self.curves, strict=True)
            if self.job
            and node is not lead
            and not _has_ended(node)
            and self.job.time - curve.end > SILENT_SECONDS
        ]
        self.cover = self._cover()

    @property
    def energy(self) -> Energy:
        return sum((curve.total for curve in self._all_curves()), Energy())

    @property
    def node_count(self) -> int:
        return len(self.attempt.nodes) + len(self.attempt.missing_nodes)

    @property
    def machine_count(self) -> int:
        """Containers that have a GPU in common are one machine."""
        if self.job and self.attempt.missing_nodes:
            return min(self.job.nodes, self.node_count - len(self.shared.devices))
        return self.node_count - len(self.shared.devices)

    @property
    def gpu_count(self) -> int:
        seen = sum(meter.devices for node in self.attempt.nodes for meter in node.meters)
        told = (
            self.job.devices
            if self.job and (self.attempt.missing_nodes or not self.shared.devices)
            else 0
        )
        return max(seen - round(sum(self.shared.devices.values())), told)

    @cached_property
    def late_gpus(self) -> list[tuple[float, int]]:
        """When the job came to a GPU that it did not have from the start, and to how many."""
        meters = (meter for node in self.attempt.nodes for meter in node.meters)
        return [(self.start + m.from_seconds, m.devices) for m in meters if m.from_seconds]

    @property
    def coverage(self) -> Coverage | None:
        return partial_coverage(self.attempt.header, self.job)

    def sample(self, times: Sequence[float]) -> tuple[list[float], list[float]]:
        """The job's cumulative GPU and host joules at each time."""
        curves = self._all_curves()
        stride = 1 + len(times) * len(curves) // MAX_SAMPLES
        if stride == 1:
            return _sum_at(curves, times)
        # So many nodes have been thinned already, and hold no detail between these times.
        coarse = [*times[:-1:stride], times[-1]]
        gpu, host = (Curve(coarse, sums) for sums in _sum_at(curves, coarse))
        return list(map(gpu.at, times)), list(map(host.at, times))

    def _all_curves(self) -> list[EnergyCurve]:
        return [*self.curves, self.cover] if self.cover else self.curves

    def _set_clocks_right(self) -> None:
        """A node whose record lies outside the lead's has another clock, not another start."""
        lead_end = (self.attempt.lead or self.attempt.nodes[0]).last.time
        for node, curve in zip(self.attempt.nodes, self.curves, strict=True):
            offset = node.header.time - self.start
            if offset < -SKEW_SECONDS or min(offset, curve.end - lead_end) > SKEW_SECONDS:
                for part in (curve.gpu, curve.host):
                    part.times = array("d", (time - offset for time in part.times))

    def _cover(self) -> EnergyCurve | None:
        lead = self.attempt.lead
        if not (lead and self.job and (self.silent_nodes or self.attempt.missing_nodes)):
            return None
        states = lead.of_type(JobState)
        states = [*states[:: 1 + len(states) // 500], self.job]
        times = [state.time for state in states]
        seen = map(Energy, *_sum_at(self.curves, times))
        gaps = [state.attempt_energy.minus(own) for state, own in zip(states, seen, strict=True)]
        return EnergyCurve.rising_to(
            gaps[-1],
            [self.start, *times],
            [0.0, *(gap.gpu_joules or 0.0 for gap in gaps)],
            [0.0, *(gap.host_joules or 0.0 for gap in gaps)],
        )


def read_tracks(
    run_dir: Path, progress: Callable[[int, int], None] | None = None
) -> tuple[RunLedger, list[AttemptTrack]]:
    files = sum(len(ledger_files(run_dir, number)) for number in layout.attempt_numbers(run_dir))
    curves: dict[int, tuple[EnergyCurve, Curve, Curve]] = {}

    def shrink(node: NodeLedger) -> None:
        first_caps = node.readings[0].caps if node.readings else []
        start = Reading(time=node.header.time, step=node.header.first_step, caps=first_caps)
        readings = [start, *node.readings]
        times = [reading.time for reading in readings]
        steps = Curve(times, (reading.step for reading in readings))
        caps = Curve(times, map(_mean_cap, readings))
        curves[id(node)] = _energy_curve(node, times, readings), steps, caps
        del node.readings[:-1]

    per_file = max(MIN_READINGS_PER_FILE, MAX_READINGS // max(1, files))
    run = read_run(run_dir, per_file, progress, shrink)
    tracks = []
    for attempt in run.attempts:
        shared = find_shared(attempt)
        for node, spans in shared.spans:
            # Only now is it known that its readings are needed again.
            path = layout.node_file(run_dir, attempt.number, node.header.node, layout.LEDGER_SUFFIX)
            if again := read_node(path, per_file):
                node.readings[:0] = [r for r in again.readings if r.time < node.last.time]
            drop_doubles(node, spans)
            shrink(node)
        _, steps, caps = curves[id(attempt.lead or attempt.nodes[0])]
        energy = [curves[id(node)][0] for node in attempt.nodes]
        tracks.append(AttemptTrack(attempt, energy, steps, caps, shared))
    return run, tracks


def _has_ended(node: NodeLedger) -> bool:
    return node.snapshot is not None and node.snapshot.status != "running"


def _energy_curve(node: NodeLedger, times: list[float], readings: list[Reading]) -> EnergyCurve:
    gpu_weights, host_weights = _weights(node.meters, True), _weights(node.meters, False)
    rows = [[value or 0.0 for value in reading.joules] for reading in readings]
    gpu = [sum(map(mul, gpu_weights, row)) for row in rows]
    host = [sum(map(mul, host_weights, row)) for row in rows]
    return EnergyCurve.rising_to(node.energy, times, gpu, host)


def _weights(meters: Sequence[Meter], gpu: bool) -> list[float]:
    """`add_meters` as a weighted sum, which is ten times faster over a month of readings."""
    counted = [meter for meter in meters if (meter.covers == "gpu") == gpu]
    inside = [inner for meter in counted for inner in meter.contains]
    return [float((meter in counted) - inside.count(meter.id)) for meter in meters]


def _mean_cap(reading: Reading) -> float:
    caps = list(filter(None, reading.caps))
    return sum(caps) / len(caps) if caps else 0.0


def _sum_at(
    curves: Iterable[EnergyCurve], times: Sequence[float]
) -> tuple[list[float], list[float]]:
    gpu, host = [0.0] * len(times), [0.0] * len(times)
    for curve in curves:
        gpu = list(map(add, gpu, map(curve.gpu.at, times)))
        host = list(map(add, host, map(curve.host.at, times)))
    return gpu, host
