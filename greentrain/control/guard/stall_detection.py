"""Tells when a job has stopped stepping, when it goes on, and when it may be ended for that."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from statistics import median_low

from msgspec.structs import replace

from greentrain.control.timing import WARM_UP_STEPS
from greentrain.control.types import Observation, StallSpan
from greentrain.core.numeric import interpolate

USUAL_STEPS = 10  # a stall is longer than this many, and than `stall_after`
QUEUE_RATIO = 1.5  # queued steps end unseen while their rank waits for them, and may be slower
EARLY_SHARE = 0.1  # of `stall_after`: the next observation could come too late
ABORT_SHARE = 0.5  # of `stall_after`, from the limit to an abort
SLOWER_RATIO = 2.0  # a compilation or a recurring break may take this much longer than the last
RHYTHM_SHARE = 0.02  # of its period, by which a break that goes by the clock may be off
UNWATCHED_SECONDS = 2.0  # an observation this much overdue shows that the job was suspended
SAME_TIME_SECONDS = 0.05  # nodes' reports place one moment this differently
_KEPT_SAMPLES = 15
_KEPT_BREAKS = 64


class StallDetector:
    """Owns the time since the job last moved, its usual step, and the breaks that it has taken."""

    def __init__(self) -> None:
        self.limit_seconds: float | None = None  # None while no time without a step would count
        self.stalled_joules = 0.0
        self._stall: StallSpan | None = None
        self._seen: Observation | None = None
        self._step = 0  # the newest that any rank has ended
        self._moved = self._since = 0.0  # `_since` also leaves out what was excused
        self._half_way = 0.0  # from a stall's start to its warning
        self._counted_joules = 0.0  # spent by `_since`, or by the last observation of a stall
        self._slowest_warm_up = 0.0
        self._samples: deque[float] = deque(maxlen=_KEPT_SAMPLES)
        self._breaks: dict[int, StallSpan] = {}  # long ones that a step ended, by the step before

    def observe(self, seen: Observation, due_seconds: float) -> Iterator[StallSpan]:
        """Yields a stall whenever there is news of it. `seen` was due so long after the last."""
        was, self._seen, still = self._seen, seen, seen.standstill
        self._sample_steps(seen, was)
        was = was or seen
        moved, steps = seen.time - still.seconds, max(0, seen.newest_step - self._step)
        is_excused = still.is_excused or seen.is_waiting or not seen.mark.step or _is_done(seen)
        if self._stall and moved < self._half_way:  # a late report of what came before it
            self._moved, self._step, steps = moved, self._step + steps, 0
        has_moved = still.is_working or steps or moved > self._moved + SAME_TIME_SECONDS
        if has_moved or (is_excused and not self._stall):  # ranks that die do not end a stall
            end = max(was.time, moved - steps * self._usual_seconds) if steps else seen.time
            yield from self._end_break(was, end, has_stepped=steps > 0)
            self._moved, self._step = moved, self._step + steps
            self._since = seen.time if is_excused or still.is_working else max(moved, self._since)
            times, joules = (was.time, seen.time), (was.spent.joules, seen.spent.joules)
            self._counted_joules = interpolate(self._since, times, joules)
        elif seen.time - was.time > 2 * due_seconds + UNWATCHED_SECONDS:
            self._since += seen.time - was.time
            self._counted_joules += seen.spent.joules - was.spent.joules
        self.limit_seconds = None if is_excused else self._limit(seen)
        if self.limit_seconds is not None:
            yield from self._judge(seen, seen.time - self._since - self.limit_seconds)

    def _judge(self, seen: Observation, overdue_seconds: float) -> Iterator[StallSpan]:
        goal, still = seen.goal, seen.standstill
        if self._stall is None and overdue_seconds >= -EARLY_SHARE * goal.stall_after:
            self._stall = StallSpan(self._since, _steps_done(seen), self._usual_seconds)
            self._half_way = (self._since + seen.time) / 2
            yield self._stall
        if self._stall is None:
            return
        self.stalled_joules += max(0.0, seen.spent.joules - self._counted_joules)
        self._counted_joules = max(self._counted_joules, seen.spent.joules)
        has_total = goal.total_steps or goal.total_tokens
        may_be_done = still.has_left_loop and not has_total
        is_spared = not goal.aborts_stalls or still.may_be_working or may_be_done
        is_due = overdue_seconds >= ABORT_SHARE * goal.stall_after
        if is_due and not is_spared and not self._stall.aborts:
            self._stall = replace(self._stall, aborts=True)
            yield self._stall

    def _end_break(self, last: Observation, end: float, has_stepped: bool) -> Iterator[StallSpan]:
        """`last` is the last observation in it. A break in a rhythm clears the one before it."""
        stall, self._stall, step = self._stall, None, _steps_done(last)
        if stall:
            yield replace(stall, end=end, has_stepped=has_stepped)
        if not has_stepped or end - self._since < last.goal.stall_after / SLOWER_RATIO:
            return
        if (before := self._one_beat_before(step)) and not (stall or before.recurs):
            self._breaks[before.step] = before = replace(before, recurs=True)
            yield before
        self._breaks[step] = StallSpan(
            stall.start if stall else self._since, step, self._usual_seconds, end, recurs=not stall
        )
        if len(self._breaks) > _KEPT_BREAKS:
            del self._breaks[next(iter(self._breaks))]

    def _one_beat_before(self, step: int) -> StallSpan | None:
        """The break that lies half-way from an earlier one, or from step 0, to this step."""
        for at, span in reversed(self._breaks.items()):
            period = step - at
            misses = (abs(at - period - earlier) for earlier in (0, *self._breaks) if earlier < at)
            if period > 0 and any(miss <= RHYTHM_SHARE * period for miss in misses):
                return span
        return None

    def _sample_steps(self, seen: Observation, was: Observation | None) -> None:
        first, seconds = (was.mark.step, was.mark.seconds) if was else (0, 0.0)
        if seen.mark.step > first:
            sample = (seen.mark.seconds - seconds) / (seen.mark.step - first)
            if first > WARM_UP_STEPS:
                self._samples.append(sample)
            else:
                self._slowest_warm_up = max(self._slowest_warm_up, sample)

    @property
    def _usual_seconds(self) -> float:
        return median_low(self._samples) if self._samples else self._slowest_warm_up

    def _limit(self, seen: Observation) -> float:
        step_seconds = self._usual_seconds
        if seen.mark.step <= seen.precision_step + WARM_UP_STEPS:
            step_seconds = max(step_seconds, SLOWER_RATIO * self._slowest_warm_up)
        steps = max(USUAL_STEPS, QUEUE_RATIO * seen.queued_steps)
        before = self._one_beat_before(_steps_done(seen))
        expected = SLOWER_RATIO * (before.end - before.start) if before and before.end else 0.0
        return max(seen.goal.stall_after, steps * step_seconds, expected)


def _steps_done(seen: Observation) -> int:
    return seen.steps_done + seen.newest_step - seen.mark.step


def _is_done(seen: Observation) -> bool:
    """Whether the job stands at its total. One that has gone past it had more work to do."""
    left = seen.steps_to_total(seen.mark.tokens / max(1, seen.mark.step))
    return left is not None and -2 < left - (seen.newest_step - seen.mark.step) <= 0
