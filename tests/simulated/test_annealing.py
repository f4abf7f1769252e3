"""When a cooldown begins and ends, on whole simulated jobs."""

from itertools import pairwise

import pytest

from greentrain.simulation.scenario import Phase
from tests.simulated.jobs import changes, run, said, sweep, used

SAVE = Phase("checkpoint", 1, seconds=10.0)


def annealed(share, steps=1000, goal=(), of=None, **scenario):
    scenario = {"can_cap": False, "last_checkpoint": SAVE, **scenario}
    return run({"share": share, "anneal": True, **dict(goal)}, of, steps, **scenario)


def scales(outcome):
    return [outcome.lr_scales.get(step, 1.0) for step in range(1, outcome.steps + 1)]


def check_cooled(outcome, share, steps=1000, of=None, least=0.15):
    assert outcome.status == "budget_exhausted" and used(outcome, of, steps) <= share
    assert all(now <= before for before, now in pairwise(scales(outcome)))
    assert scales(outcome)[-1] < 0.05
    (action,) = changes(outcome, "anneal")
    assert least < 1 - action.step / outcome.steps < 0.27
    (saved,) = outcome.saved_steps
    assert 0.55 * outcome.steps < saved <= action.step


@pytest.mark.parametrize("share", [0.4, 0.6, 0.8])
@pytest.mark.parametrize(
    "scenario",
    [
        {},
        {"noise": 0.15, "order_delay": 2},
        {"queue_steps": 20, "drift": 0.05},
        {"phases": (Phase("eval", 130, 30.0, announced_steps=10), Phase("checkpoint", 200, 10.0))},
    ],
    ids=["plain", "noisy", "queued", "phases"],
)
def test_the_rate_ends_with_the_budget(share, scenario):
    check_cooled(annealed(share, **scenario), share)


def test_the_rate_ends_with_a_budget_wherever_the_evaluations_fall():
    for every in range(100, 200, 9):
        check_cooled(annealed(0.6, phases=(Phase("eval", every, 80.0),)), 0.6, least=0.08)


@pytest.mark.parametrize(("steps", "seconds"), [(60, 5.0), (200, 0.05), (5000, 0.02)])
def test_short_runs_and_quick_steps(steps, seconds):
    of, save = sweep(step_seconds=seconds), Phase("checkpoint", 1, seconds)
    check_cooled(annealed(0.5, steps, of=of, last_checkpoint=save), 0.5, steps, of, least=0.1)


def test_the_cooldown_follows_caps_that_stretch_the_budget():
    outcome = annealed(0.45, can_cap=True)
    check_cooled(outcome, 0.45)
    assert outcome.steps > 550


@pytest.mark.parametrize(
    ("share", "scenario"),
    [
        (1.02, {}),
        (1.04, {"noise": 0.3}),
        (0.8, {"can_cap": True}),
        (0.6, {"speedups": {"fp32": 1.0, "bf16": 2.0}, "loss": lambda *_: 1.0}),
        (1.3, {"size": lambda step: 60 if step < 4 else 1}),  # compiling
        (1.3, {"size": lambda step: 5 if step < 60 else 1}),  # a cold cache
        (1.1, {"size": lambda step: 4 if 700 < step < 720 else 1}),  # a noisy neighbour
    ],
    ids=["close", "noisy", "caps", "bf16", "compiling", "cold", "neighbour"],
)
def test_a_run_that_fits_keeps_its_rates(share, scenario):
    for seed in range(2):
        outcome = annealed(share, seed=seed, **scenario)
        assert (outcome.status, outcome.lr_scales) == ("completed", {})


def test_a_schedule_that_has_all_but_ended_gets_a_short_cooldown():
    outcome = annealed(0.98)
    (action,) = changes(outcome, "anneal")
    assert 900 < action.step < outcome.steps < 1000 and scales(outcome)[-1] < 0.05


def test_only_a_budgets_stop_gets_a_cooldown():
    outcome = annealed(0.6, time_limit=300.0)
    assert (outcome.stop, outcome.lr_scales) == ("time_limit", {})
    outcome = annealed(0.6, goal={"on_exhausted": "warn"})
    assert (outcome.status, outcome.lr_scales) == ("completed", {})


def test_without_a_total_the_budget_is_the_end():
    outcome = annealed(0.6, goal={"total_steps": None})
    check_cooled(outcome, 0.6)
    assert said(outcome, "anneal_no_total").step < 50


def test_a_resume_goes_on_with_the_cooldown():
    whole, resumed = annealed(0.6), annealed(0.6, interrupt_at=(200, 500, 560))
    check_cooled(resumed, 0.6)
    assert scales(resumed)[:570] == pytest.approx(scales(whole)[:570], abs=0.03)


@pytest.mark.parametrize("later", [0.7, 1.8])
def test_the_cooldown_follows_steps_that_change_their_cost(later):
    outcome = annealed(0.6, size=lambda step: later if step > 510 else 1)
    check_cooled(outcome, 0.6, least=0.1)


def test_the_rate_rises_again_if_far_more_steps_become_affordable():
    outcome = annealed(0.4, 2000, size=lambda step: 0.1 if step > 740 else 1)
    rates = scales(outcome)
    assert min(rates[:800]) < 0.5 and max(rates[800:]) == 1 and rates[-1] < 0.05
    assert max(abs(now - before) for before, now in pairwise(rates)) < 0.05
    assert any(notice.key.startswith("anneal_rises") for notice in outcome.notices)


def test_the_early_notice_names_the_setting():
    assert "anneal=True" in said(run({"share": 0.5}, can_cap=False), "budget_short").text
    assert "will be annealed" in said(annealed(0.5), "budget_short").text


@pytest.mark.parametrize("every", [70, 110, 190, 5000])
def test_an_evaluation_at_the_stop_is_inside_the_budget_and_the_time_limit(every):
    evaluation = Phase("eval", every, 120.0, announced_steps=40)
    scenario = {"phases": (evaluation,), "at_stop": evaluation}
    outcome = annealed(0.6, **scenario)
    assert outcome.visited_at_stop and 0.48 < used(outcome, steps=1000) <= 0.6
    assert scales(outcome)[-1] < 0.05
    outcome = annealed(9, time_limit=700.0, **scenario)
    assert outcome.stop == "time_limit" and outcome.seconds < 700
    assert outcome.visited_at_stop == (every < 700)  # only if it has been timed


def test_an_evaluation_at_the_stop_costs_a_run_that_fits_nothing():
    evaluation = Phase("eval", 5000, 200.0, announced_steps=100)
    outcome = annealed(1.03, phases=(evaluation,), at_stop=evaluation)
    assert (outcome.status, outcome.lr_scales) == ("completed", {})


def test_an_evaluation_that_the_budget_cannot_bear_is_left_out():
    evaluation = Phase("eval", 5000, 800.0, announced_steps=400)
    outcome = annealed(0.3, phases=(evaluation,), at_stop=evaluation)
    assert not outcome.visited_at_stop and outcome.steps > 250


@pytest.mark.parametrize("every", [250, 350, 420])
def test_the_checkpoint_before_the_cooldown_is_not_taken_for_a_regular_one(every):
    dear = Phase("checkpoint", every, 40.0)
    outcome = annealed(0.6, phases=(dear,), last_checkpoint=dear)
    check_cooled(outcome, 0.6)
    ends = [moment.affordable_steps for moment in outcome.history if moment.step > 440]
    assert ends == pytest.approx([outcome.steps] * len(ends), abs=25)
