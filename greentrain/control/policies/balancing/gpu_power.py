"""What each GPU draws, and the groups of GPUs that draw alike.

A GPU that waits for others draws less. Replicas and tensor-parallel peers of a stage do the same
work, so they fall into one group, however many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median

from msgspec import Struct

from greentrain.control.policies.balancing.stage_detection import stages_by_layout
from greentrain.control.timing import TICK_SECONDS
from greentrain.control.types import GpuMark

MAX_GROUPS = 8  # a search takes longer with each
RESOLUTION_SHARE = 1 / 6  # of the spread of all GPUs' power: groups differ by more than this,
RESOLUTION = (0.004, 0.015)  # but it is held between these ratios
UNLIKE = 0.012  # below this spread, there is no slack worth looking for
GROUPS_UNLIKE = 0.009  # the same between the means of groups, which are more exact
CHANGE_SHARE = 0.03  # of one GPU's draw against the others'; more is a change of load
MOST_WAITING = 0.9  # share of a step; a GPU that seems to wait longer is misread
WAITING_SHARE = 0.25  # of its busy draw, for a GPU that waits: 23% on an A40, 28% on an A100


class GpuPower(Struct, frozen=True):
    """Mean watts of each GPU, over whole steps under one setting."""

    watts: list[float]
    stages: list[int | None]
    error: float  # as a ratio, from the counters' ticks
    timed: list[float] | None = None  # what each would draw by its rank's own timing

    @property
    def loads(self) -> list[float]:
        """Timing tells better than meters do, which differ, and see a spinning wait as work."""
        return self.timed or self.watts

    def groups(self) -> list[list[int]]:
        """The GPUs' indices, lightest group first. One group if all are alike."""
        watts = self.loads
        ordered = sorted(range(len(watts)), key=watts.__getitem__)
        if watts[ordered[-1]] < watts[ordered[0]] * (1 + UNLIKE + 2 * self.error):
            return [ordered]
        level = self._evened()
        ordered.sort(key=level.__getitem__)
        resolution = RESOLUTION_SHARE * (level[ordered[-1]] / level[ordered[0]] - 1)
        resolution = min(RESOLUTION[1], max(RESOLUTION[0], resolution))
        groups = _cut([ordered], level, (resolution + self.error) * level[ordered[-1]])
        spread = self._load(groups[-1]) / self._load(groups[0]) - 1
        return groups if spread > GROUPS_UNLIKE + self.error else [ordered]

    def parts(self, groups: list[list[int]]) -> list[list[int]]:
        """The groups, cut as finely as may be: some GPUs have more slack than they show."""
        return _cut(groups, self._evened(), 0.0)

    def mean(self, group: Sequence[int]) -> float:
        return fmean(self.watts[gpu] for gpu in group)

    def waiting(self, group: Sequence[int], busiest: Sequence[int]) -> float:
        """The share of a step in which the group waits while the busiest works."""
        less = 1 - self._load(group) / self._load(busiest)
        return min(MOST_WAITING, max(0.0, less / (1 - WAITING_SHARE)))

    def shift(self, earlier: GpuPower, group: Sequence[int]) -> float:
        """The most that one GPU's draw has moved against its group's, beyond the error."""
        is_timed = self.timed and earlier.timed
        now, then = (self.loads, earlier.loads) if is_timed else (self.watts, earlier.watts)
        ratios = [now[gpu] / then[gpu] for gpu in group]
        usual = median(ratios)
        moved = max(max(ratios) / usual, usual / min(ratios)) - 1
        return moved - 2 * (self.error + earlier.error)

    def _load(self, group: Sequence[int]) -> float:
        loads = self.loads
        return fmean(loads[gpu] for gpu in group)

    def _evened(self) -> list[float]:
        """GPUs of one stage count as its median, unless they stand out from it."""
        is_named = any(stage is not None for stage in self.stages)
        stages = self.stages if is_named else stages_by_layout(self.loads) or self.stages
        by_stage: dict[int | None, list[float]] = {}
        for stage, watts in zip(stages, self.loads, strict=True):
            by_stage.setdefault(stage, []).append(watts)
        usual = {stage: median(values) for stage, values in by_stage.items()}
        return [
            watts
            if stage is None or abs(watts / usual[stage] - 1) > 2 * CHANGE_SHARE
            else usual[stage]
            for stage, watts in zip(stages, self.loads, strict=True)
        ]


def power_between(first: Sequence[GpuMark], last: Sequence[GpuMark]) -> GpuPower | None:
    """None until every GPU has gone on, and drawn something."""
    if len(first) != len(last) or not last:
        return None
    watts, shortest = [], float("inf")
    for then, now in zip(first, last, strict=True):
        seconds = now.seconds - then.seconds
        if seconds <= 0 or now.joules <= then.joules:
            return None
        watts.append((now.joules - then.joules) / seconds)
        shortest = min(shortest, seconds)
    stages = [mark.stage for mark in last]
    return GpuPower(watts, stages, TICK_SECONDS / shortest, _timed(first, last, max(watts)))


def _timed(first: Sequence[GpuMark], last: Sequence[GpuMark], watts: float) -> list[float] | None:
    """Only if every rank has told of more work. `watts` stands for the longest."""
    works = []
    for then, now in zip(first, last, strict=True):
        before, after = then.work, now.work
        if not (before and after and after.steps > before.steps and after.seconds > before.seconds):
            return None
        works.append((after.seconds - before.seconds) / (after.steps - before.steps))
    rate = (1 - WAITING_SHARE) / max(works)
    return [watts * (WAITING_SHARE + rate * work) for work in works]


def _cut(groups: list[list[int]], level: list[float], least: float) -> list[list[int]]:
    groups = list(groups)
    while len(groups) < MAX_GROUPS:
        cuts = [_best_cut([level[gpu] for gpu in group], least) for group in groups]
        index = max(range(len(groups)), key=cuts.__getitem__)
        if (at := cuts[index][2]) == 0:
            break
        groups[index : index + 1] = groups[index][:at], groups[index][at:]
    return groups


def _best_cut(values: list[float], least: float) -> tuple[bool, float, int]:
    """Of rising values: whether it is a clear gap, its width, and its place (0 for none)."""
    count = len(values)
    gap, at = max(((b - a, i + 1) for i, (a, b) in enumerate(pairwise(values))), default=(0.0, 0))
    if gap > least:
        return True, gap, at
    sums = list(accumulate(values))

    def apart(cut: int) -> float:
        return (sums[-1] - sums[cut - 1]) / (count - cut) - sums[cut - 1] / cut

    # With no gap, the cut that leaves the least variance inside the two parts.
    cuts = (cut for cut in range(1, count) if values[cut] > values[cut - 1])
    at = max(cuts, key=lambda cut: cut * (count - cut) * apart(cut) ** 2, default=0)
    return (False, apart(at), at) if at and apart(at) > least else (False, 0.0, 0)
