"""The controller as the agent calls it, with observations made by hand."""

import json
import pickle
import subprocess
import sys

import pytest
from msgspec.structs import replace

from greentrain.control.core import Core
from greentrain.control.cost import Cost, read_budgets
from greentrain.control.estimator.curve import first_levels
from greentrain.control.guard.guard import Allocation, Guard
from greentrain.control.types import Goal, Observation, PhaseCost, StepMark
from greentrain.core.energy import Lever, Usage
from greentrain.settings import Settings

CAP = Lever("power_cap", 400.0, 0.25)


def goal(**given):
    return Goal.of(Settings.parse({"total_steps": 1000, **given}), 1e9)


def seen(step, earlier_steps=0, seconds=None, **more):
    """Steps take 1 s and 100 J."""
    seconds = step if seconds is None else seconds
    fields = {
        "goal": None,
        "time": 1e9 + seconds,
        "spent": Usage(100.0 * (earlier_steps + seconds), 0, seconds, seconds),
        "mark": StepMark(step, 0, step, 100.0 * step),
        "newest_step": step,
        "steps_done": earlier_steps + step,
        "tokens_done": 0,
        "per_joule": Usage(1.0),
        "per_second": Usage(0, 0, 1, 1),
    }
    return Observation(**fields | more)


class Steered(Core):
    """The lead's core, with one goal for all observations."""

    def __init__(self, memory=None, **given):
        super().__init__(memory)
        self.goal = goal(**given)

    def plan(self, observation):
        return super().plan(replace(observation, goal=self.goal))


def trained(steps=200):
    core = Steered(budget="200 kJ")
    for step in range(steps + 1):
        plan = core.plan(seen(step, lever=CAP))
    return core, plan


def test_the_first_plan_changes_nothing():
    orders = Steered(budget="50 kJ").plan(seen(0, lever=CAP)).orders
    assert (orders.level, orders.precision, orders.last_step) == (1, None, 3)


def test_last_step_is_safe_at_twice_the_draw():
    _, plan = trained()
    assert 0.9 * 900 < plan.orders.last_step - 200 <= 900  # 180 kJ left, at 200 J a step


def test_a_resume_with_the_budget_gone_takes_no_step():
    plan = Steered(budget="20 kJ").plan(seen(0, earlier_steps=200, is_waiting=True))
    assert (plan.orders.last_step, plan.orders.stop) == (0, "budget")
    assert "used up" in plan.stop_reason
    assert Steered(budget="20 kJ", on_exhausted="warn").plan(seen(0, 200)).orders.last_step is None


def test_a_resume_knows_that_the_rest_of_a_budget_pays_for_no_step():
    memory = json.loads(json.dumps(trained()[0].controller.memory()))
    assert Steered(memory, budget="20.15 kJ").plan(seen(0, 200, lever=CAP)).orders.last_step == 0


def test_a_resume_whose_gpus_are_found_late_keeps_its_curve():
    resumed = Steered(trained()[0].controller.memory(), budget="200 kJ")
    resumed.plan(seen(0, 200, per_second=Usage(0, 0, 1, 0)))
    resumed.plan(seen(1, 200, lever=CAP))
    (point,) = resumed.controller.curve()
    assert point.steps > 150 and point.joules == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 0},
        {"points": "none"},
        {"points": [[1.0, 5, -1.0, 100.0, 0.0]]},
        {"points": [[1.0, 5, 1.0, 1e12, 0.0]]},
        {"saved": {"seconds": float("nan"), "joules": 0.0}},
        {"spent_joules": 1e12},
        {"gpus": 64.0},
    ],
)
def test_a_damaged_or_foreign_memory_is_dropped(damage):
    resumed = Steered(trained()[0].controller.memory() | damage, budget="200 kJ")
    assert resumed.plan(seen(0, 200, lever=CAP)).orders.last_step == 3
    assert resumed.controller.curve() == ()


