"""The rest of the node: fans, switch chips, network cards, installed memory and supply losses.

It is what the host draws, less the parts that have meters of their own. No clock, no threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.core.energy import Meter, MeterState, own_joules
from greentrain.core.servers import HOST_ERROR

# An estimated host draws at least this much on top of its CPUs and memory.
LEAST_OVERHEAD = 0.35
METER_ERROR = 0.1  # of a server's own meter, which is no calibrated instrument
WINDOW_SECONDS = (2.0, 60.0)  # the shortest and longest; between them, a quarter of the run so far
BAD_WINDOWS = 3  # in a row, after which the meter is given up
# A host above both of these means a wrong meter, or one that covers other nodes too.
MOST_HOST_RATIO, MOST_HOST_WATTS = 3.0, 1500.0
LEAST_HOST_RATIO = 0.07  # of the node: the supplies alone lose nearly that
STUCK_RATIO = 0.05  # of the node: if the GPUs' draw moves this much, the meter must move too


class Counts(NamedTuple):
    """Totals of the whole node, other jobs included."""

    node_joules: float  # by the server's meter
    gpu_joules: float
    guessed_joules: float  # the part of both that was filled in
    reading_watts: float  # the meter's latest


class MeteredHost:
    """The host's energy as the server's meter less the GPUs, while that is plausible.

    The meter lags behind the GPUs, and would hide from the controller what a cap has just done. So
    the host is charged at a steady power, which each window corrects over the length of the next.
    """

    def __init__(self, average_seconds: float) -> None:
        self._average_seconds = average_seconds
        self._start: tuple[float, Counts] | None = None  # of the window
        self._bad_windows = 0
        self._seconds = self._joules = 0.0
        self._watts: float | None = None  # None: use the mean so far, or else the estimate
        self._owed_joules = self._repay_watts = 0.0
        self._start_joules = 0.0
        self._has_moved = False  # the meter's reading, in this window
        self._still_gpu_watts: float | None = None  # in the first window in which it has not
        self._found_joules = self._found_seconds = 0.0  # the host's, in all good windows
        self.measured_seconds = 0.0
        self.distrust = ""  # why it was given up

    def advance(self, seconds: float, counts: Counts | None, estimate_watts: float) -> float:
        """The host's joules after so many seconds. `counts` is None if a meter is missing."""
        passed, self._seconds = seconds - self._seconds, seconds
        repaid = min(self._repay_watts * passed, self._owed_joules, key=abs)
        self._owed_joules -= repaid
        self._joules += max(0.0, self.watts(estimate_watts) * passed + repaid)
        self.measured_seconds += passed * (self._watts is not None)
        if counts and self._start:
            self._has_moved |= counts.reading_watts != self._start[1].reading_watts
        # The meter's first averages cover time before the run.
        if counts is None or self.distrust or seconds < self._average_seconds:
            self._start, self._watts = None, None
        elif self._start is None:
            self._begin_window(counts)
        elif seconds - self._start[0] >= self._window_seconds():
            self._end_window(*self._start, counts, estimate_watts)
            self._begin_window(counts)
        return self._joules

    def watts(self, estimate_watts: float) -> float:
        if self._watts is not None:
            return self._watts
        is_known = self._found_seconds and not self.distrust
        return self._found_joules / self._found_seconds if is_known else estimate_watts

    def _window_seconds(self) -> float:
        shortest, longest = WINDOW_SECONDS
        return max(shortest, 2 * self._average_seconds, min(longest, self._seconds / 4))

    def _begin_window(self, counts: Counts) -> None:
        self._start, self._has_moved = (self._seconds, counts), False
        self._start_joules = self._joules + self._owed_joules

    def _end_window(self, began: float, before: Counts, now: Counts, estimate: float) -> None:
        seconds = self._seconds - began
        node, gpus, guessed, _ = ((a - b) / seconds for a, b in zip(now, before, strict=True))
        watts, was_measured, self._watts = node - gpus, self._watts is not None, None
        if abs(guessed) > METER_ERROR * node:  # below zero, an earlier guess has been replaced
            return
        self._still_gpu_watts = None if self._has_moved else self._still_gpu_watts or gpus
        is_stuck = abs(gpus - (self._still_gpu_watts or gpus)) > STUCK_RATIO * node
        most = max(MOST_HOST_RATIO * estimate, MOST_HOST_WATTS)
        if is_stuck or not LEAST_HOST_RATIO * node < watts <= most:
            self._bad_windows += 1
            if self._bad_windows >= BAD_WINDOWS:
                verb = "stays at" if is_stuck else "reads"
                self.distrust = f"it {verb} {node:,.0f} W while the GPUs draw {gpus:,.0f} W"
            return
        self._bad_windows, self._watts = 0, watts
        self._found_joules += watts * seconds
        self._found_seconds += seconds
        self.measured_seconds += seconds * (not was_measured)
        self._owed_joules = self._start_joules + watts * seconds - self._joules
        self._repay_watts = max(-0.9 * watts, self._owed_joules / seconds)


class HostTotal(NamedTuple):
    """The job's share of all but the GPUs."""

    joules: float
    watts: float
    least_overhead: float
    measured_ratio: float = 0.0
    node_joules: float = 0.0  # of the meter that measured it


def host_parts(meters: Sequence[Meter], states: Sequence[MeterState]) -> list[MeterState]:
    """The states of the host's meters. A module's leaves out the GPU inside it."""
    joules = own_joules(meters, [state.joules for state in states])
    watts = own_joules(meters, [state.watts for state in states])
    return [
        replace(state, joules=own, watts=draw)
        for meter, state, own, draw in zip(meters, states, joules, watts, strict=True)
        if meter.covers != "gpu"
    ]


def rest_of_node(host: HostTotal, parts: Sequence[MeterState], at_least: float) -> MeterState:
    """`parts` are the host's own meters. What one of them misses goes to the rest."""
    joules = sum(part.joules or 0.0 for part in parts)
    watts = sum(part.watts or 0.0 for part in parts)
    rest = max(at_least, host.joules - joules, host.least_overhead * joules)
    # Measuring a part does not make an estimate of the whole any surer.
    error = HOST_ERROR * (rest + joules) * (1 - host.measured_ratio)
    error += METER_ERROR * host.node_joules * host.measured_ratio
    is_measured = host.measured_ratio > 0.5
    return MeterState(
        "integrated" if is_measured else "estimated",
        rest,
        filled_joules=rest * (1 - host.measured_ratio) * is_measured,
        uncertainty_joules=max(0.0, error - sum(part.uncertainty_joules for part in parts)),
        watts=max(host.watts - watts, host.least_overhead * watts),
    )
