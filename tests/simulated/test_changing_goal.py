"""The goal arrives with each observation, so it may change while the job runs."""

import pytest
from msgspec.structs import replace

from greentrain.control import controller
from greentrain.control.core import Core
from greentrain.control.policy import Choice, Policy, Proposal
from greentrain.control.types import Goal
from greentrain.settings import Settings
from tests.simulated.jobs import changes, run, said, sweep, uncapped_joules, used

UNCAPPED = uncapped_joules(sweep(), 2000)


@pytest.fixture
def from_step_600(monkeypatch):
    def change(share=None, **given):
        given |= {"budget": f"{share * UNCAPPED} J"} if share else {}
        goal, plan = Goal.of(Settings.parse({"total_steps": 2000, **given}), 0.0), Core.plan

        def with_later_goal(self, seen):
            return plan(self, replace(seen, goal=goal) if seen.steps_done >= 600 else seen)

        monkeypatch.setattr(Core, "plan", with_later_goal)

    return change


def caps_after(outcome, step):
    return {round(moment.cap_watts) for moment in outcome.history if moment.step > step}


@pytest.mark.parametrize("first", [{}, {"share": 1.2}])
def test_a_budget_that_comes_or_falls_is_paced_to(from_step_600, first):
    from_step_600(0.88)
    outcome = run(first)
    assert outcome.steps == 2000 and 0.87 < used(outcome) <= 0.88
    assert 600 <= changes(outcome, "power_cap")[0].step < 640


def test_a_budget_that_rises_lets_a_run_finish_uncapped(from_step_600):
    from_step_600(1.1)
    outcome = run({"share": 0.6})
    assert outcome.steps == 2000 and caps_after(outcome, 640) == {250}
    assert said(outcome, "budget_short").step < 600 <= said(outcome, "fits_again").step


def test_a_budget_that_is_still_too_small_is_announced_again(from_step_600):
    from_step_600(0.5)
    outcome = run({"share": 0.6})
    assert outcome.stop == "budget" and 0.49 < used(outcome) <= 0.5
    assert "budget of 220000 J" in said(outcome, "budget_short:2").text


def test_a_budget_below_what_is_spent_stops_the_run(from_step_600):
    from_step_600(0.1)
    outcome = run({})
    assert outcome.stop == "budget" and outcome.steps < 620


@pytest.mark.parametrize("first", [{"share": 0.8}, {"power_limit": "150 W"}])
def test_caps_go_back_when_the_goal_is_dropped(from_step_600, first):
    from_step_600()
    outcome = run(first)
    assert min(caps_after(outcome, 500)) < 200 and caps_after(outcome, 620) == {250}


@pytest.mark.parametrize("first", [{}, {"power_limit": "200 W"}, {"power_limit": "120 W"}])
def test_a_new_power_limit_is_followed(from_step_600, first):
    from_step_600(power_limit="160 W")
    was, now = (next(m for m in run(first).history if m.step >= step) for step in (800, 2000))
    seconds = now.spent.node_seconds - was.spent.node_seconds
    assert 155 < (now.spent.joules - was.spent.joules) / seconds <= 160


class Fixed(Policy):
    def propose(self, state):
        return Proposal(choice=Choice(0.8, "a policy of one's own"))


def test_a_policy_outranks_those_before_it_and_yields_to_the_power_limit(monkeypatch):
    *lower, power_limit = controller.POLICIES
    monkeypatch.setattr(controller, "POLICIES", (*lower, Fixed, power_limit))
    assert caps_after(run({"share": 1.2}), 10) == {200}
    assert run({"share": 1.2, "power_limit": "150 W"}).peak_watts <= 150


def test_no_policy_gets_past_the_guard(monkeypatch):
    monkeypatch.setattr(controller, "POLICIES", (*controller.POLICIES, Fixed))
    outcome = run({"share": 0.8})
    assert outcome.stop == "budget" and 0.78 < used(outcome) <= 0.8
