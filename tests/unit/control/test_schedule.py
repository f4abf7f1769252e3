"""The schedule and its pauses, against a general solver."""

import math
import random

import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from greentrain.control.policies.clean_hours.pauses import PauseSearch
from greentrain.control.policies.clean_hours.schedule import Slot, best_schedule, speeds_of
from greentrain.settings import Settings
from greentrain.simulation.hindsight import measured_points
from tests.simulated.jobs import sweep

POINTS = measured_points(sweep(), 0, Settings())
GEARS = speeds_of(POINTS)


def cheapest_by(slots, end, steps, may_pause):
    """The linear programme for one end."""
    starts = np.cumsum([0, *(slot.seconds for slot in slots)])
    lengths = np.clip(end - starts[:-1], 0, np.diff(starts))
    choices = [(1 / p.step.seconds, p.step.watts) for p in POINTS] + [(0, 0)] * may_pause
    return linprog(
        [slot.rate * watts for slot in slots for _, watts in choices],
        A_ub=[[-speed for _ in slots for speed, _ in choices]],
        b_ub=[-steps],
        A_eq=np.kron(np.eye(len(slots)), np.ones(len(choices))),
        b_eq=lengths,
    ).fun


def cheapest_with_restarts(slots, steps, restart):
    """Variables: the seconds by slot and gear, whether a slot runs, and whether it restarts."""
    count, one = len(slots), np.eye(len(slots))
    seconds, rates = np.array([slot[:2] for slot in slots]).T
    speeds, watts = np.array([gear[:2] for gear in GEARS]).T
    timed = np.kron(one, np.ones(len(GEARS)))
    resumed = np.hstack([0 * timed, np.eye(count, k=-1) - one, one])[1:]
    is_whole = np.arange(timed.shape[1] + 2 * count) >= timed.shape[1]
    return milp(
        np.r_[np.kron(rates, watts), 0 * rates, restart * watts[-1] * rates],
        constraints=[
            LinearConstraint(np.hstack([timed, -np.diag(seconds), restart * one]), 0, 0),
            LinearConstraint(resumed, 0),
            LinearConstraint(np.r_[np.tile(speeds, count), np.zeros(2 * count)], steps),
        ],
        integrality=is_whole,
        bounds=Bounds(0, np.where(is_whole, 1, np.inf)),
    ).fun


def random_case(seed):
    rng = random.Random(seed)
    slots = [
        Slot(rng.uniform(10, 100), rng.choice([0, 2, *[rng.uniform(0, 5)] * 4])) for _ in range(9)
    ]
    return slots, sum(slot.seconds for slot in slots) * rng.uniform(0.4, 0.99)


def days(seed, hours=30):
    rng = random.Random(seed)
    phase = rng.uniform(0, 7)
    return [Slot(60, 3 + 2 * math.cos(phase + hour / 3.8) + rng.random()) for hour in range(hours)]


@pytest.mark.parametrize("seed", range(12))
def test_no_end_is_cheaper_than_the_schedules(seed):
    (slots, steps), may_pause = random_case(seed), seed % 2 == 0
    best = best_schedule(speeds_of(POINTS, may_pause), slots, steps)

    assert best.price == pytest.approx(cheapest_by(slots, best.seconds, steps, may_pause))
    for end in np.linspace(steps, sum(slot.seconds for slot in slots), 8):
        assert best.price <= cheapest_by(slots, end, steps, may_pause) + 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_with_room_it_is_the_earliest_that_fits(seed):
    slots, steps = random_case(seed)
    fastest = best_schedule(GEARS, slots, steps, math.inf)
    room = (fastest.price + best_schedule(GEARS, slots, steps).price) / 2
    found = best_schedule(GEARS, slots, steps, room)

    assert fastest.seconds == pytest.approx(steps) and fastest.slower == GEARS[-1]
    assert cheapest_by(slots, found.seconds, steps, False) == pytest.approx(room)
    for end in np.linspace(steps, found.seconds - 0.01, 5):
        assert cheapest_by(slots, end, steps, False) > room
    assert best_schedule(GEARS, slots, 3 * steps) is None


@pytest.mark.parametrize("seed", range(6))
def test_the_pauses_are_next_to_the_best_that_pay_for_restarts(seed):
    slots, steps = days(seed), 1000
    found = PauseSearch(GEARS, steps, 10.0).best(slots)

    assert found.paused_seconds > 0
    assert found.price == pytest.approx(cheapest_with_restarts(slots, steps, 10.0), rel=0.003)
    finer = [Slot(15, slot.rate) for slot in slots for _ in range(4)]
    assert PauseSearch(GEARS, steps, 10.0).best(finer).price < 1.003 * found.price


def test_a_pause_that_begins_now_is_no_longer_than_allowed():
    slots = [Slot(60, 9.0)] * 10 + [Slot(60, 1.0)] * 10

    waits = [PauseSearch(GEARS, 300, 10.0, most).best(slots).wait_seconds for most in (900, 200, 0)]

    assert waits == [600, 180, 0]
