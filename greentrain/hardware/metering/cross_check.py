"""Checks a sensor's energy counter against its own power readings. No clock, no threads.

While the two agree, power is sampled seldom, which can only raise a suspicion. A suspicion starts a
trial, as does each minute without one. A trial samples power quickly and decides, allowing for a
load that jumps and for readings that lag.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

TOLERANCE = 0.05
# The slack for a suspicion and for a trial: standard deviations of sampling, and seconds of lag.
# A power reading may be the mean of a second that ended a while ago.
SUSPICION, PROOF = (3.0, 0.7), (4.0, 1.2)
TRIAL_SECONDS = 2.0  # the shortest
UNTRIED_SECONDS = 60.0
RETRIAL_SECONDS = 30.0  # the shortest, for a counter that has been found wrong
HOLD_SECONDS = 0.1  # samples closer than this may be one reading twice
QUICK_SECONDS = 0.5  # samples further apart say nothing of the time between them
SILENT_SECONDS = 10.0
SPREAD_SAMPLES = 30
CounterStatus = Literal["agrees", "low", "high"]


class ComparedSpan(NamedTuple):
    """A span of time, with its energy by the counter and by the power readings."""

    seconds: float = 0.0
    counted: float = 0.0
    integrated: float = 0.0
    variance: float = 0.0  # of `integrated`
    peak_watts: float = 0.0

    def then(self, later: ComparedSpan) -> ComparedSpan:
        sums = (mine + theirs for mine, theirs in zip(self, later, strict=True))
        return ComparedSpan(*sums)._replace(peak_watts=max(self.peak_watts, later.peak_watts))

    @property
    def gap(self) -> float:
        """The joules by which the counter falls short."""
        return self.integrated - self.counted

    def excess(self, tolerance: float = TOLERANCE) -> float:
        return abs(self.gap) - tolerance * max(self.counted, self.integrated)

    def agrees(self, tolerance: float) -> bool:
        is_sure = math.sqrt(self.variance) <= 2 * TOLERANCE * self.integrated
        return is_sure and self.excess(tolerance) <= 0

    def differs(self, sigmas: float, lag_seconds: float) -> bool:
        peak_watts = max(self.peak_watts, self.counted / max(self.seconds, TRIAL_SECONDS))
        return self.excess() > sigmas * math.sqrt(self.variance) + lag_seconds * peak_watts


class CrossCheck:
    """Owns the counter's status: it agrees with the power readings, or is low or high."""

    def __init__(self) -> None:
        self.status: CounterStatus = "agrees"
        self.evidence = ComparedSpan()  # behind the status
        self.disputed_joules = 0.0  # by which the two differed while they disagreed
        self._sample: tuple[float, float] | None = None  # the latest time and watts
        self._samples, self._mean_watts, self._spread = 0, 0.0, 0.0
        self._joules = self._variance = 0.0  # of all the samples
        self._mark: tuple[float, float, float] | None = None  # those at the last counter reading
        self._peak_watts = 0.0  # since then
        self._is_fresh = False  # a sample had just been taken then
        self._open = ComparedSpan()  # since the two last agreed
        self._trial: ComparedSpan | None = ComparedSpan()
        self._tried = 0.0

    @property
    def wants_samples(self) -> bool:
        return self._trial is not None

    def add_power(self, time: float, watts: float) -> None:
        then, before = self._sample or (time, watts)
        self._sample, self._peak_watts = (time, watts), max(self._peak_watts, watts)
        if (seconds := time - then) > SILENT_SECONDS:
            self._mark = None
            return
        self._samples += 1
        weight, surprise = 1 / min(self._samples, SPREAD_SAMPLES), watts - self._mean_watts
        self._mean_watts += weight * surprise
        self._spread = (1 - weight) * (self._spread + weight * surprise**2)
        spread = max((watts - before) ** 2 / 2, self._spread * (seconds > QUICK_SECONDS))
        self._variance += spread * max(seconds, HOLD_SECONDS) ** 2
        self._joules += (before + watts) / 2 * seconds

    def skip_to(self, time: float) -> None:
        """The counter has no figure for the time since its last reading."""
        self._step(time, 0.0)

    def forget(self) -> None:
        """Drop the past, which is not charged to the job and so needs no correction."""
        self._open, self.disputed_joules = ComparedSpan(), 0.0

    def add_counted(self, time: float, joules: float) -> ComparedSpan | None:
        """Returns the span since the two last agreed, if the counter has just been found low."""
        was_fresh = self._is_fresh
        step = self._step(time, joules)
        if step is None:
            return None
        self._open = self._open.then(step)
        if self._trial is None:
            if self._open.differs(*SUSPICION) or time - self._tried >= UNTRIED_SECONDS:
                self._trial = ComparedSpan()
            elif self._open.agrees(TOLERANCE):
                self._open = ComparedSpan()
        elif self._trial.seconds or was_fresh:
            self._trial, self._tried = self._trial.then(step), time
        if self.status != "agrees":
            self.disputed_joules += self._open.gap if self.status == "low" else -self._open.gap
            self._open = ComparedSpan()
        return self._judge(self._trial) if self._trial is not None else None

    def _judge(self, trial: ComparedSpan) -> ComparedSpan | None:
        is_settled = self.status != "agrees"
        if trial.seconds < (RETRIAL_SECONDS if is_settled else TRIAL_SECONDS):
            return None
        if trial.differs(*PROOF):
            self.status = "low" if trial.gap > 0 else "high"
            self.evidence, self._trial = trial, ComparedSpan()
        elif trial.agrees(TOLERANCE / (1 + is_settled)):
            self.status, self._trial = "agrees", None
        else:
            return None
        past, self._open = self._open, ComparedSpan()
        if self.status == "agrees" or past.gap * trial.gap <= 0:
            return None
        self.disputed_joules += abs(past.gap)
        return past if self.status == "low" else None

    def _step(self, time: float, joules: float) -> ComparedSpan | None:
        before, self._mark = self._mark, None
        if self._sample is None or time - self._sample[0] > SILENT_SECONDS:
            return None
        then, watts = self._sample
        self._is_fresh = time - then <= QUICK_SECONDS
        self._mark = (time, self._joules + watts * (time - then), self._variance)
        peak_watts, self._peak_watts = self._peak_watts, watts
        if before is None:
            return None
        seconds, integrated, variance = (a - b for a, b in zip(self._mark, before, strict=True))
        return ComparedSpan(seconds, joules, integrated, variance, peak_watts)