def test_a_controller_that_takes_over_in_mid_run():
    successor = Steered(trained()[0].controller.memory(), budget="200 kJ")
    phases = {"eval": PhaseCost(4, 0.4, 40.0)}
    plan = successor.plan(seen(200, seconds=200.4, lever=CAP, phases=phases))
    assert plan.orders.last_step > 1000 and plan.forecast.fits
    assert successor.controller.memory()["step_seconds"] == pytest.approx(200, rel=0.02)


def test_a_step_that_hangs_uses_up_the_budget():
    core, _ = trained()
    assert core.plan(seen(200, seconds=1999, lever=CAP)).orders.last_step == 200


def test_spending_that_a_checkpoint_brings_in_is_acted_on_at_once():
    core, _ = trained()
    plan = core.plan(seen(200, lever=CAP, spent=Usage(300_000.0, 0, 200, 200)))
    assert plan.orders.last_step == 200


def test_a_budget_of_a_few_slow_steps_holds():
    slow = Steered(budget="35 kJ")  # steps of 100 s and 10 kJ
    slow.plan(seen(0))
    plan = slow.plan(seen(1, seconds=199, mark=StepMark(1, 0, 100.0, 10_000.0)))
    assert plan.orders.last_step == 2


def test_steps_that_draw_nothing_measurable():
    core = Steered(budget="1 kJ")
    for step in range(100):
        plan = core.plan(seen(step, lever=CAP, spent=Usage(), mark=StepMark(step, 0, step, 0)))
    assert plan.orders.last_step > 1000 and plan.orders.level == 1 and plan.forecast.fits


def test_a_clock_lever_is_named_in_megahertz():
    core, clock = Steered(budget="90 kJ"), Lever("clock", 1.41e9, 0.3)
    plans = [core.plan(seen(step, lever=clock)) for step in range(20)]
    assert plans[-1].orders.level < 1 and plans[-1].level_reason.endswith(" MHz")


def test_its_state_does_not_grow():
    core = Steered(budget="1 MWh", total_steps=10**6)
    sizes = []
    for step in range(0, 30_001, 5):
        core.plan(seen(step, lever=CAP, level=1 - step % 7 * 1e-4))
        if step in (3000, 30_000):
            sizes.append(len(pickle.dumps(core)))
    assert sizes[1] < sizes[0] + 3000 and len(json.dumps(core.controller.memory())) < 3000


@pytest.mark.parametrize("found", [72, 250, 400, 560, 700, 1000, 1.41e9])
def test_levels_run_from_the_value_found_to_the_lowest(found):
    levels = first_levels(Lever("power_cap", found, 0.18))
    assert levels == sorted(set(levels), reverse=True) and (levels[0], levels[-1]) == (1, 0.18)
    assert 6 <= len(levels) <= 15


def test_what_ranks_import_stays_light():
    code = "import sys, greentrain.control.verdict; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" not in modules and "greentrain.control.controller" not in modules


@pytest.mark.parametrize(
    ("given", "more_joules"), [({}, 400), ({"reserve": "1 kJ"}, 0), ({"budget": "2 kJ"}, 130)]
)
def test_a_monitor_in_a_command_keeps_back_the_scripts_exit(given, more_joules):
    """A small budget keeps a tick and 2 s, where its share would be 80 J."""
    observation = seen(10, goal=goal(**{"budget": "100 kJ", **given}))
    [budget] = read_budgets(observation)

    def kept(in_command):
        guard = Guard(Allocation(in_command=in_command))
        return guard.reserve(observation, Cost(1, 100)).to_finish(budget)

    assert kept(True) - kept(False) == pytest.approx(more_joules)


@pytest.mark.parametrize("budget", ["20 kJ", "1 MWh"])
def test_a_plan_keeps_half_a_step_clear_of_where_the_guard_stops(budget):
    observation = seen(10, goal=goal(budget=budget))
    [budget] = read_budgets(observation)
    reserve = Guard(Allocation()).reserve(observation, Cost(1, 100))
    assert reserve.to_plan(budget) - reserve.to_finish(budget) == pytest.approx(50)
