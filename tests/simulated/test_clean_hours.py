"""Pacing by the hour, and pausing, on the virtual clock."""

import json
from datetime import datetime
from itertools import pairwise

import pytest

from greentrain.carbon.intensity import ConstantIntensity, Intensity
from greentrain.simulation.pipeline import Pass, Pipeline
from greentrain.simulation.scenario import Phase
from tests.simulated.grids import DAY, HOUR, START, grid, sunny, write_series
from tests.simulated.jobs import SHALLOW, changes, run, said, sweep
from tests.tools import greentrain

STEPS = 480
JOB = sweep(step_seconds=DAY / STEPS)  # a day, uncapped
UNCAPPED_KWH = 220 * 24 / 1000


def day(goal, intensity=None, **scenario):
    return run(goal, JOB, STEPS, intensity or grid(), start=START, noise=0.003, **scenario)


def mean_cap(outcome, hours):
    pairs = [(a, b) for a, b in pairwise(outcome.history) if a.seconds % DAY // HOUR in hours]
    seconds = sum(b.seconds - a.seconds for a, b in pairs)
    return sum(a.cap_watts * (b.seconds - a.seconds) for a, b in pairs) / seconds


def sunny_grams(outcome):
    return sum(
        (b.spent.joules - a.spent.joules) * sunny((START + a.seconds) // HOUR * HOUR) / 3.6e6
        for a, b in pairwise(outcome.history)
    )


@pytest.mark.parametrize("goal", [{"deadline": "27h"}, {"budget": f"{UNCAPPED_KWH * 210} g"}])
def test_a_series_that_never_changes_is_a_constant(goal):
    flat = day(goal, grid(lambda time: 250.0))

    assert flat.actions == day(goal, ConstantIntensity(Intensity(250.0, "test"))).actions


def test_under_a_deadline_it_runs_harder_in_clean_hours():
    ours, blind = day({"deadline": "26h"}), day({"deadline": "26h"}, grid(lambda time: 250.0))

    assert ours.steps == STEPS and ours.seconds <= 26 * HOUR
    assert mean_cap(ours, range(10, 14)) > mean_cap(ours, (21, 22, 23)) + 40
    assert ours.spent.grams < 0.98 * sunny_grams(blind)
    assert not changes(ours, "pause")


def test_a_slowdown_is_spent_in_dirty_hours_and_never_before_it_is_earned():
    goal, job = {"max_slowdown": "5%"}, sweep(step_seconds=2 * DAY / 1000)
    ours, blind = (
        run(goal, job, 1000, source, start=START, noise=0.003)
        for source in (grid(), grid(lambda time: 250.0))
    )

    assert ours.spent.grams < 0.98 * sunny_grams(blind)
    assert mean_cap(ours, range(10, 14)) > mean_cap(ours, (21, 22, 23)) + 40
    later = [one for one in ours.history if one.step > 200]  # the first probes are on credit
    assert all(one.seconds <= 1.05 * one.step * 2 * DAY / 1000 for one in later)


@pytest.mark.parametrize("pause", [False, True])
@pytest.mark.parametrize(
    "trouble",
    [
        {"size": lambda step: 1.008 if step > 100 else 1.0},
        {"phases": (Phase("checkpoint", 60, 240.0),)},
        {"lever_lost_at": 200},
        {"interrupt_at": (100, 300), "order_delay": 2},
    ],
)
def test_the_deadline_holds_with_the_slack_spent_early(trouble, pause):
    assert day({"deadline": "27h", "pause": pause}, **trouble).seconds <= 27 * HOUR


@pytest.mark.parametrize(
    ("goal", "slowest"), [({"deadline": "26h"}, 26 / 24), ({"max_slowdown": "4%"}, 1.04)]
)
def test_light_stages_keep_lower_caps_while_the_level_follows_the_hour(goal, slowest):
    def pipeline(unit):
        stages = tuple(
            tuple(Pass(cap, unit * size * t, 2 * unit * size * t, cap, 75) for cap, t, _ in SHALLOW)
            for size in (0.8, 1.0, 0.8, 0.7)
        )
        return Pipeline("gpu", "model", 32, stages, 1)

    job = pipeline(DAY / 2000 / pipeline(1.0).step([300.0] * 4, None)[0])
    ours, blind, one_cap = (
        run(goal, job.sweep(), 2000, source, start=START, pipeline=stages)
        for source, stages in ((grid(), job), (grid(lambda time: 250.0), job), (grid(), None))
    )

    assert ours.steps == 2000 and ours.seconds <= slowest * DAY
    assert ours.balance.busiest == (1,)
    assert mean_cap(ours, range(10, 14)) > mean_cap(ours, (21, 22, 23)) + 10
    assert ours.spent.grams < min(sunny_grams(blind), 0.98 * one_cap.spent.grams)


def test_a_carbon_budget_is_kept_by_the_same_means():
    grams = UNCAPPED_KWH * 250 * 0.93
    ours = day({"budget": f"{grams} g"})

    assert ours.steps == STEPS and 0.97 * grams < ours.spent.grams <= grams
    assert mean_cap(ours, range(10, 14)) > mean_cap(ours, range(2, 5)) + 40
    assert not said(ours, "budget_short")


def test_a_cost_budget_follows_the_price_series(tmp_path):
    prices = write_series(tmp_path / "prices.csv", "time,price (EUR/MWh)", sunny)
    money = UNCAPPED_KWH * 0.25 * 0.93
    goal = {"budget": f"{money} EUR", "price": "0.9 EUR/kWh", "price_series": str(prices)}
    ours = day(goal, grid(lambda time: 250.0))

    assert ours.steps == STEPS and 0.97 * money < ours.spent.cost <= money
    assert mean_cap(ours, range(10, 14)) > mean_cap(ours, range(2, 5)) + 40


@pytest.mark.parametrize("can_cap", [True, False])
def test_pauses_sit_out_dirty_hours_and_the_deadline_holds(can_cap):
    ours = day({"deadline": "44h", "pause": True}, can_cap=can_cap)

    assert ours.steps == STEPS and ours.seconds <= 44 * HOUR
    assert 1 <= len(changes(ours, "pause")) <= 3
    assert ours.spent.grams < 0.75 * day({"deadline": "44h"}, can_cap=can_cap).spent.grams
    assert ours.spent.gpu_seconds < ours.seconds - 8 * HOUR


def test_no_pause_that_does_not_repay_its_restart():
    mild = grid(lambda time: 250 + (sunny(time) - 250) / 50)

    assert not changes(day({"deadline": "44h", "pause": True}, mild, can_cap=False), "pause")
    assert changes(
        day({"deadline": "44h", "pause": True, "restart_time": "5s"}, mild, can_cap=False), "pause"
    )


def test_the_deadline_holds_when_the_forecast_is_upside_down():
    ours = day({"deadline": "36h", "pause": True}, grid(sunny, lambda time: 500 - sunny(time)))

    assert ours.steps == STEPS and ours.seconds <= 36 * HOUR


def test_under_a_budget_it_pauses_only_if_caps_cannot_do():
    tight, loose = (UNCAPPED_KWH * 250 * share for share in (0.55, 0.95))
    ours = day({"budget": f"{tight} g", "pause": True})

    assert ours.steps == STEPS and ours.spent.grams <= tight and changes(ours, "pause")
    assert not ours.notices
    assert all(one.forecast.fits for one in ours.history if one.forecast)
    assert not changes(day({"budget": f"{loose} g", "pause": True}), "pause")


def test_a_budget_just_out_of_reach_is_still_worth_pauses_and_a_hopeless_one_is_not():
    def attempt(grams_per_kwh):
        return day({"budget": f"{UNCAPPED_KWH * grams_per_kwh} g", "pause": True}, can_cap=False)

    close, hopeless = attempt(70), attempt(30)

    assert changes(close, "pause") and said(close, "budget_short") and close.steps > 360
    assert not changes(hopeless, "pause") and said(hopeless, "budget_short")


def test_a_second_budget_counts_the_hours_held_at_a_low_cap():
    ours = day({"budget": [f"{UNCAPPED_KWH * 250 * 0.9} g", "25.5 GPU-hours"], "pause": True})

    assert ours.steps == STEPS and ours.spent.gpu_seconds <= 25.5 * HOUR


@pytest.mark.parametrize("goal", [{"deadline": "2h"}, {"budget": "5 kg"}])
def test_work_too_small_for_the_clock_to_tell_can_be_planned(goal):
    batch = 2**22  # one token is left after 30 steps
    goal = {**goal, "total_steps": None, "total_tokens": 30 * batch + 1}

    ours = run(goal, sweep(step_seconds=0.4), 31, grid(), start=START + 5, tokens=lambda _: batch)

    assert (ours.status, ours.steps) == ("completed", 31)


def test_a_pause_ends_after_a_day():
    spell = grid(*[lambda time: 900.0 if time < START + 40 * HOUR else 50.0] * 2)
    ours = day({"deadline": "80h", "pause": True}, spell)

    first, second = (datetime.fromisoformat(one.value) for one in changes(ours, "pause")[:2])
    assert DAY < first.timestamp() - START < DAY + 3 * HOUR
    assert second.timestamp() == START + 40 * HOUR


def test_simulate_shows_pauses_and_hindsight(tmp_path):
    series = write_series(tmp_path / "grid.csv", "time,intensity (g/kWh)", sunny)
    rows = (f"{one.cap_watts},{one.step_seconds},{one.watts}" for one in JOB.points)
    (tmp_path / "sweep.csv").write_text("\n".join(["power_limit_w,step_seconds,power_w", *rows]))

    result = greentrain(
        *("simulate", "--sweep", tmp_path / "sweep.csv", "--total-steps", STEPS, "--json"),
        *("--intensity", series, "--start", "2024-03-25 00:00Z", "--deadline", "44h"),
        "--pause",
    )

    answer = json.loads(result.stdout)
    others = answer["alternatives"]
    assert "pause" in [action["kind"] for action in answer["actions"]]
    assert others["hindsight"]["grams"] < answer["grams"] < others["least_energy"]["grams"]
