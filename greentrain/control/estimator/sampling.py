"""Turning step marks into clean windows: past warm-up, under one settled level, without stalls."""

from __future__ import annotations

import math
from collections import deque

from msgspec import Struct

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.kalman import Pair, Scatter
from greentrain.control.types import Observation, StepMark

WARM_UP_STEPS = 2  # compilation and allocation land in these, also after a change of precision
TICK_SECONDS = 0.1  # an energy counter may be this stale
STALE_VARIANCE = TICK_SECONDS**2 / 12
MAX_SAMPLES = 64
SMALLEST = Cost(1e-9, 1e-9)  # keeps logarithms finite where nothing is measured


class Sample(Struct, frozen=True):
    """The steps between two marks."""

    steps: int
    work: float  # in average steps, allowing for their tokens
    cost: Cost

    @property
    def step(self) -> Cost:
        return self.cost * (1 / self.work)


class Window(Struct, frozen=True):
    """The cost of an average step at one level."""

    level: float
    steps: int
    step: Cost
    scatter: Scatter

    @property
    def logs(self) -> Pair:
        return math.log(self.step.seconds), math.log(self.step.joules)


class Average:
    """A mean that starts from a guess, and later forgets slowly."""

    def __init__(self, guess: float, weight: float, memory: float) -> None:
        self.value = guess
        self._weight = weight
        self._memory = memory

    def add(self, value: float, weight: float = 1.0) -> None:
        self._weight = min(self._weight + weight, max(self._memory, weight))
        self.value += (value - self.value) * weight / self._weight


class Noise:
    """How much steps differ by chance, judged from neighbouring samples, so drift is left out."""

    def __init__(self) -> None:
        self._time = Average(0.015**2, weight=2, memory=100)
        self._slope = (0.0, 0.0)  # the sums of a weighted regression of energy on time
        self._own = Average(0.005**2, weight=2, memory=100)  # of energy, apart from time
        self._edge = Average(STALE_VARIANCE, weight=2, memory=100)
        self._hides_staleness = False
        self.step_ratio = 0.015  # the relative standard deviation of one step

    @property
    def _follow(self) -> float:
        """1 if a slow step is a busy one, and less if the GPUs only wait."""
        return min(
            1.0, max(0.0, (self._slope[0] + 25) / (self._slope[1] + 25))
        )  # 1 +- 0.2 at first

    def compare(self, first: Sample, second: Sample) -> None:
        a, b = first.cost.seconds, second.cost.seconds
        # Samples of a tick or two are each about as stale as the last, so they seem to agree.
        self._hides_staleness = a + b < 5 * TICK_SECONDS
        per_step = 1 / first.steps + 1 / second.steps
        # A stale counter shifts three edges, of which the samples share one.
        per_edge = 2 * (1 / a**2 + 1 / b**2 + 1 / (a * b))
        one, other = first.step, second.step
        time = _relative_gap(one.seconds, other.seconds)
        energy = _relative_gap(one.joules, other.joules)
        rest = (energy - self._follow * time) ** 2
        edges = min(rest, TICK_SECONDS**2 * per_edge)
        # An outlier counts as four standard deviations.
        scale = min(1 / per_step, 16 * max(self._time.value, 1e-5) / max(time**2, 1e-12))
        self._time.add(scale * time**2)
        weight = (
            scale * per_step / (self._own.value * per_step + self._edge.value * per_edge + 1e-8)
        )
        product, square = self._slope
        self._slope = 0.99 * product + weight * time * energy, 0.99 * square + weight * time**2
        self._own.add(min((rest - edges) / per_step, 16 * max(self._own.value, 1e-5)))
        self._edge.add(edges / per_edge)
        self.step_ratio = math.sqrt(self._time.value + self._own.value)

    def scatter(self, steps: float, seconds: float) -> Scatter:
        floor = 0.0002**2
        edge = max(self._edge.value, STALE_VARIANCE * self._hides_staleness)
        own = self._own.value / steps + 2 * edge / seconds**2
        return Scatter(self._time.value / steps + floor, self._follow, own + floor)


class Tokens:
    """How many tokens a step has, and how far its cost follows them (with padding, not at all)."""

    def __init__(self) -> None:
        self._per_step = Average(0.0, weight=0, memory=500)
        self._previous: tuple[float, float] | None = None
        self._spread = self._following = 1e-3

    @property
    def per_step(self) -> float:
        return self._per_step.value

    def work(self, steps: int, tokens: float, seconds: float, comparable: bool) -> float:
        self._per_step.add(tokens / steps, weight=steps)
        if tokens <= 0 or self.per_step <= 0:
            return steps
        logs = math.log(tokens / steps), math.log(seconds / steps)
        if comparable and self._previous:
            change = logs[0] - self._previous[0]
            self._spread = 0.99 * self._spread + change**2 + 1e-9
            self._following = 0.99 * self._following + change * (logs[1] - self._previous[1])
        self._previous = logs
        following = min(1.0, max(0.0, self._following / self._spread))
        return steps * (1 + following * (tokens / steps / self.per_step - 1))


