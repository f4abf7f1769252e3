"""The cheapest way to spread the remaining steps over hours whose joules differ in price.

In steps per second against watts, the operating points have a lower convex hull. The earliest end
has every slot at its fastest corner. From there the end moves later, and the steps done in the time
gained replace those that were dearest. That solves the linear programme for all ends in one pass.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import pairwise, takewhile
from operator import mul
from typing import NamedTuple

from greentrain.control.mixing import OperatingPoint
from greentrain.core.energy import RatesAhead
from greentrain.core.numeric import lower_hull

DAY_SLOTS = 24  # hours, after which a grid roughly repeats itself


class Speed(NamedTuple):
    """An operating point as a rate of work and a draw."""

    steps_per_second: float
    watts: float
    level: float | None  # None: paused, at no cost


class Slot(NamedTuple):
    seconds: float
    rate: float  # per joule
    is_paused: bool = False


class Schedule(NamedTuple):
    seconds: float
    paused_seconds: float  # of those
    joules: float
    price: float  # of all the work and the restarts, in the slots' unit
    faster: Speed  # of the two that the first running slot mixes; often they are one
    slower: Speed
    slots: Sequence[Slot]  # that it was made for

    @property
    def wait_seconds(self) -> float:
        """Of the pause that it begins with, if it does."""
        return sum(slot.seconds for slot in takewhile(lambda one: one.is_paused, self.slots))


def speeds_of(points: Sequence[OperatingPoint], pauses_for_free: bool = False) -> list[Speed]:
    """The hull, slowest first. It can go below the most efficient cap, to sit out a dear hour."""
    speeds = [Speed(1 / point.step.seconds, point.step.watts, point.level) for point in points]
    speeds += [Speed(0.0, 0.0, None)] * pauses_for_free
    return lower_hull(speeds, lambda one: (-one.steps_per_second, one.watts))[::-1]


def slopes_of(speeds: Sequence[Speed]) -> list[float]:
    """The joules of a step that is gained by moving up from each speed."""
    return [
        (fast.watts - slow.watts) / (fast.steps_per_second - slow.steps_per_second)
        for slow, fast in pairwise(speeds)
    ]


def slots_of(ahead: RatesAhead, dimension: str, now: float, seconds: float) -> list[Slot]:
    """From `now`, for that long. Past the forecast's end, its last day stands for all others."""
    end = max(now + seconds, math.nextafter(now, math.inf))  # a last token can vanish in rounding
    rates = ahead.per_joule[dimension]
    slots = [
        Slot(min(stop, end) - max(start, now), rate)
        for (start, stop), rate in zip(pairwise(ahead.edges), rates, strict=True)
        if stop > now and start < end
    ]
    if (rest := end - max(now, ahead.edges[-1])) > 0:
        slots += [Slot(rest / len(rates[-DAY_SLOTS:]), rate) for rate in rates[-DAY_SLOTS:]]
    return slots


def best_schedule(
    speeds: Sequence[Speed],
    slots: Sequence[Slot],
    steps: float,
    room: float = -math.inf,
    restart_seconds: float = 0.0,
) -> Schedule | None:
    """The earliest whose price is within `room`; failing that, the cheapest.

    None if the steps do not fit. After paused slots, `restart_seconds` go by at the highest draw.
    """
    best: _Corner | None = None
    before: _Corner | None = None
    for corner in _corners(speeds, slots, steps, restart_seconds):
        if corner[0] <= room:
            best = corner if before is None else _between(before, corner, room)
            break
        if best is None or corner[0] < best[0] * (1 - 1e-12):
            best = corner
        before = corner
    if best is None:
        return None
    price, joules, seconds, paused_seconds, faster, slower = best
    return Schedule(seconds, paused_seconds, joules, price, speeds[faster], speeds[slower], slots)


# Price, joules, seconds, paused seconds, and the first slot's two speeds. Plain, for speed.
_Corner = tuple[float, float, float, float, int, int]


def _between(before: _Corner, after: _Corner, price: float) -> _Corner:
    back = (price - after[0]) / (before[0] - after[0])
    joules, seconds = (after[part] + back * (before[part] - after[part]) for part in (1, 2))
    return price, joules, seconds, after[3], before[4], after[5]


def _corners(
    speeds: Sequence[Speed], slots: Sequence[Slot], steps: float, restart_seconds: float
) -> Iterator[_Corner]:
    """The cheapest schedule for each end in turn. Between two of these, all changes linearly."""
    slopes, top = slopes_of(speeds), speeds[-1]
    price = joules = seconds = paused = restarting = 0.0
    faster = slower = len(slopes)
    filling = steps / top.steps_per_second  # the seconds of work that are still to be placed
    dearest: list[tuple[float, int, int]] = []  # a heap of each slot's dearest steps, negated
    used: list[float] = []  # seconds, by running slot
    rates: list[float] = []
    to_replace = -1.0  # of the dearest steps; negative until they are counted
    for length, rate, is_paused in slots:
        if is_paused:
            seconds, paused, restarting = seconds + length, paused + length, restart_seconds
            continue
        lost = min(length, restarting)
        taken = min(length - lost, filling)
        restarting, filling, left = restarting - lost, filling - taken, length - lost - taken
        seconds, joules = seconds + lost + taken, joules + (lost + taken) * top.watts
        price += (lost + taken) * top.watts * rate
        index, rank = len(used), len(slopes)
        used.append(taken)
        rates.append(rate)
        if not taken and dearest:
            rank = bisect_left(slopes, -dearest[0][0], key=partial(mul, rate))
        if rank:
            heappush(dearest, (-slopes[rank - 1] * rate, -index, rank - 1))
        if filling > 1e-9 * steps / top.steps_per_second:
            continue
        filling = 0.0
        yield price, joules, seconds, paused, faster, slower
        while left > 0 and dearest:
            offer, giver, lower = -dearest[0][0], -dearest[0][1], dearest[0][2]
            rank = lower if giver == index else rank
            if to_replace < 0:
                to_replace = used[giver] * (
                    speeds[lower + 1].steps_per_second - speeds[lower].steps_per_second
                )
            speed, watts, _ = speeds[rank]
            is_all = to_replace <= left * speed
            taken = (to_replace / speed if speed else 0.0) if is_all else left
            left, seconds, to_replace = left - taken, seconds + taken, to_replace - taken * speed
            used[index] += taken
            joules += taken * (watts - speed * slopes[lower])
            price += taken * (watts * rate - speed * offer)
            if giver == 0:
                faster, slower = lower + (not is_all), lower
            if is_all:
                to_replace = -1.0
                heappop(dearest)
                if lower:
                    heappush(dearest, (-slopes[lower - 1] * rates[giver], -giver, lower - 1))
            yield price, joules, seconds, paused, faster, slower
        if not dearest:
            return
