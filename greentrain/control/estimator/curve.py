"""What a step costs at each level of the lever, and how sure that is."""

from __future__ import annotations

import math

from greentrain.control.cost import Cost
from greentrain.control.estimator.kalman import ENERGY, TIME, Belief, Pair
from greentrain.control.estimator.sampling import Window
from greentrain.core.energy import Lever

MAX_LEVELS = 20
SURPRISE_SIGMAS = 4.0
SMALLEST_SURPRISE = 0.02
DRIFT_PER_RUN = 0.005  # assumed until the run shows more


def _typical(lever: Lever | None, x: float) -> Pair:
    """Log time and energy at a depth x = 1 - level. No level is relied on until it is measured."""
    if lever is not None and lever.kind == "clock":
        return x * (0.6 + x * (0.8 + x * 0.8)), x * (-0.6 + x * (0.3 + x * 1.5))
    return x * x * (0.6 + x * 2.5), x * (-0.7 + x * (-0.2 + x * 2.5))


def first_levels(lever: Lever | None) -> list[float]:
    """From the value found down to the lowest, in round steps of 6% to 15% of it."""
    if lever is None or not 0 < lever.lowest_level < 1 or not 0 < lever.found < math.inf:
        return [1.0]
    least = lever.found / 16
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
        self.belief = Belief(self._depths, [_typical(lever, x) for x in self._depths])
        # The most by which log power falls with log level.
        self.power_slope = 2.5 if lever is not None and lever.kind == "clock" else 1.0
        self.reach = MAX_LEVELS  # how many levels below the lowest measured one a probe may go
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

    def index(self, level: float) -> int:
        """Of the nearest level."""
        if level not in self._indices:
            gaps = [abs(known - level) for known in self.levels]
            self._indices[level] = gaps.index(min(gaps))
        return self._indices[level]

    def cost(self, index: int) -> Cost:
        if index not in self._costs:
            self._costs[index] = Cost(*map(math.exp, self.belief.mean(index)))
        return self._costs[index]

    def cost_at(self, level: float) -> Cost:
        return self.cost(self.index(level))

    def error(self, index: int) -> float:
        """The relative standard error of a level's time or energy, whichever is larger."""
        belief = self.belief
        return math.sqrt(max(belief.variance(index, TIME), belief.variance(index, ENERGY)))

    def gap_error(self, index: int, other: int, part: int) -> float:
        return math.sqrt(self.belief.gap_variance(index, other, part))

    def is_changed_by(self, window: Window) -> bool:
        """Whether the window shows a workload other than the one that was learned."""
        return self._surprise(self.index(window.level), window) > 0

    def learn(self, window: Window, run_steps: float) -> None:
        index = self.index(window.level)
        held = self._latest_level == self.levels[index]
        if surprise := self._surprise(index, window):
            # A jump under a steady level moved all levels. After a move, it may be this one alone.
            self.belief.widen(common=surprise**2, own=0.0 if held else min(surprise, 0.3) ** 2)
            self.belief.doubt_shape(self._depths, share=min(1.0, surprise / 0.3) ** 2)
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
            self.belief.start_at(index, window.logs)
        self.belief.measure(index, window.logs, window.scatter)
        self.steps[index] += window.steps
        self._costs.clear()
        self._indices.clear()

    def _can_split(self, below: int) -> bool:
        if not 0 < below < len(self.levels) or len(self.levels) >= MAX_LEVELS:
            return False
        return self.levels[below - 1] - self.levels[below] > 0.3 * self.stride

    def _split(self, below: int) -> None:
        gap = self.levels[below - 1] - self.levels[below]
        self.levels.insert(below, self.levels[below] + gap / 2)
        self.steps.insert(below, 0)
        self.belief.split(below, roughness=0.25 * gap / self.stride)
        self._costs.clear()
        self._indices.clear()

    def _surprise(self, index: int, window: Window) -> float:
        """How far off the window is, in logs, if a level that we know cannot explain it."""
        if not self.steps[index]:
            return 0.0
        sigmas = self.belief.sigmas_off(index, window.logs, window.scatter)
        errors = [
            abs(value - mean)
            for value, mean, off in zip(window.logs, self.belief.mean(index), sigmas, strict=True)
            if abs(off) > SURPRISE_SIGMAS
        ]
        return max((error for error in errors if error > SMALLEST_SURPRISE), default=0.0)

    def _follow_drift(self, index: int, window: Window, run_steps: float, held: bool) -> None:
        """Errors that keep their sign show a filter that lags, and others one that jitters."""
        errors = self.belief.sigmas_off(index, window.logs, window.scatter) if held else (0.0, 0.0)
        if held:
            agreement = (errors[0] * self._errors[0] + errors[1] * self._errors[1]) / 2
            change = math.exp(0.4 * (min(4.0, max(-2.0, agreement)) - 0.4))
            self._drift = min(1e4, max(1.0, self._drift * change))
        self._errors = errors
        variance = self._drift * DRIFT_PER_RUN**2 * min(1.0, window.steps / run_steps)
        self.belief.widen(common=variance, own=0.005 * variance)
