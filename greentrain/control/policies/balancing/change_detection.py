"""Noticing that another GPU has become the slowest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct

from greentrain.control.estimator.sampling import Window
from greentrain.control.policies.balancing.gpu_power import CHANGE, Draws

BUBBLE = 0.015  # of its draw, that the busiest loses by waiting for stages that were slowed


class Survey(Struct, frozen=True):
    """The draws under one level for all GPUs, and their groups, lightest first."""

    draws: Draws
    groups: list[list[int]]
    level: float

    def misfit(self, draws: Draws, levels: Sequence[float], are_caps: bool) -> float:
        """What shows a change under any setting, even one that is new since that change.

        The GPUs of a group stay alike, and the busiest go on using as much of their cap.
        """
        misfit, busiest = max(draws.shift(self.draws, one) for one in self.groups), self.groups[-1]
        if are_caps and levels[-1] == max(levels) <= self.level:
            ratio = self.draws.mean(busiest) * levels[-1] / self.level / draws.mean(busiest)
            misfit = max(misfit, ratio - 1 - self.draws.error - BUBBLE)
        return misfit - CHANGE / 3


class Watch:
    """Compares with what is usual under each setting. Twice unusual is a change."""

    def __init__(self) -> None:
        self._usual: dict[tuple[float, ...], tuple[Draws, float]] = {}  # with the step's seconds
        self._suspect_since: int | None = None  # a step

    def change(
        self,
        setting: tuple[float, ...],
        step: int,
        draws: Draws,
        window: Window,
        misfit: float | None,
    ) -> float | None:
        """The seconds that a change may have cost unnoticed. `misfit` is None under one level."""
        usual, seconds = self._usual.setdefault(setting, (draws, window.step.seconds))
        shift = draws.shift(usual, range(len(draws.watts)))
        if misfit is not None:  # a GPU that was slowed may have come to hold up the others
            noise = 4 * math.sqrt(2 * window.scatter.time_variance)
            shift = max(shift, window.step.seconds / seconds - 1 - noise, misfit)
        if shift < CHANGE:
            self._suspect_since = None
        elif self._suspect_since is None:
            self._suspect_since = step - window.steps
        else:
            return 1.5 * min(shift, 0.3) * (step - self._suspect_since) * seconds
        return None
