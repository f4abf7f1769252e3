"""How much measurements of a step differ by chance."""

from __future__ import annotations

import math

from msgspec import Struct

from greentrain.control.cost import Cost
from greentrain.control.estimator.kalman import Scatter
from greentrain.control.timing import TICK_SECONDS

# Until the run shows its own, a step's time and its power are taken to vary by these shares.
FIRST_TIME_NOISE, FIRST_POWER_NOISE = 0.015, 0.005
MEMORY_SAMPLES = 100  # after which noise is slowly forgotten, so that it follows the workload
FOLLOW_DOUBT = 0.2  # at first, energy follows time by a factor of 1, give or take this
OUTLIER_SIGMAS = 4  # a larger difference counts as this, so that one stall is not taken for noise
LEAST_VARIANCE = 1e-5  # that an outlier is judged by, so that noise can grow again from nothing
LEAST_ERROR = 0.0002  # as a share: no window is trusted further, however long
HIDDEN_TICKS = 5  # two samples shorter than this are about equally stale, so they seem to agree
_STALE_VARIANCE = TICK_SECONDS**2 / 12  # of a uniform delay


class StepSample(Struct, frozen=True):
    """The steps between two marks."""

    steps: int
    work: float  # in average steps, allowing for their tokens
    cost: Cost

    @property
    def step(self) -> Cost:
        return self.cost * (1 / self.work)


class Average:
    """A mean that starts from a guess, and later forgets slowly."""

    def __init__(self, guess: float, weight: float, memory: float) -> None:
        self.value = guess
        self._weight = weight
        self._memory = memory

    def add(self, value: float, weight: float = 1.0) -> None:
        self._weight = min(self._weight + weight, max(self._memory, weight))
        self.value += (value - self.value) * weight / self._weight


class Slope:
    """A regression through the origin, from 0 to 1, that starts at 1 and forgets slowly."""

    def __init__(self, first: float = 0.0, lasting: float = 0.0) -> None:
        """The weights of the guess: one that is forgotten, and one that is not."""
        self._product = self._square = first
        self._lasting = lasting

    @property
    def value(self) -> float:
        ratio = (self._product + self._lasting) / (self._square + self._lasting)
        return min(1.0, max(0.0, ratio))

    def add(self, x: float, y: float, weight: float = 1.0) -> None:
        kept = 1 - 1 / MEMORY_SAMPLES
        self._product = kept * self._product + weight * x * y
        self._square = kept * self._square + weight * x**2 + 1e-9


class Noise:
    """Judged from neighbouring samples, so that drift is left out."""

    def __init__(self) -> None:
        self._time = Average(FIRST_TIME_NOISE**2, weight=2, memory=MEMORY_SAMPLES)
        # Of energy on time: 1 if a slow step is a busy one, and less if the GPUs only wait.
        self._follow = Slope(lasting=1 / FOLLOW_DOUBT**2)
        self._own = Average(FIRST_POWER_NOISE**2, weight=2, memory=MEMORY_SAMPLES)  # of energy
        self._edge = Average(_STALE_VARIANCE, weight=2, memory=MEMORY_SAMPLES)  # of the counter
        self._hides_staleness = False
        self.step_ratio = FIRST_TIME_NOISE  # the relative standard deviation of one step

    def compare(self, first: StepSample, second: StepSample) -> None:
        a, b = first.cost.seconds, second.cost.seconds
        self._hides_staleness = a + b < HIDDEN_TICKS * TICK_SECONDS
        per_step = 1 / first.steps + 1 / second.steps
        # A stale counter shifts three edges, of which the samples share one.
        per_edge = 2 * (1 / a**2 + 1 / b**2 + 1 / (a * b))
        one, other = first.step, second.step
        time = _relative_gap(one.seconds, other.seconds)
        energy = _relative_gap(one.joules, other.joules)
        rest = (energy - self._follow.value * time) ** 2
        edges = min(rest, TICK_SECONDS**2 * per_edge)
        scale = min(1 / per_step, _outlier(self._time) / max(time**2, 1e-12))
        self._time.add(scale * time**2)
        variance = self._own.value * per_step + self._edge.value * per_edge + 1e-8
        self._follow.add(time, energy, weight=scale * per_step / variance)
        self._own.add(min((rest - edges) / per_step, _outlier(self._own)))
        self._edge.add(edges / per_edge)
        self.step_ratio = math.sqrt(self._time.value + self._own.value)

    def scatter(self, steps: float, seconds: float) -> Scatter:
        """The error of a measurement of that length."""
        edge = max(self._edge.value, _STALE_VARIANCE * self._hides_staleness)
        own = self._own.value / steps + 2 * edge / seconds**2 + LEAST_ERROR**2
        return Scatter(self._time.value / steps + LEAST_ERROR**2, self._follow.value, own)


def _outlier(variance: Average) -> float:
    return OUTLIER_SIGMAS**2 * max(variance.value, LEAST_VARIANCE)


def _relative_gap(first: float, second: float) -> float:
    return 2 * (first - second) / (first + second)
