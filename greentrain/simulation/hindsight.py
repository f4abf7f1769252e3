"""The best that anyone could do who knew the sweep, and each hour's intensity, beforehand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from greentrain.carbon.intensity import IntensitySource
from greentrain.control.cost import TIME, Cost, Rate, StepLimit
from greentrain.control.mixing import OperatingPoint, best_mix
from greentrain.control.policies.clean_hours.schedule import (
    Schedule,
    Slot,
    best_schedule,
    speeds_of,
)
from greentrain.core.numeric import interpolate
from greentrain.core.sweeps import Sweep
from greentrain.core.units import JOULES_PER_KWH
from greentrain.settings import Settings
from greentrain.simulation.machine import Machine, step_cost
from greentrain.simulation.scenario import Scenario

SLOT_SECONDS = 900.0
MAX_SLOTS = 2000


def measured_points(sweep: Sweep, host_watts: float, settings: Settings) -> list[OperatingPoint]:
    """By rising cap, so the last is the uncapped one."""
    found = sweep.top.cap_watts
    return [
        OperatingPoint(
            point.cap_watts / found, step_cost(sweep, point.cap_watts, host_watts, settings)
        )
        for point in sweep.points
    ]


def under_limit(points: Sequence[OperatingPoint], watts: float) -> list[OperatingPoint]:
    """The points within a power limit, and the caps between two points that just meet it."""
    kept = [point for point in points if point.step.watts <= watts]
    for low, high in pairwise(points):
        if low.step.watts <= watts < high.step.watts:
            draws = (low.step.watts, high.step.watts)
            seconds = interpolate(watts, draws, (low.step.seconds, high.step.seconds))
            level = interpolate(watts, draws, (low.level, high.level))
            kept.append(OperatingPoint(level, Cost(seconds, seconds * watts)))
    return kept


def true_slots(rate: Callable[[float], float], start: float, seconds: float) -> list[Slot]:
    length = max(SLOT_SECONDS, seconds / MAX_SLOTS)
    slots, time, end = [], start, start + seconds
    while time < end:
        until = min(end, time + length - time % SLOT_SECONDS)
        slots.append(Slot(until - time, rate((time + until) / 2)))
        time = until
    return slots


def grams_per_joule(intensity: IntensitySource) -> Callable[[float], float]:
    return lambda time: intensity.at(time).grams_per_kwh / JOULES_PER_KWH


def clean_hindsight(
    scenario: Scenario,
    settings: Settings,
    intensity: IntensitySource,
    points: Sequence[OperatingPoint],
) -> Schedule | None:
    """The best schedule for a lone CO2e budget or a limit on time, with free pauses.

    None if the hour does not matter.
    """
    if not scenario.can_cap:
        points = points[-1:]
    room, steps, may_pause = -1.0, scenario.steps, settings.pause
    seconds = steps * max(point.step.seconds for point in points) * (3 if settings.pause else 1)
    if settings.deadline is not None and (settings.pause or not settings.budget):
        seconds = settings.deadline.unix_time(scenario.start) - scenario.start
    if [budget.dimension for budget in settings.budget] == ["grams"]:
        room = settings.budget[0].value
    elif settings.budget or not settings.has_goal:
        return None
    elif settings.max_slowdown is not None:
        seconds = min(seconds, steps * points[-1].step.seconds * (1 + settings.max_slowdown))
        may_pause = False
    slots = true_slots(grams_per_joule(intensity), scenario.start, seconds)
    if len({slot.rate for slot in slots}) < 2:
        return None
    best = best_schedule(speeds_of(points, may_pause), slots, steps, room)
    return best if best and (room < 0 or best.price <= room) else None


def sampled_rates(intensity: IntensitySource, start: float, seconds: float) -> list[float]:
    """Grams per joule, about once a minute."""
    count = min(2000, math.ceil(seconds / 60))
    moments = (start + seconds * (index + 0.5) / count for index in range(count))
    return list(map(grams_per_joule(intensity), moments))


def steady_hindsight(
    scenario: Scenario, settings: Settings, intensity: IntensitySource, points: list[OperatingPoint]
) -> Cost | None:
    """The best mix of caps. None if none meets the goal, or if the best depends on the hour."""
    if not settings.may_cap or not scenario.can_cap:
        return None
    top, machine = points[-1].step, Machine(scenario, settings, intensity)
    limits = []
    for budget in settings.budget:
        kind = budget.dimension
        seconds = top.seconds * scenario.steps
        if kind == "grams" and len(set(sampled_rates(intensity, scenario.start, seconds))) > 1:
            return None
        if kind == "cost" and settings.price_series:
            return None
        rate = Rate(getattr(machine.per_second, kind), getattr(machine.per_joule, kind))
        reserve = sum(one.value for one in settings.reserve if one.dimension == kind)
        limits.append(StepLimit(rate, (budget.value - reserve) / scenario.steps))
    if not settings.budget and settings.deadline is not None:
        seconds = settings.deadline.unix_time(scenario.start) - scenario.start
        limits.append(StepLimit(TIME, seconds / scenario.steps))
    if not settings.budget and settings.max_slowdown is not None:
        limits.append(StepLimit(TIME, top.seconds * (1 + settings.max_slowdown)))
    if settings.power_limit is not None:
        points = under_limit(points, settings.power_limit)
    if not points:
        return None
    mix = best_mix(points, limits, fastest=bool(settings.budget) or not settings.has_goal)
    return mix.step if mix.feasible else None
