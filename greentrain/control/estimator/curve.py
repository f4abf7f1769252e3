"""What a step costs at each level of the lever, and how sure that is."""

from __future__ import annotations

import math
from itertools import combinations

from greentrain.control.cost import Cost
from greentrain.control.estimator.kalman import LOG_ENERGY, LOG_TIME, KalmanFilter, Pair
from greentrain.control.estimator.sampling import Window
from greentrain.control.mixing import OperatingPoint
from greentrain.core.energy import Lever, LeverKind

MAX_LEVELS = 20  # the filter's work grows with their square
FIRST_LEVELS = 16  # at most, from the value found down to zero
FINEST_SHARE = 0.3  # of the first gap between levels; a smaller gap is not split
SPLIT_ROUGHNESS = 0.25  # of a level's usual roughness, for one between two that are measured
# A window that is off by so many standard deviations, and by this share, shows another workload.
SURPRISE_SIGMAS, SMALLEST_SURPRISE = 4.0, 0.02
LARGEST_SURPRISE = 0.3  # in logs; after it, nothing is left of what was known of the curve's shape
DRIFT_PER_RUN = 0.005  # share by which all levels move together, until the run shows more
# The drift that is assumed grows while errors keep their sign, and shrinks while they do not:
DRIFT_GAIN = 0.4  # in logs, for each unit of the product of two errors in a row
DRIFT_NEUTRAL = 0.4  # the product at which it stays, so that chance does not raise it
DRIFT_BOUNDS = (-2.0, 4.0)  # on that product, against outliers
MOST_DRIFT = 1e4  # times the first variance
# Where the filter starts: log time and log energy, as the coefficients of x, x^2 and x^3 at a depth
# x = 1 - level. They only say where to probe, since no level is relied on until it is measured.
FIRST_GUESS = {
    "power_cap": ((0.0, 0.6, 2.5), (-0.7, -0.2, 2.5)),
    "clock": ((0.6, 0.8, 0.8), (-0.6, 0.3, 1.5)),
}
POWER_SLOPE = {"power_cap": 1.0, "clock": 2.5}  # the most by which log power falls with log level


def _first_guess(kind: LeverKind, x: float) -> Pair:
    time, energy = (x * (a + x * (b + x * c)) for a, b, c in FIRST_GUESS[kind])
    return time, energy


def first_levels(lever: Lever | None) -> list[float]:
    """From the value found down to the lowest, in round steps of 6% to 15% of it."""
    if lever is None or not 0 < lever.lowest_level < 1 or not 0 < lever.found < math.inf:
        return [1.0]
    least = lever.found / FIRST_LEVELS
    decade = 10.0 ** math.floor(math.log10(least))
    stride = next(s * decade for s in (1, 2.5, 5, 10) if s * decade >= least) / lever.found
    count = max(1, round((1 - lever.lowest_level) / stride))
    return [1 - index * stride for index in range(count)] + [lever.lowest_level]


