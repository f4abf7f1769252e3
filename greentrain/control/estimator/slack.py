"""How one mean level is shared among groups of GPUs with more and less slack.

Levels are compared by *drag*: the log of how much slower a typical GPU works at them. A group with
some slack can have that much more drag than the busiest, and the step is no longer for it. Going
down from level 1, first each group's slack is taken up, and past that *knee* all gain drag alike.
So the controller keeps one lever, the mean level, and level 1 still changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul

from msgspec import Struct

from greentrain.control.estimator.curve import POWER_SLOPE, Curve
from greentrain.control.estimator.kalman import KalmanFilter, Pair, shape_covariance
from greentrain.control.types import Sharing
from greentrain.core.energy import Lever

# Drag at a depth x = 1 - level is a x + b x^3: between the measured caps of an A40 and an A100.
DRAG = {"power_cap": (0.25, 4.0), "clock": (0.7, 1.6)}
# The levels that are offered, closer together near the knee, where the best one usually lies:
BEFORE_KNEE = (0.35, 0.55, 0.7, 0.8, 0.9, 1.0)  # shares of the slack
AFTER_KNEE = (0.015, 0.035, 0.06, 0.1, 0.16, 0.24, 0.35, 0.5, 0.7, 1.0)  # drag of the busiest
# The doubt in each power of the share of slack that is taken up, as a ratio.
TIME_TO_KNEE = ((1, 0.01), (2, 0.004), (6, 0.005))
POWER_TO_KNEE = ((0.5, 0.03), (1, 0.03), (2, 0.02))
ROUGH_TO_KNEE = (0.002, 0.006)  # how far a level's time and power may lie off that, as shares
# Where the filter starts. Log time: by the share of slack taken up, its square, and further drag.
# Log power: by the log of the mean level, and of how far that is below the knee.
FIRST_TIME = (0.007, 0.005, 1.3)
FIRST_POWER = (0.55, 0.35)
SHARED_STRIDE = 0.03  # in levels, about how far apart they are
CAUTION = 1.25  # factor on errors: a small allowance is used up, on a baseline of few steps
ROUGHNESS = 0.3  # beyond the knee, against a curve of one cap for all
LEAST_GAP = 0.006  # between two levels of a curve


def drag_at(lever: Lever, level: float) -> float:
    a, b = DRAG[lever.kind]
    return a * (1 - level) + b * (1 - level) ** 3


def level_at(lever: Lever, drag: float) -> float:
    """The inverse of `drag_at`, by the hyperbolic solution of a cubic."""
    a, b = DRAG[lever.kind]
    scale = math.sqrt(a / (3 * b))
    depth = 2 * scale * math.sinh(math.asinh(1.5 * drag / (a * scale)) / 3)
    return max(lever.lowest_level, 1 - depth)


class GroupLevels(Struct, frozen=True):
    """A level for each group of GPUs."""

    groups: list[list[int]]
    levels: tuple[float, ...]

    @property
    def mean(self) -> float:
        pairs = zip(self.groups, self.levels, strict=True)
        return sum(len(group) * level for group, level in pairs) / sum(map(len, self.groups))

    @property
    def is_uneven(self) -> bool:
        return max(self.levels) - min(self.levels) >= 1e-6

    def sharing(self) -> Sharing:
        members = bytearray(sum(map(len, self.groups)))
        for index, group in enumerate(self.groups):
            for gpu in group:
                members[gpu] = index
        return Sharing(bytes(members), self.levels)


class Slack:
    """How much more drag each group of GPUs can take than the busiest."""

    def __init__(self, lever: Lever, groups: list[list[int]], drags: Sequence[float]) -> None:
        self.lever = lever
        self.groups = groups
        self.found_at = min(drags)  # the busiest group's drag when the slack was measured
        self._slack = [drag - self.found_at for drag in drags]
        self.knee = self._along(0.0).mean
        self.found_level = min(self.stops(), key=lambda stop: abs(stop[0] - self.found_at))[1]
        self._places: dict[float, float] = {}

    def share(self, mean: float) -> GroupLevels:
        return self._along(self.place(mean))

    def place(self, mean: float) -> float:
        """From -1 at level 1 to 0 at the knee, and then the drag of the busiest group."""
        if mean not in self._places:
            low, high = -1.0, drag_at(self.lever, self.lever.lowest_level)
            while high - low > 1e-12:
                middle = (low + high) / 2
                is_above = self._along(middle).mean > mean
                low, high = (middle, high) if is_above else (low, middle)
            self._places[mean] = high
        return self._places[mean]

    def stops(self) -> list[tuple[float, float]]:
        """The places that the controller chooses from, each with its mean level."""
        last = drag_at(self.lever, self.lever.lowest_level)
        wanted = [share - 1 for share in BEFORE_KNEE] + [d for d in AFTER_KNEE if d < last]
        stops: list[tuple[float, float]] = []
        for place in (-1.0, self.found_at, 0.0, last, *wanted):
            mean = self._along(place).mean
            if all(abs(mean - other) >= LEAST_GAP for _, other in stops):
                stops.append((place, mean))
        return sorted(stops)

    def _along(self, place: float) -> GroupLevels:
        drags = (slack * (1 + place) if place < 0 else slack + place for slack in self._slack)
        return GroupLevels(self.groups, tuple(level_at(self.lever, drag) for drag in drags))


class SharedCurve(Curve):
    """A curve that is expected to be nearly level in time down to the knee."""

    is_shared = True

    def __init__(self, slack: Slack) -> None:
        self._stops, self._lever = slack.stops(), slack.lever
        super().__init__(None)
        self.levels = [mean for _, mean in self._stops]
        self.steps = [0] * len(self.levels)
        self.stride = SHARED_STRIDE
        self.power_slope = POWER_SLOPE[slack.lever.kind]
        typical = []
        for place, mean in self._stops:
            taken = min(1.0, 1 + place)
            time = sum(map(mul, FIRST_TIME, (taken, taken**2, max(0.0, place))))
            power = sum(map(mul, FIRST_POWER, map(math.log, (mean, min(1.0, mean / slack.knee)))))
            typical.append((time, time + power))
        self.filter = KalmanFilter(self._depths, typical, self._covariance)

    @property
    def _depths(self) -> list[float]:
        return [place for place, _ in self._stops]

    def _covariance(self, first: float, second: float) -> Pair:
        """Up to the knee only the pipeline's fill and drain grow, so all its levels tell of each
        other. Beyond it, the busiest GPUs go down a curve of their own."""
        u, v = min(1.0, 1 + first), min(1.0, 1 + second)
        time = sum(doubt**2 * (u * v) ** power for power, doubt in TIME_TO_KNEE)
        power = sum(doubt**2 * (u * v) ** power for power, doubt in POWER_TO_KNEE)
        x, y = (1 - level_at(self._lever, max(0.0, place)) for place in (first, second))
        for sign, one, other in ((1, x, y), (-1, x, 0.0), (-1, 0.0, y), (1, 0.0, 0.0)):
            beyond = shape_covariance(one, other, ROUGHNESS)
            time, power = time + sign * beyond[0], power + sign * beyond[1]
        rough_time, rough_power = (one**2 * min(u, v) for one in ROUGH_TO_KNEE)
        return time + rough_time, power + rough_power

    def gap_error(self, index: int, other: int, part: int) -> float:
        return CAUTION * super().gap_error(index, other, part)

    def refine_around(self, level: float) -> None:
        """Its levels are close together from the start."""
