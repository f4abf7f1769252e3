"""What could have been done by someone who knew the whole sweep before the first step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from greentrain.control.cost import ENERGY, TIME, Cost, Limit
from greentrain.control.mixing import Point, best_mix
from greentrain.core.numeric import interpolate
from greentrain.core.sweeps import Sweep
from greentrain.settings import Settings
from greentrain.simulation.machine import step_cost


def measured_points(sweep: Sweep, host_watts: float, settings: Settings) -> list[Point]:
    """By rising cap, so the last is the uncapped one."""
    found = sweep.top.cap_watts
    return [
        Point(point.cap_watts / found, step_cost(sweep, point.cap_watts, host_watts, settings))
        for point in sweep.points
    ]


def under_limit(points: Sequence[Point], watts: float) -> list[Point]:
    """Those that keep a power limit, and the caps between two of them that just do."""
    kept = [point for point in points if point.step.watts <= watts]
    for low, high in pairwise(points):
        if low.step.watts <= watts < high.step.watts:
            draws = (low.step.watts, high.step.watts)
            seconds = interpolate(watts, draws, (low.step.seconds, high.step.seconds))
            level = interpolate(watts, draws, (low.level, high.level))
            kept.append(Point(level, Cost(seconds, seconds * watts)))
    return kept


def fastest_within(points: Sequence[Point], step_joules: float) -> Cost | None:
    mix = best_mix(points, [Limit(ENERGY, step_joules)], fastest=True)
    return mix.step if mix.feasible else None


def most_frugal_within(points: Sequence[Point], step_seconds: float) -> Cost | None:
    mix = best_mix(points, [Limit(TIME, step_seconds)], fastest=False)
    return mix.step if mix.feasible else None