class Curve:
    """The costs of one precision. Levels run from 1 downwards."""

    is_shared = False  # whether a level is the mean over unlike GPUs

    def __init__(self, lever: Lever | None) -> None:
        self.levels = first_levels(lever)
        self.steps = [0] * len(self.levels)  # how many were measured at each level
        self.stride = self.levels[0] - self.levels[1] if len(self.levels) > 1 else 1.0
        kind = lever.kind if lever else "power_cap"
        self.filter = KalmanFilter(self._depths, [_first_guess(kind, x) for x in self._depths])
        self.power_slope = POWER_SLOPE[kind]
        self.windows = 0  # measured in this attempt
        self._drift = 1.0  # as a multiple of the variance that DRIFT_PER_RUN implies
        self._errors: Pair = (0.0, 0.0)  # of the latest window, in standard deviations
        self._latest_level: float | None = None
        self._costs: dict[int, Cost] = {}
        self._indices: dict[float, int] = {}

    @property
    def _depths(self) -> list[float]:
        return [1 - level for level in self.levels]

    @property
    def measured(self) -> list[int]:
        return [index for index, steps in enumerate(self.steps) if steps]

    @property
    def jaggedness(self) -> float:
        """In logs, the most that a lower level was surely quicker than a higher one.

        No cap makes a step quicker, so this shows how far an untried level may lie off the curve.
        """
        return max(
            (
                math.log(self.cost(upper).seconds / self.cost(lower).seconds)
                - 2 * self.gap_error(upper, lower, LOG_TIME)
                for upper, lower in combinations(self.measured, 2)
            ),
            default=0.0,
        )

    def index(self, level: float) -> int:
        """Of the nearest level."""
        if level not in self._indices:
            gaps = [abs(known - level) for known in self.levels]
            self._indices[level] = gaps.index(min(gaps))
        return self._indices[level]

    def nearest(self, level: float) -> float:
        return self.levels[self.index(level)]

    def point(self, index: int) -> OperatingPoint:
        return OperatingPoint(self.levels[index], self.cost(index))

    def cost(self, index: int) -> Cost:
        if index not in self._costs:
            self._costs[index] = Cost(*map(math.exp, self.filter.mean(index)))
        return self._costs[index]

    def cost_at(self, level: float) -> Cost:
        return self.cost(self.index(level))

    def error(self, index: int) -> float:
        """The relative standard error of a level's time or energy, whichever is larger."""
        return math.sqrt(max(self.filter.variance(index, part) for part in (LOG_TIME, LOG_ENERGY)))

    def error_at(self, level: float) -> float:
        return self.error(self.index(level))

    def gap_error(self, index: int, other: int, part: int) -> float:
        return math.sqrt(self.filter.gap_variance(index, other, part))

    def is_changed_by(self, window: Window) -> bool:
        """Whether the window shows a workload other than the one that was learned."""
        return self._surprise(self.index(window.level), window) > 0

    def learn(self, window: Window, run_steps: float) -> None:
        index = self.index(window.level)
        held = self._latest_level == self.levels[index]
        if surprise := self._surprise(index, window):
            # A jump under a steady level moved all levels. After a move, it may be this one alone.
            bounded = min(surprise, LARGEST_SURPRISE)
            self.filter.widen(common=surprise**2, own=0.0 if held else bounded**2)
            self.filter.doubt_shape(self._depths, share=(bounded / LARGEST_SURPRISE) ** 2)
        elif any(self.steps):
            self._follow_drift(index, window, run_steps, held)
        self._measure(index, window)
        self.windows += 1
        self._latest_level = self.levels[index]

    def recall(self, window: Window) -> None:
        """Take in a point of an earlier attempt, or of the curve that another lever had."""
        for _ in range(2):  # it may lie on a level that refinement had added
            index = self.index(window.level)
            below = index + (window.level < self.levels[index])
            if abs(self.levels[index] - window.level) > 1e-6 and self._can_split(below):
                self._split(below)
        self._measure(self.index(window.level), window)

    def refine_around(self, level: float) -> None:
        """Add the levels half-way to its neighbours, once those are measured."""
        for side in (1, 0):
            below = self.index(level) + side
            if self._can_split(below) and self.steps[below - 1] and self.steps[below]:
                self._split(below)

    def _measure(self, index: int, window: Window) -> None:
        if not any(self.steps):
            self.filter.start_at(index, window.logs)
        self.filter.measure(index, window.logs, window.scatter)
        self.steps[index] += window.steps
        self._costs.clear()
        self._indices.clear()

    def _can_split(self, below: int) -> bool:
        if not 0 < below < len(self.levels) or len(self.levels) >= MAX_LEVELS:
            return False
        return self.levels[below - 1] - self.levels[below] > FINEST_SHARE * self.stride

    def _split(self, below: int) -> None:
        gap = self.levels[below - 1] - self.levels[below]
        self.levels.insert(below, self.levels[below] + gap / 2)
        self.steps.insert(below, 0)
        self.filter.split(below, roughness=SPLIT_ROUGHNESS * gap / self.stride)
        self._costs.clear()
        self._indices.clear()

    def _surprise(self, index: int, window: Window) -> float:
        """How far off the window is, in logs, if a level that we know cannot explain it."""
        if not self.steps[index]:
            return 0.0
        sigmas = self.filter.sigmas_off(index, window.logs, window.scatter)
        errors = [
            abs(value - mean)
            for value, mean, off in zip(window.logs, self.filter.mean(index), sigmas, strict=True)
            if abs(off) > SURPRISE_SIGMAS
        ]
        return max((error for error in errors if error > SMALLEST_SURPRISE), default=0.0)

    def _follow_drift(self, index: int, window: Window, run_steps: float, held: bool) -> None:
        """Errors that keep their sign show a filter that lags, and others one that jitters."""
        errors = self.filter.sigmas_off(index, window.logs, window.scatter) if held else (0.0, 0.0)
        if held:
            agreement = (errors[0] * self._errors[0] + errors[1] * self._errors[1]) / 2
            agreement = min(DRIFT_BOUNDS[1], max(DRIFT_BOUNDS[0], agreement))
            change = math.exp(DRIFT_GAIN * (agreement - DRIFT_NEUTRAL))
            self._drift = min(MOST_DRIFT, max(1.0, self._drift * change))
        self._errors = errors
        variance = self._drift * DRIFT_PER_RUN**2 * min(1.0, window.steps / run_steps)
        self.filter.widen(common=variance)
