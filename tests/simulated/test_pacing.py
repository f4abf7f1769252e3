"""The controller on simulated jobs: budgets, deadlines, slowdowns and awkward workloads."""

import random
import re
from itertools import pairwise

import pytest

from greentrain.carbon.intensity import Intensity
from greentrain.simulation.scenario import Phase
from tests.simulated.jobs import (
    DEEP,
    FLAT,
    SHALLOW,
    changes,
    over_hindsight,
    run,
    said,
    steps_at_caps,
    sweep,
    uncapped_joules,
    used,
)  # fmt: skip


@pytest.mark.parametrize(("shape", "share"), [(DEEP, 0.8), (DEEP, 0.93), (SHALLOW, 0.93)])
def test_a_budget_is_met_close_to_hindsight(shape, share):
    outcome = run({"share": share}, sweep(shape))
    assert outcome.steps == 2000 and used(outcome, sweep(shape)) <= share
    assert over_hindsight(outcome, share, sweep(shape)) < 0.012
    assert not outcome.notices
    assert all(re.search(r"\d+ W", action.reason) for action in outcome.actions)


@pytest.mark.parametrize(("step_seconds", "steps"), [(0.005, 60_000), (180, 600)])
def test_steps_from_milliseconds_to_minutes(step_seconds, steps):
    of = sweep(step_seconds=step_seconds)
    outcome = run({"share": 0.85}, of, steps)
    assert outcome.steps == steps and used(outcome, of, steps) <= 0.85
    assert over_hindsight(outcome, 0.85, of, steps) < 0.025


