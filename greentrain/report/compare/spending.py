"""What the energy of many runs went to, in all and over time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

from greentrain.report.compare.codecarbon_runs import CODECARBON
from greentrain.report.compare.run_line import RunLine

OUTCOMES = ("completed", "stopped", "running", "unknown", "repeated", "failed")
_BY_STATUS = {"completed": "completed", "running": "running", CODECARBON: "unknown"}
_STEPS = 240


class Spending(Struct, frozen=True):
    """Facility joules by outcome. They add up to the total. An outcome without any is absent."""

    joules: dict[str, float]
    times: list[float]
    joules_by_then: dict[str, list[float]]  # at each time; an attempt's are spread evenly over it


def spending_of(parts: Sequence[RunLine]) -> Spending:
    starts = [part.start_time for part in parts if part.start_time is not None]
    ends = [part.end_time for part in parts if part.end_time is not None]
    first, last = min(starts, default=0.0), max(ends, default=0.0)
    times = [first + (last - first) * n / _STEPS for n in range(_STEPS + 1)] if last > first else []
    totals = dict.fromkeys(OUTCOMES, 0.0)
    added = {outcome: [0.0] * len(times) for outcome in OUTCOMES}
    for part in parts:
        failed, repeated = part.failed_joules or 0.0, part.repeated_joules or 0.0
        rest = (part.facility_joules or 0.0) - failed - repeated
        own = _BY_STATUS.get(part.status, "stopped")
        for outcome, joules in (("failed", failed), ("repeated", repeated), (own, rest)):
            totals[outcome] += joules
            if joules and times and part.start_time is not None and part.end_time is not None:
                _spread(added[outcome], times, part.start_time, part.end_time, joules)
    rounding = 1e-9 * sum(totals.values())
    totals = {outcome: joules for outcome, joules in totals.items() if joules > rounding}
    return Spending(totals, times, {name: list(accumulate(added[name])) for name in totals})


def _spread(
    added: list[float], times: Sequence[float], start: float, end: float, joules: float
) -> None:
    """Add to each time what was spent since the time before."""
    last, before = min(bisect_left(times, end), len(times) - 1), 0.0
    for index in range(bisect_right(times, start), last):
        by_then = joules * (times[index] - start) / (end - start)
        added[index] += by_then - before
        before = by_then
    added[last] += joules - before
