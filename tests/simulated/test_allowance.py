"""A run that is given its allowance in slices."""

import math

import pytest
from msgspec.structs import replace

from greentrain.control.core import Core
from greentrain.control.types import AllowancePart
from greentrain.core.energy import Usage
from greentrain.core.units import Amount
from tests.simulated.jobs import FLAT, changes, run, said, sweep, uncapped_joules, used

UNCAPPED = uncapped_joules(sweep(), 2000)
SLICE_JOULES = UNCAPPED / 30


@pytest.fixture
def allow(monkeypatch):
    """The run may have `share` of its uncapped energy. Slices come when it needs them."""

    def give(share, lost_at=math.inf, raised=(math.inf, None)):
        plan, books = Core.plan, {"limit": SLICE_JOULES, "least": 0.0}

        def with_slices(self, seen):
            whole = UNCAPPED * (raised[1] if seen.steps_done >= raised[0] else share)
            spent, in_sight = seen.spent.joules, seen.steps_done < lost_at
            if in_sight and books["limit"] - spent < books["least"] + SLICE_JOULES / 10:
                books["limit"] = min(whole, spent + books["least"] + SLICE_JOULES)
            part = AllowancePart(
                budget=(Amount("joules", whole),),
                spent=Usage(spent),
                held=Usage(books["limit"] - spent),
                expected=Usage((whole if in_sight else books["limit"]) - spent),
                per_joule=seen.per_joule,
                per_second=seen.per_second,
                end="it has ended" if books["limit"] == whole or not in_sight else "",
            )
            result = plan(self, replace(seen, allowance=part))
            books["least"] = result.need.least.joules
            if seen.steps_done < 100:
                books["to_finish"] = result.need.to_finish
            return result

        monkeypatch.setattr(Core, "plan", with_slices)
        return books

    return give


@pytest.mark.parametrize("goal", [{}, {"max_slowdown": "5%"}, {"share": 0.9}])
def test_an_ample_allowance_changes_nothing(allow, goal):
    alone = run(goal)
    allow(3.0)
    shared = run({"allowance": "lab", **goal})
    assert shared.steps == 2000
    assert shared.seconds == pytest.approx(alone.seconds, rel=0.003)
    assert used(shared) == pytest.approx(used(alone), rel=0.003)


@pytest.mark.parametrize(("goal", "share"), [({}, 0.95), ({"share": 0.5}, 0.45)])
def test_a_run_asks_for_what_it_needs_to_finish_within_its_own_budget(allow, goal, share):
    books = allow(3.0)
    run({"allowance": "lab", **goal})
    assert share < books["to_finish"].joules / UNCAPPED < 1.05 * share + 0.07


def test_a_tight_allowance_is_paced_to(allow):
    allow(0.88)
    outcome = run({"allowance": "lab"})
    assert outcome.steps == 2000 and 0.87 < used(outcome) <= 0.88
    assert any("allowance" in action.reason for action in changes(outcome, "power_cap"))


@pytest.mark.parametrize("goal", [{}, {"share": 0.1, "on_exhausted": "warn"}, {"share": 2.0}])
def test_a_short_allowance_is_announced_early_and_stops_the_run(allow, goal):
    allow(0.5)
    outcome = run({"allowance": "lab", **goal})
    assert outcome.stop == "allowance" and 0.485 < used(outcome) <= 0.5
    warning = next(one for one in outcome.notices if "its part of the allowance" in one.text)
    assert warning.step < (300 if goal.get("on_exhausted") else 150)


def test_the_learning_rate_ends_with_the_allowance(allow):
    allow(0.5)
    outcome = run({"allowance": "lab", "anneal": True}, sweep(FLAT))
    [cooldown] = changes(outcome, "anneal")
    assert 0.75 < cooldown.step / outcome.steps < 0.85


def test_a_raised_allowance_lets_the_run_finish_uncapped(allow):
    allow(0.5, raised=(600, 2.0))
    outcome = run({"allowance": "lab"})
    assert outcome.steps == 2000 and round(outcome.history[-1].cap_watts) == 250
    assert said(outcome, "fits_again")


def test_a_step_that_is_dearer_than_a_slice_is_asked_for(allow):
    allow(30.0)
    outcome = run({"allowance": "lab"}, sweep(step_seconds=600.0), steps=20)
    assert (outcome.steps, outcome.stop) == (20, None)


def test_a_run_that_loses_the_folder_trains_to_the_end_of_its_slice(allow):
    books = allow(3.0, lost_at=500)
    outcome = run({"allowance": "lab"})
    assert outcome.stop == "allowance"
    assert books["limit"] - books["least"] < outcome.spent.joules < books["limit"]
