"""What loading a checkpoint does to the count of steps: a late correction, or repeated work."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import MutableSequence, Sequence

from msgspec.structs import replace

from greentrain.core.numeric import interpolate
from greentrain.ledger.records import Header, Restored
from greentrain.report.analysis.curves import AttemptCurves, latest_index

_TIME_ROUNDING = 1e-3


def correct_first_step(
    header: Header, restores: list[Restored], times: Sequence[float], steps: MutableSequence[float]
) -> list[Restored]:
    """Correct `steps` and the restores, if the attempt learned late from which step it set out.

    A loop that loads no state is taken to go on from the last step. Once it runs past the total,
    it is known to have started again, and a restore records that.
    """
    first = header.first_step
    early: list[Restored] = []  # those that hold from before the first step
    for record in restores:
        if record.from_step != (early[-1].step if early else first):
            break
        early.append(record)
    if not early:
        return restores
    if len(early) == 1 and steps[latest_index(times, early[0].time - _TIME_ROUNDING)] == first:
        return restores  # a checkpoint that was loaded in time
    for record in early:
        for index in range(bisect_left(times, record.time - _TIME_ROUNDING)):
            steps[index] = max(0, steps[index] + record.step - record.from_step)
    return [replace(early[-1], time=header.time, from_step=first), *restores[len(early) :]]


def caught_up(curves: AttemptCurves, restore: Restored, goal: int, end: float) -> tuple[float, int]:
    """The time and step at which the job was back at step `goal`, or else came nearest by `end`."""
    times, steps = curves.times, curves.steps
    time, step = restore.time, float(restore.step)
    for index in range(bisect_right(times, restore.time), bisect_right(times, end)):
        if steps[index] >= goal:
            return interpolate(goal, (step, steps[index]), (time, times[index])), goal
        time, step = times[index], max(step, steps[index])
    return time, int(step)
