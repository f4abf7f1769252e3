"""What could have been done by someone who knew the sweep, and every hour's rate, beforehand."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from greentrain.carbon.intensity import IntensitySource
from greentrain.control.mixing import Point
from greentrain.control.policies.clean_hours.schedule import Schedule, Slot, best_schedule, gears_of
from greentrain.core.units import JOULES_PER_KWH
from greentrain.settings import Settings
from greentrain.simulation.scenario import Scenario

SLOT_SECONDS = 900.0
MAX_SLOTS = 2000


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
    scenario: Scenario, settings: Settings, intensity: IntensitySource, points: Sequence[Point]
) -> Schedule | None:
    """The best for a lone CO2e budget or a limit on time, if the hour matters. Pauses are free."""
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
    best = best_schedule(gears_of(points, may_pause), slots, steps, room)
    return best if best and (room < 0 or best.price <= room) else None