class Sampler:
    def __init__(self) -> None:
        self.noise = Noise()
        self.tokens = Tokens()
        self.mark = StepMark()
        self.since_mark = NOTHING  # what steps have spent after the mark
        self.stalls: list[Cost] = []  # the excess of slow samples, for the caller to take
        self._recent: deque[Cost] = deque(maxlen=2)
        self._samples: list[Sample] = []
        self._window_steps = 0
        self._shifted = False
        self._warm = False
        self._level: float | None = 1.0
        self._precision: str | None = None
        self._clean_from_step = WARM_UP_STEPS
        self._clean_from_seconds = 0.0
        self._origin: Cost | None = None  # the clock and the meter when the marks were zero
        self._time = 0.0

    @property
    def recent_step(self) -> Cost | None:
        """The cheaper of the last two samples, so that one stall does not count."""
        return self._recent[0].at_most(self._recent[-1]) if self._recent else None

    @property
    def is_past_warm_up(self) -> bool:
        return len(self._recent) > 1 and self.mark.step > WARM_UP_STEPS

    def observe(self, seen: Observation, level: float | None, settle_seconds: float) -> Cost:
        """Take in an observation. Returns what the steps that it adds have cost."""
        self._place_mark(seen)
        if seen.precision != self._precision:
            self._precision, self._warm = seen.precision, False
            self._clean_from_step = seen.precision_step + WARM_UP_STEPS
            self._restart([])
        if level != self._level or level is None:
            self._level = level
            self._clean_from_seconds = seen.mark.seconds + self.since_mark.seconds + settle_seconds
            self._restart([])
        before, mark = self.mark, seen.mark
        steps = mark.step - before.step
        if steps <= 0:
            return NOTHING
        self.mark = mark
        cost = Cost(mark.seconds - before.seconds, mark.joules - before.joules).at_least(SMALLEST)
        clean = (
            before.step >= self._clean_from_step
            and before.seconds >= self._clean_from_seconds - 0.05 * cost.seconds / steps
        )
        comparable = clean and self._warm and bool(self._samples)
        work = self.tokens.work(steps, mark.tokens - before.tokens, cost.seconds, comparable)
        sample = Sample(steps, work, cost)
        self._recent.append(sample.step)
        if clean:
            self._add(sample)
        return cost

    def take_window(self, steps: float) -> Window | None:
        """The clean samples so far, once they hold this many steps or the workload has shifted."""
        full = self._window_steps >= steps or len(self._samples) >= MAX_SAMPLES or self._shifted
        if not full or len(self._samples) < (1 if self._warm else 3) or self._level is None:
            return None
        samples = self._without_stalls()
        self._restart([])
        self._warm = True
        cost = sum((sample.cost for sample in samples), NOTHING)
        count = sum(sample.steps for sample in samples)
        step = cost * (1 / sum(sample.work for sample in samples))
        return Window(self._level, count, step, self.noise.scatter(count, cost.seconds))

    def _place_mark(self, seen: Observation) -> None:
        """Marks carry no time of day. The least lag ever seen ties them to the clock."""
        lag = Cost(seen.time - seen.mark.seconds, seen.spent.joules - seen.mark.joules)
        for phase in seen.phases.values():
            lag -= Cost(phase.seconds, phase.joules)
        origin = self._origin or lag
        creep = Cost(1e-4 * (seen.time - self._time), 0.0)  # clocks of nodes drift apart
        self._origin = (origin + creep).at_most(lag)
        self._time = seen.time
        self.since_mark = lag - self._origin

    def _restart(self, samples: list[Sample]) -> None:
        self._samples, self._shifted = samples, False
        self._window_steps = sum(sample.steps for sample in samples)

    def _add(self, sample: Sample) -> None:
        samples = self._samples
        if samples and not self._warm and sample.step.seconds < 0.7 * samples[0].step.seconds:
            self._restart(samples[1:])  # still speeding up
            self._add(sample)
            return
        if samples:
            self.noise.compare(samples[-1], sample)
        samples.append(sample)
        self._window_steps += sample.steps
        if len(samples) >= 6 and self._has_shifted():
            self._restart(samples[-3:])
            self._shifted = self._warm

    def _tolerance(self, sample: Sample) -> float:
        return 1 + max(0.1, 6 * self.noise.step_ratio / math.sqrt(sample.steps))

    def _has_shifted(self) -> bool:
        """Whether the last three samples all lie to one side of the three before them."""
        tolerance = self._tolerance(self._samples[-1])
        if (
            1 / tolerance
            < self._samples[-1].step.seconds / self._samples[-4].step.seconds
            < tolerance
        ):
            return False
        times = [sample.step.seconds for sample in self._samples[-6:]]
        old, new = times[:3], times[3:]
        return min(new) > tolerance * max(old) or min(old) > tolerance * max(new)

    def _without_stalls(self) -> list[Sample]:
        """A checkpoint outside any phase says nothing of the level, but is still a cost."""
        ordered = sorted(self._samples, key=lambda sample: sample.step.seconds)
        usual = ordered[(len(ordered) - 1) // 2].step
        kept = []
        for sample in ordered:
            if sample.step.seconds > usual.seconds * self._tolerance(sample):
                self.stalls.append((sample.cost - usual * sample.work).at_least(NOTHING))
            else:
                kept.append(sample)
        return kept


def _relative_gap(first: float, second: float) -> float:
    return 2 * (first - second) / (first + second)