@pytest.mark.parametrize("goal", [{}, {"share": 1.05}, {"budget": "1 GPU-hour"}])
def test_nothing_is_touched_without_need(goal):
    outcome = run(goal)
    assert outcome.steps == 2000 and not outcome.actions and not outcome.notices
    middle = outcome.history[len(outcome.history) // 2].forecast
    assert middle.fits and middle.spent["joules"].mid == pytest.approx(440_000, rel=0.005)
    assert middle.uncontrolled_joules == pytest.approx(middle.spent["joules"].mid)


def test_a_calm_long_run_is_looked_at_every_few_seconds():
    outcome = run({"share": 0.9}, sweep(step_seconds=0.2), steps=30_000)
    assert outcome.seconds / outcome.observations > 3
    assert outcome.seconds / outcome.checks > 2.5
    assert len(outcome.actions) < 50


@pytest.mark.parametrize(("host_watts", "best_cap"), [(0, 150), (400, 175)])
def test_it_never_sits_below_the_most_efficient_cap(host_watts, best_cap):
    steps = steps_at_caps(run({"share": 0.6}, host_watts=host_watts))
    below = sum(count for cap, count in steps.items() if cap < best_cap - 20)
    assert below < 0.05 * sum(steps.values())


@pytest.mark.parametrize("can_cap", [True, False])
def test_a_run_that_must_stop_is_told_early_and_uses_its_budget(can_cap):
    outcome = run({"share": 0.5}, can_cap=can_cap, drift=0.03)
    assert outcome.status == "budget_exhausted" and 0.98 <= used(outcome) / 0.5 <= 1
    assert said(outcome, "budget_short").step <= 100
    assert "budget of 220000 J" in changes(outcome, "stop")[0].reason
    advice = said(outcome, "budget_needed").text
    assert sum("would do" in notice.text for notice in outcome.notices) == 1
    assert int(re.search(r"near step (\d+)", advice)[1]) == pytest.approx(outcome.steps, rel=0.03)
    enough = re.search(r"A budget of (.+) would do", advice)[1]
    second = run({"budget": enough}, can_cap=can_cap, seed=1, drift=0.03)
    assert second.steps == 2000
    assert second.spent.joules > 0.95 * float(enough.removesuffix(" J"))


def test_only_the_lowest_cap_bites():
    of = sweep(((137, 1.0, 0.85), (165, 1.0, 1.0), (411, 1.0, 1.0)), watts=150)
    outcome = run({"share": 0.9}, of)
    assert outcome.steps == 2000 and used(outcome, of) <= 0.9


def test_without_a_total_it_only_stops_in_time():
    outcome = run({"share": 0.5, "total_steps": None})
    assert [action.kind for action in outcome.actions] == ["stop"]
    assert 0.98 <= used(outcome) / 0.5 <= 1 and said(outcome, "cannot_pace")


def test_a_loop_that_runs_past_its_total_is_stopped_in_time():
    outcome = run({"share": 0.7, "total_steps": 500})
    assert outcome.status == "budget_exhausted" and 0.98 <= used(outcome) / 0.7 <= 1


def test_on_exhausted_warn_goes_on():
    outcome = run({"share": 0.5, "on_exhausted": "warn"})
    assert outcome.steps == 2000 and used(outcome) < 0.77
    assert said(outcome, "budget_exhausted:joules").step == pytest.approx(1333, rel=0.03)


@pytest.mark.parametrize("tight", ["joules", "grams", "cost"])
def test_the_tightest_of_several_budgets_sets_the_pace(tight):
    kwh = uncapped_joules(sweep(), 2000) / 3.6e6
    share = dict.fromkeys(("joules", "grams", "cost"), 0.95) | {tight: 0.85}
    budgets = [
        f"{share['joules'] * kwh} kWh",
        f"{share['grams'] * kwh * 400} g CO2e",
        f"{share['cost'] * kwh * 0.2} EUR",
        "1 node-hour",
    ]
    outcome = run({"budget": budgets, "intensity": "400", "price": "0.2 EUR/kWh"})
    assert outcome.steps == 2000 and 0.84 < used(outcome) <= 0.85


def test_an_energy_budget_and_a_time_budget_can_both_bind():
    outcome = run({"budget": "100 Wh; 2100 GPU-seconds"})  # each alone would do, but not both
    assert outcome.spent.joules <= 360_000 and outcome.spent.gpu_seconds <= 2100
    assert 1880 < outcome.steps < 2000 and said(outcome, "budget_short").step <= 100


def test_a_carbon_budget_is_paced_through_days_of_a_swinging_grid():
    class Grid:
        def at(self, unix_time):
            return Intensity(200 if unix_time % 86400 < 43200 else 600, "test")

    of = sweep(step_seconds=150)
    grams = 0.87 * uncapped_joules(of, 4000) / 3.6e6 * 400
    outcome = run({"budget": f"{grams} g"}, of, 4000, Grid())
    assert outcome.steps == 4000 and 0.97 * grams < outcome.spent.grams <= grams


@pytest.mark.parametrize("seed", range(3))
def test_max_slowdown_holds_and_saves(seed):
    outcome = run({"max_slowdown": "5%"}, seed=seed)
    assert outcome.seconds <= 2100 and 1 - used(outcome) > 0.75 * 0.13  # hindsight saves 13%


def test_a_deadline_alone_saves_the_most_within_it():
    outcome = run({"deadline": "2180 s"})
    assert 2160 < outcome.seconds <= 2180 and used(outcome) < 0.825
    assert used(run({"deadline": "2h"})) < 0.76


def test_a_deadline_out_of_reach_is_announced_and_nothing_is_slowed():
    outcome = run({"deadline": "30 min"})
    notice = said(outcome, "deadline_missed")
    assert notice.step <= 100 and not outcome.actions
    assert run({"deadline": re.search(r"deadline of (.+) would", notice.text)[1]}).notices == []


def test_the_budget_outranks_the_deadline():
    outcome = run({"share": 0.8, "deadline": "2060 s"})
    assert outcome.steps == 2000 and used(outcome) <= 0.8
    notice = said(outcome, "deadline_missed")
    assert notice.step <= 100
    deadline, budget = re.search(
        r"deadline of (.+) would do, or a budget of (.+)\.", notice.text
    ).groups()
    assert not run({"share": 0.8, "deadline": deadline}).notices
    assert run({"budget": budget, "deadline": "2060 s"}).seconds <= 2060


def test_the_budget_outranks_max_slowdown():
    outcome = run({"share": 0.8, "max_slowdown": "3%"})
    assert outcome.steps == 2000 and used(outcome) <= 0.8
    notice = said(outcome, "slowdown_exceeded")
    assert notice.step <= 100
    assert run({"budget": re.search(r"A budget of (.+) would", notice.text)[1]}).seconds <= 2060


@pytest.mark.parametrize(
    "size",
    [lambda step: 60 if step <= 2 else 1, lambda step: 1 + 2 * 0.8**step],
    ids=["compilation", "slow start"],
)
def test_warm_up_is_not_mistaken_for_the_workload(size):
    extra = sum(size(step) - 1 for step in range(1, 2001)) / 2000
    outcome = run({"share": 0.85 + extra}, size=size)
    assert outcome.steps == 2000 and not outcome.notices
    assert outcome.seconds / 2000 - extra < 1.061 * 1.015
    assert outcome.history[-1].forecast.uncontrolled_joules == pytest.approx(
        440_000 * (1 + extra), rel=0.015
    )


@pytest.mark.parametrize("padded", [False, True])
def test_tokens_that_vary_from_step_to_step(padded):
    rng = random.Random(0)
    sizes = [rng.uniform(0.5, 1.5) for _ in range(2001)]
    sizes = [size * 2000 / sum(sizes[1:]) for size in sizes]
    outcome = run(
        {"share": 0.85, "total_steps": None, "total_tokens": 2_000_000},
        tokens=lambda step: 1000 * sizes[step],
        size=None if padded else sizes.__getitem__,
    )
    assert outcome.steps == 2000 and used(outcome) <= 0.85
    assert over_hindsight(outcome, 0.85) < 0.015


def test_total_tokens_without_tokens_is_explained():
    outcome = run({"share": 0.5, "total_steps": None, "total_tokens": 10**6})
    assert said(outcome, "no_tokens") and used(outcome) <= 0.5


@pytest.mark.parametrize("name", ["eval", None])
def test_phases_are_paid_for_whether_declared_or_not(name):
    phase = Phase(name, every_steps=100, seconds=20)
    overhead = 19 * 20 * 0.5 / 2000
    outcome = run({"share": 0.85 + overhead}, phases=(phase,))
    assert outcome.steps == 2000 and used(outcome) <= 0.85 + overhead
    assert outcome.seconds - 19 * 20 < 2000 * 1.061 * 1.02
    assert not said(outcome, "budget_short")


def test_a_phase_in_every_step():
    of = sweep(step_seconds=0.02)
    phase = Phase("data", every_steps=1, seconds=0.004)
    outcome = run({"share": 1.0, "reserve": "0 J"}, of, 10_000, phases=(phase,))
    assert outcome.steps == 10_000 and 0.98 < used(outcome, of, 10_000) <= 1


@pytest.mark.parametrize("given", [False, True])
def test_the_last_checkpoint_is_inside_the_budget(given):
    checkpoint = Phase("checkpoint", every_steps=300, seconds=60)  # 3% of the budget
    goal = {"share": 0.5, "reserve": "6700 J" if given else None}
    outcome = run(goal, phases=() if given else (checkpoint,), last_checkpoint=checkpoint)
    assert 0.98 <= used(outcome) / 0.5 <= 1


def test_a_first_checkpoint_of_modest_size_is_inside_the_budget():
    outcome = run({"share": 0.5}, last_checkpoint=Phase("checkpoint", 1, seconds=15))
    assert 0.99 <= used(outcome) / 0.5 <= 1


@pytest.mark.parametrize(
    ("later", "share"),
    [(sweep(DEEP, 1.3), 0.97), (sweep(DEEP, 0.6), 0.78), (sweep(SHALLOW[:4], 1.0, 180), 0.85)],
    ids=["heavier", "lighter", "another curve"],
)
def test_a_workload_that_changes_half_way(later, share):
    outcome = run({"share": share}, later_sweep=(1000, later))
    assert outcome.steps == 2000 and used(outcome) <= share
    is_uncapped = outcome.history[-1].cap_watts >= 237
    assert is_uncapped or used(outcome) > 0.99 * share


def test_a_slowdown_limit_survives_caps_that_start_to_bite():
    outcome = run({"max_slowdown": "5%"}, sweep(FLAT), later_sweep=(1000, sweep(DEEP)))
    assert outcome.seconds <= 2100


def test_slow_drift_is_followed():
    outcome = run({"share": 0.95}, size=lambda step: 1 + 0.2 * step / 2000)
    assert outcome.steps == 2000 and 0.94 < used(outcome) <= 0.95


def test_a_resume_keeps_what_was_learned():
    outcome = run({"share": 0.85}, interrupt_at=(1000,))
    assert outcome.steps == 2000 and over_hindsight(outcome, 0.85) < 0.012
    later = [action for action in outcome.actions if action.step >= 1000]
    assert later[0].step == 1000 and later[0].value < 250
    assert sum(action.reason.endswith(" W") for action in later) <= 2  # levels tried anew
    assert outcome.history[-1].forecast.uncontrolled_joules == pytest.approx(440_000, rel=0.01)


def test_a_lost_store_stops_the_run_inside_its_budget():
    outcome = run({"share": 0.78}, store_lost_at=500)
    assert outcome.stop == "no_answer" and 0.4 < used(outcome) <= 0.78


def test_a_level_that_does_not_take_effect_is_given_up():
    outcome = run({"share": 0.9}, stuck_below=0.75)
    assert outcome.steps == 2000 and used(outcome) <= 0.9 and said(outcome, "level_refused")


@pytest.mark.parametrize("goal", [{"share": 0.85}, {"max_slowdown": "5%"}, {}])
def test_the_forecast_holds_the_outcome(goal):
    outcome = run(goal)
    forecasts = [moment.forecast for moment in outcome.history if 100 < moment.step < 1950]
    for truth, ranges in (
        (outcome.spent.joules, [forecast.spent["joules"] for forecast in forecasts]),
        (outcome.seconds, [forecast.end_time for forecast in forecasts]),
    ):
        assert sum(one.low <= truth <= one.high for one in ranges) > 0.9 * len(ranges)
        assert all(one.high - one.low < 0.12 * truth for one in ranges)
    assert forecasts[-1].uncontrolled_joules == pytest.approx(440_000, rel=0.01)
    assert forecasts[-1].uncontrolled_seconds == pytest.approx(2000, rel=0.01)


def test_the_first_forecasts_allow_for_gpus_that_are_still_cold():
    outcome = run({}, drift=0.04)
    first = [
        moment.forecast.spent["joules"] for moment in outcome.history if 20 < moment.step < 100
    ]
    assert first and all(1.01 * one.mid < outcome.spent.joules <= one.high for one in first)


@pytest.mark.parametrize("total", [2000, None])
def test_affordable_steps_can_drive_a_schedule(total):
    outcome = run({"share": 0.6, "total_steps": total}, can_cap=False)
    ends = [moment.affordable_steps for moment in outcome.history if moment.step > 60]
    assert all(end == pytest.approx(outcome.steps, rel=0.015) for end in ends)
    assert outcome.steps - 4 <= ends[-1] <= outcome.steps
    assert sum(before != after for before, after in pairwise(ends)) < 15


def test_affordable_steps_is_the_total_of_a_run_that_fits():
    outcome = run({"share": 0.85})
    assert {moment.affordable_steps for moment in outcome.history if moment.step > 60} == {2000}


def test_wild_noise_is_not_taken_for_a_saving():
    rng = random.Random(3)
    loads = [rng.choice([1, 2]) for _ in range(50)]
    of = sweep(FLAT, step_seconds=0.05)
    outcome = run({"share": 1.35}, of, 400, size=lambda step: loads[step // 9], noise=0.2)
    assert len(changes(outcome, "power_cap")) <= 12
    assert used(outcome, of, 400) <= 1.35


# Cap, time and energy. In each, only caps near one that the first probes pass over would do.
KNEE = ((290, 3.0, 1.8), (435, 1.35, 0.95), (507, 1.06, 0.83), (580, 1.04, 0.885), (870, 1, 1))
JAGGED = (
    (137, 1, 1), (205, 1.04, 1.02), (240, 0.93, 0.9), (274, 0.99, 0.98), (370, 1.06, 1.02),
    (411, 1, 1),
)  # fmt: skip


@pytest.mark.parametrize(("shape", "share"), [(KNEE, 0.872), (JAGGED, 0.935)])
def test_a_narrow_dip_is_looked_for_before_a_budget_is_given_up(shape, share):
    for seed in range(3):
        outcome = run({"share": share}, sweep(shape), seed=seed)
        assert outcome.steps == 2000 and used(outcome, sweep(shape)) <= share


def test_the_cap_is_not_raised_in_the_last_steps():
    """A higher draw makes the reserve dearer, with no steps left to save for it."""
    of = sweep([(cap, (350 / cap) ** 0.6, (cap / 350) ** 0.4) for cap in range(100, 351, 25)], 0.5)
    for seed in range(6):
        outcome = run({"share": 0.92}, of, 300, seed=seed, noise=0.03, order_delay=seed % 3)
        caps = pairwise(changes(outcome, "power_cap"))
        assert outcome.steps == 300
        assert not [new for old, new in caps if new.value > old.value and new.step > 285]
