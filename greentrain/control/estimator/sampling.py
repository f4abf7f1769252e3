"""Turning step marks into clean windows: past warm-up, under one settled level, without stalls."""

from __future__ import annotations

import math
from collections import deque

from msgspec import Struct

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.kalman import Pair, Scatter
from greentrain.control.estimator.noise import Average, Noise, Slope, StepSample
from greentrain.control.timing import TICK_SECONDS, WARM_UP_STEPS
from greentrain.control.types import Observation, StepMark

SPEEDING_RATIO = 0.7  # of the first step's time: while steps get this much quicker, they warm up
FIRST_SAMPLES = 3  # in the first window, so that a stall can be told from the rest
MAX_SAMPLES = 64  # in any window, to bound the memory
SETTLING_SHARE = 0.05  # of a step, that may lie in a cap's settling: clocks are no more exact
# A sample that is slower by this share, and by so many standard deviations, holds a stall. So
# many in a row, slower or quicker, show another workload.
STALL_SHARE, STALL_SIGMAS, SHIFT_SAMPLES = 0.1, 6, 3
MISREAD_SHARE = 0.2  # a sample whose draw is this far off the usual, beyond a tick, was misread
TOKEN_MEMORY_STEPS = 500  # over which tokens per step are averaged
FIRST_TOKEN_WEIGHT = 0.001  # in squared logs, of the guess that a step's cost follows its tokens
CLOCK_DRIFT = 0.0001  # seconds per second, by which the clocks of nodes may run apart
_SMALLEST = Cost(1e-9, 1e-9)  # keeps logarithms finite where nothing is measured


class Window(Struct, frozen=True):
    """The cost of an average step at one level."""

    level: float
    steps: int
    step: Cost
    scatter: Scatter

    @property
    def logs(self) -> Pair:
        return math.log(self.step.seconds), math.log(self.step.joules)


class Tokens:
    """How many tokens a step has, and how far its cost follows them (with padding, not at all)."""

    def __init__(self) -> None:
        self._per_step = Average(0.0, weight=0, memory=TOKEN_MEMORY_STEPS)
        self._previous: tuple[float, float] | None = None
        self._following = Slope(first=FIRST_TOKEN_WEIGHT)

    @property
    def per_step(self) -> float:
        return self._per_step.value

    def work(self, steps: int, tokens: float, seconds: float, comparable: bool) -> float:
        self._per_step.add(tokens / steps, weight=steps)
        if tokens <= 0 or self.per_step <= 0:
            return steps
        logs = math.log(tokens / steps), math.log(seconds / steps)
        if comparable and self._previous:
            self._following.add(logs[0] - self._previous[0], logs[1] - self._previous[1])
        self._previous = logs
        return steps * (1 + self._following.value * (tokens / steps / self.per_step - 1))


class StepSampler:
    """Collects the steps between observations as samples, and hands them out as windows."""

    def __init__(self) -> None:
        self.noise = Noise()
        self.tokens = Tokens()
        self.mark = StepMark()
        self.since_mark = NOTHING  # what steps have spent after the mark
        self.stalls: list[Cost] = []  # the excess of slow samples, for the caller to take
        self._recent: deque[Cost] = deque(maxlen=2)
        self._samples: list[StepSample] = []
        self._shifted = False
        self._warm = False
        self.level: float | None = 1.0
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
            self._restart()
        if level != self.level or level is None:
            self.level = level
            self._clean_from_seconds = seen.mark.seconds + self.since_mark.seconds + settle_seconds
            self._restart()
        before, mark = self.mark, seen.mark
        steps = mark.step - before.step
        if steps <= 0:
            return NOTHING
        self.mark = mark
        cost = Cost(mark.seconds - before.seconds, mark.joules - before.joules).at_least(_SMALLEST)
        clean = self.is_clean_from(before, SETTLING_SHARE * cost.seconds / steps)
        comparable = clean and self._warm and bool(self._samples)
        work = self.tokens.work(steps, mark.tokens - before.tokens, cost.seconds, comparable)
        sample = StepSample(steps, work, cost)
        self._recent.append(sample.step)
        if clean:
            self._add(sample)
        return cost

    def is_clean_from(self, mark: StepMark, spare_seconds: float = 0.0) -> bool:
        """Whether the steps after it are past warm-up, and under a level that has settled."""
        is_settled = mark.seconds >= self._clean_from_seconds - spare_seconds
        return is_settled and mark.step >= self._clean_from_step

    def take_window(self, steps: float) -> Window | None:
        """The clean samples so far, once they hold this many steps or the workload has shifted."""
        is_long = sum(sample.steps for sample in self._samples) >= steps
        is_full = is_long or len(self._samples) >= MAX_SAMPLES or self._shifted
        fewest = 1 if self._warm else FIRST_SAMPLES
        if not is_full or len(self._samples) < fewest or self.level is None:
            return None
        samples = _without_misreadings(self._without_stalls())
        self._restart()
        self._warm = True
        cost = sum((sample.cost for sample in samples), NOTHING)
        count = sum(sample.steps for sample in samples)
        step = cost * (1 / sum(sample.work for sample in samples))
        return Window(self.level, count, step, self.noise.scatter(count, cost.seconds))

    def _place_mark(self, seen: Observation) -> None:
        """Marks carry no time of day. The least lag ever seen ties them to the clock."""
        lag = Cost(seen.time - seen.mark.seconds, seen.spent.joules - seen.mark.joules)
        for phase in seen.phases.values():
            lag -= Cost(phase.seconds, phase.joules)
        origin = self._origin or lag
        creep = Cost(CLOCK_DRIFT * (seen.time - self._time), 0.0)
        self._origin = (origin + creep).at_most(lag)
        self._time = seen.time
        self.since_mark = lag - self._origin

    def _restart(self) -> None:
        self._samples, self._shifted = [], False

    def _add(self, sample: StepSample) -> None:
        samples, seconds = self._samples, sample.step.seconds
        while samples and not self._warm and seconds < SPEEDING_RATIO * samples[0].step.seconds:
            del samples[0]
        if samples:
            self.noise.compare(samples[-1], sample)
        samples.append(sample)
        if len(samples) >= 2 * SHIFT_SAMPLES and self._has_shifted():
            self._samples, self._shifted = samples[-SHIFT_SAMPLES:], self._warm

    def _tolerance(self, sample: StepSample) -> float:
        return 1 + max(STALL_SHARE, STALL_SIGMAS * self.noise.step_ratio / math.sqrt(sample.steps))

    def _has_shifted(self) -> bool:
        """Whether the last few samples all lie to one side of those before them."""
        tolerance = self._tolerance(self._samples[-1])
        times = [sample.step.seconds for sample in self._samples[-2 * SHIFT_SAMPLES :]]
        old, new = times[:SHIFT_SAMPLES], times[SHIFT_SAMPLES:]
        return min(new) > tolerance * max(old) or min(old) > tolerance * max(new)

    def _without_stalls(self) -> list[StepSample]:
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


def _without_misreadings(samples: list[StepSample]) -> list[StepSample]:
    """A late reading moves energy between two samples, which would look like another workload."""
    tick_share = TICK_SECONDS / min(sample.cost.seconds for sample in samples)
    if len(samples) < FIRST_SAMPLES or tick_share > MISREAD_SHARE:  # there is no telling
        return samples
    usual = sorted(sample.cost.watts for sample in samples)[len(samples) // 2]
    return [one for one in samples if abs(one.cost.watts / usual - 1) <= MISREAD_SHARE + tick_share]
