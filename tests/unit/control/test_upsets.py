"""What a real agent meets and the simulator does not: things change at awkward moments."""

import json

import pytest
from msgspec.structs import replace

from greentrain.core.energy import Lever, RatesAhead
from tests.unit.control.unruly import CAP, SPEEDS, START, UNEVEN, Job

TOTAL = {"total_steps": 3000}
LEVERS = (
    None,
    CAP,
    CAP,
    Lever("power_cap", 300.0, 0.5),
    Lever("power_cap", 400.0, 1.0),
    Lever("clock", 1.41e9, 0.3),
)
READ_BACKS = (
    lambda level: level,
    lambda level: level,
    lambda level: None,
    lambda level: max(level, 0.8),
    lambda level: min(level, 0.8),
)


def in_trial():
    job = Job(precisions=tuple(SPEEDS), budget="700 kJ", **TOTAL)
    return job.until(lambda: job.holder == "LowerPrecision" and job.orders.level < 1)


def in_search(**goal):
    job = Job(loads=UNEVEN, **goal or {"budget": "3.4 MJ", **TOTAL})
    return job.until(lambda: job.holder == "Balancing" and job.orders.sharing)


@pytest.mark.parametrize("busy", [in_trial, in_search])
@pytest.mark.parametrize("later", [{}, TOTAL])
def test_caps_go_back_when_the_goal_is_dropped_during_a_measurement(busy, later):
    job = busy()
    job.aim(**later)
    job.until(lambda: job.orders.level == 1 and not job.holder, most=30)


def test_a_forecast_goes_with_the_total():
    job = Job(budget="2 MJ", **TOTAL)
    job.until(lambda: job.plan.forecast)
    job.aim(budget="2 MJ")
    job.step()
    assert job.plan.forecast is None


def test_a_bad_loss_is_acted_on_although_the_controller_fails_just_then():
    job = in_trial()
    job.until(lambda: job.mark.step > job.precision_step + 1)
    job.loss = None
    with job.failing():
        job.step()
    assert job.look().precision == "fp32"
    assert "precision_undone" in job.said and job.holder != "LowerPrecision"


def test_a_search_that_ends_while_the_controller_fails_releases_the_level():
    job = in_search()
    job.shows_gpus = False
    with job.failing():
        job.step()
    assert job.look().sharing is None and not job.holder


def test_a_search_that_finds_nothing_gives_the_level_its_reason_back():
    job = in_search()
    job.read_back = lambda level: None
    job.until(lambda: job.holder != "Balancing")
    assert "budget" in job.plan.level_reason


def test_no_search_begins_on_gpus_that_are_gone():
    steps = Job(loads=UNEVEN, budget="3.4 MJ", **TOTAL)
    steps.until(lambda: steps.holder == "Balancing")
    job = Job(loads=UNEVEN, budget="3.4 MJ", **TOTAL)
    job.until(lambda: job.mark.step == steps.mark.step - 1)
    job.set_loads((1.0,))
    job.step()
    assert job.holder != "Balancing"


def test_a_probe_of_full_speed_that_does_not_take_effect_is_given_up():
    job = Job(budget="1.05 MJ", **TOTAL)
    job.until(lambda: job.holder == "Probing" and job.orders.level == 1)
    job.read_back = lambda level: min(level, 0.9)
    job.until(lambda: job.holder != "Probing" or job.orders.level < 1, most=40)


def test_a_resume_under_a_power_limit_knows_what_a_step_costs():
    first = Job(power_limit="300 W", budget="2 MJ", **TOTAL)
    first.until(lambda: first.mark.step == 200)
    left = 200  # joules, and a step takes over 300
    memory = json.loads(json.dumps(first.core.controller.memory()))
    job = Job(memory, power_limit="300 W", budget=f"{first.mark.joules + left} J", **TOTAL)
    job.earlier_joules = first.mark.joules
    assert job.look().last_step == 0


def any_goal(job):
    draw, steps = job.random, job.mark.step + job.random.choice([30, 3000, 3000, 100_000])
    joules = 400 * sum(job.loads) * steps * draw.choice([0.5, 0.85, 0.95, 1.3])
    parts = [
        ("total_steps", steps, 0.85),
        ("budget", draw.choice([f"{joules} J", f"{joules * 1e-4} g"]), 0.6),
        ("deadline", f"{steps * draw.choice([0.8, 1.1, 2])} s", 0.25),
        ("max_slowdown", "10%", 0.25),
        ("power_limit", f"{len(job.loads) * draw.choice([50, 250, 330, 900])} W", 0.3),
    ]
    goal = {name: value for name, value, chance in parts if draw.random() < chance}
    pauses = {"deadline", "total_steps"} <= goal.keys() and "max_slowdown" not in goal
    job.aim(**goal, pause=pauses and draw.random() < 0.5)


def upset(job):
    draw, now = job.random, START + job.mark.seconds
    rates = tuple(draw.uniform(2e-5, 2e-4) for _ in range(8))
    changes = {
        "lever": LEVERS,
        "read_back": READ_BACKS,
        "shows_gpus": (True, True, False),
        "switches": (True, True, False),
        "precisions": ((), ("fp32", "bf16"), tuple(SPEEDS)),
        "loss": (2.0, 2.0, 9.0, None),
        "ahead": (None, RatesAhead(tuple(now + 600 * n for n in range(9)), {"grams": rates})),
    }
    name = draw.choice([*changes, "goal", "goal", "loads"])
    if name == "goal":
        any_goal(job)
    elif name == "loads":
        job.set_loads(draw.choice([(1.0,), (1.0, 0.7), UNEVEN, UNEVEN[::-1]]))
    else:
        setattr(job, name, draw.choice(changes[name]))


@pytest.mark.parametrize("seed", range(12))
def test_any_upset_at_any_moment(seed):
    job = Job(loads=UNEVEN, precisions=tuple(SPEEDS), seed=seed)
    any_goal(job)
    for _ in range(500):
        is_upset = job.random.random() < (0.04 if job.holder else 0.015)
        if is_upset:
            upset(job)
        if job.random.random() < (0.3 if is_upset else 0.01):
            with job.failing(at=job.random.choice(["is_news", "planned", "update", "wanted"])):
                job.step()
        job.step()
        orders = job.orders
        assert 0 < orders.level <= job.state.ceiling.top + 1e-9 <= 1 + 1e-9
        assert not orders.sharing or max(orders.sharing.levels) <= 1 + 1e-9
        json.dumps(job.core.controller.memory(), allow_nan=False)
    job.core.controller.curve(), job.core.controller.balance()
    assert len(job.said) < 30
    job.read_back = READ_BACKS[0]
    job.until(lambda: not job.holder, most=2000)
    job.aim()
    job.until(lambda: job.orders.level == 1 and not job.holder)


@pytest.mark.parametrize("step", range(300, 306))
def test_one_misreading_of_the_counter_is_not_taken_for_another_workload(step):
    job = Job(budget="220 kJ", total_steps=600)
    job.until(lambda: job.mark.step == step)
    cost = job.state.estimate.curve.cost(0)
    true, job.mark = job.mark, replace(job.mark, joules=job.mark.joules + 300)
    job.look()
    job.mark = true
    for _ in range(30):
        job.step()
        assert job.state.estimate.curve.cost(0).joules == pytest.approx(cost.joules, rel=0.01)
