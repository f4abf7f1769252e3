"""Noticing that another GPU has become the slowest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct

from greentrain.control.estimator.sampling import Window
from greentrain.control.policies.balancing.gpu_power import CHANGE_SHARE, GpuPower
from greentrain.control.policy import Setting

BUBBLE = 0.015  # of its draw, that the busiest loses by waiting for stages that were slowed
MISFIT_ALLOWANCE = 0.01  # as a share, since the survey was made under other levels
NOISE_SIGMAS = 4  # by which a step's time may differ by chance
LOSS_MARGIN, MOST_LOSS = 1.5, 0.3  # factor on the time that a change may have cost; its top share


class Survey(Struct, frozen=True):
    """The draws under one level for all GPUs, and their groups, lightest first."""

    power: GpuPower
    groups: list[list[int]]
    level: float

    def misfit(self, power: GpuPower, levels: Sequence[float], are_caps: bool) -> float:
        """What shows a change under any setting, even one that is new since that change.

        The GPUs of a group stay alike, and the busiest go on using as much of their cap.
        """
        misfit, busiest = max(power.shift(self.power, one) for one in self.groups), self.groups[-1]
        if are_caps and levels[-1] == max(levels) <= self.level:
            ratio = self.power.mean(busiest) * levels[-1] / self.level / power.mean(busiest)
            misfit = max(misfit, ratio - 1 - self.power.error - BUBBLE)
        return misfit - MISFIT_ALLOWANCE


class ChangeDetector:
    """Two windows in a row that differ from the first under their setting count as a change."""

    def __init__(self) -> None:
        self._usual: dict[Setting, tuple[GpuPower, float]] = {}  # with the step's seconds
        self._suspect_since: int | None = None  # a step

    def lost_seconds(
        self,
        setting: Setting,
        step: int,
        power: GpuPower,
        window: Window,
        misfit: float | None,
    ) -> float | None:
        """What a change may have cost unnoticed, or None. `misfit` is None under one level."""
        usual, seconds = self._usual.setdefault(setting, (power, window.step.seconds))
        shift = power.shift(usual, range(len(power.watts)))
        if misfit is not None:  # a GPU that was slowed may have come to hold up the others
            noise = NOISE_SIGMAS * math.sqrt(2 * window.scatter.time_variance)
            shift = max(shift, window.step.seconds / seconds - 1 - noise, misfit)
        if shift < CHANGE_SHARE:
            self._suspect_since = None
        elif self._suspect_since is None:
            self._suspect_since = step - window.steps
        else:
            return LOSS_MARGIN * min(shift, MOST_LOSS) * (step - self._suspect_since) * seconds
        return None
