"""Which hours to sit out, when every pause ends in a restart.

Given what a step is worth, the best pauses follow from one pass over the slots. That worth is
bisected until the work just fits. A restart makes pauses all or nothing, so the patterns on both
sides of it are then priced exactly, and so are some between them.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from greentrain.control.policies.clean_hours.schedule import (
    Schedule,
    Slot,
    Speed,
    best_schedule,
    slopes_of,
)

# How many rounds each search gets; more would cost the lead time and change little.
WORTH_BISECTIONS = 11
END_BISECTIONS = 6
PATTERNS_BETWEEN = 8
GROWTH_SHARE = 0.015  # of the work: from one of those to the next


class PauseSearch(NamedTuple):
    speeds: Sequence[Speed]
    steps: float
    restart_seconds: float
    longest_wait: float = math.inf  # for a pause that begins now

    def best(self, slots: Sequence[Slot], room: float = -math.inf) -> Schedule | None:
        """The earliest whose price is within `room`; failing that, the cheapest."""
        best = self._cheapest(slots, room)
        if best is None or best.price > room:
            return best
        early = self.steps / self.speeds[-1].steps_per_second
        for _ in range(END_BISECTIONS):
            middle = (early + best.seconds) / 2
            found = self._cheapest(_until(slots, middle), room)
            if found and found.price <= room:
                best = found
            else:
                early = middle
        return best

    def _cheapest(self, slots: Sequence[Slot], room: float) -> Schedule | None:
        found = []
        for pattern in dict.fromkeys(map(_open_ended, self._patterns(slots))):
            marked = self._marked(slots, pattern)
            if one := best_schedule(self.speeds, marked, self.steps, room, self.restart_seconds):
                found.append(one)
        return min(found, key=lambda one: (max(one.price, room), one.seconds), default=None)

    def _marked(self, slots: Sequence[Slot], running: Sequence[bool]) -> list[Slot]:
        marked, seconds, is_first_pause = [], 0.0, True
        for slot, runs in zip(slots, running, strict=True):
            seconds += slot.seconds
            is_first_pause &= not runs
            is_paused = not runs and not (is_first_pause and seconds > self.longest_wait)
            marked.append(Slot(slot.seconds, slot.rate, True) if is_paused else slot)
        return marked

    def _patterns(self, slots: Sequence[Slot]) -> Iterator[list[bool]]:
        """Each says which slots run. The first has no pause."""
        top = self.speeds[-1]
        too_few, enough = [False] * len(slots), [True] * len(slots)
        yield enough
        dearest_joules = max([top.watts / top.steps_per_second, *slopes_of(self.speeds)])
        low, high = 0.0, 2 * dearest_joules * max((slot.rate for slot in slots), default=0.0)
        for _ in range(WORTH_BISECTIONS):
            worth = (low + high) / 2
            steps, running = self._most_worthwhile(slots, worth)
            if steps >= self.steps:
                high, enough = worth, running
            else:
                low, too_few = worth, running
            yield running
        if too_few != enough:
            yield from islice(self._grown(slots, too_few), PATTERNS_BETWEEN)

    def _most_worthwhile(self, slots: Sequence[Slot], worth: float) -> tuple[float, list[bool]]:
        """The steps done, and the slots that run, for the most gain if a step is worth so much."""
        speeds, slopes, restart = self.speeds, slopes_of(self.speeds), self.restart_seconds
        gain = steps = paused_gain = paused_steps = 0.0  # of the best ways to run, and to be paused
        ran_before: list[tuple[bool, bool]] = []  # on the way to a paused slot, and a running one
        for seconds, rate, _ in slots:
            speed, watts, _ = speeds[bisect_right(slopes, worth / rate) if rate else -1]
            restarted = paused_gain - restart * (worth * speed + rate * (speeds[-1].watts - watts))
            ran_before.append((gain >= paused_gain, gain >= restarted))
            if gain >= paused_gain:
                paused_gain, paused_steps = gain, steps
            elif gain < restarted:
                gain, steps = restarted, paused_steps - restart * speed
            gain += seconds * (worth * speed - rate * watts)
            steps += seconds * speed
        runs, running = gain >= paused_gain, []
        done = steps if runs else paused_steps
        for before in reversed(ran_before):
            running.append(runs)
            runs = before[runs]
        return done, running[::-1]

    def _grown(self, slots: Sequence[Slot], running: list[bool]) -> Iterator[list[bool]]:
        """Pauses give up their cheapest end, slot by slot. Yields once the work might fit."""
        running, needed = list(running), self.steps / self.speeds[-1].steps_per_second
        seconds = sum(slot.seconds for slot, runs in zip(slots, running, strict=True) if runs)
        while not all(running):
            if seconds >= needed:
                needed = seconds + GROWTH_SHARE * needed
                yield list(running)
            beside = zip([True, *running], running, [*running[1:], False], strict=False)
            ends = (i for i, (was, runs, will) in enumerate(beside) if not runs and (was or will))
            cheapest = min(ends, key=lambda index: slots[index].rate)
            running[cheapest] = True
            seconds += slots[cheapest].seconds


def _open_ended(running: list[bool]) -> tuple[bool, ...]:
    """With no pause at the end, since the schedule chooses its own."""
    unused = running[::-1].index(True) if any(running) else len(running)
    return (*running[: len(running) - unused], *[True] * unused)


def _until(slots: Sequence[Slot], end: float) -> list[Slot]:
    starts = accumulate((slot.seconds for slot in slots), initial=0.0)
    return [
        Slot(min(slot.seconds, end - start), slot.rate)
        for slot, start in zip(slots, starts, strict=False)
        if start < end
    ]
