"""When precision is lowered, kept and undone."""

import math
import random

import pytest

from greentrain.simulation.scenario import Phase
from tests.simulated.jobs import changes, run, said, used

BF16 = {"fp32": 1.0, "bf16": 2.0}


def falling(step, precision):
    return 2 + 8 / (1 + step / 50) + random.Random(step).gauss(0, 0.1)


def switches(outcome):
    return [action.value for action in changes(outcome, "precision")]


def test_it_is_left_alone_while_caps_can_keep_the_budget():
    outcome = run({"share": 0.78}, speedups=BF16, loss=falling)
    assert outcome.steps == 2000 and switches(outcome) == []


@pytest.mark.parametrize("can_cap", [True, False])
def test_it_is_lowered_and_kept_when_caps_cannot(can_cap):
    outcome = run({"share": 0.6}, speedups=BF16, loss=falling, can_cap=can_cap)
    assert outcome.steps == 2000 and used(outcome) <= 0.6
    (switch,) = changes(outcome, "precision")
    assert switch.value == "bf16" and switch.step < 100 and "over its budget" in switch.reason
    assert [notice.key for notice in outcome.notices] == ["precision_kept:bf16"]
    assert {point.precision for point in outcome.curve} == {"fp32", "bf16"}
    assert outcome.history[-1].cap_watts == 250  # the budget is loose now
    assert outcome.history[-1].forecast.uncontrolled_joules == pytest.approx(440_000, rel=0.04)


def test_a_deadline_can_call_for_it():
    outcome = run({"deadline": "1500 s"}, speedups=BF16, loss=falling)
    assert switches(outcome) == ["bf16"] and outcome.seconds <= 1500


def test_max_slowdown_never_calls_for_it():
    assert switches(run({"max_slowdown": "0%"}, speedups=BF16, loss=falling)) == []


@pytest.mark.parametrize(("share", "expected"), [(0.6, ["tf32"]), (0.3, ["tf32", "bf16", "fp8"])])
def test_it_goes_down_no_further_than_needed(share, expected):
    speedups = {"fp32": 1.0, "tf32": 1.5, "bf16": 2.0, "fp8": 3.0}
    outcome = run({"share": share}, speedups=speedups, loss=falling)
    assert switches(outcome) == expected and outcome.steps == 2000


def test_one_that_saves_nothing_is_undone_and_the_next_is_tried():
    outcome = run({"share": 0.6}, speedups={"fp32": 1.0, "tf32": 1.0, "bf16": 2.0}, loss=falling)
    assert switches(outcome)[0] == "tf32" and switches(outcome)[-1] == "bf16"
    assert said(outcome, "precision_useless:tf32") and outcome.steps == 2000


def test_with_nothing_left_to_try_the_user_is_told():
    outcome = run({"share": 0.6}, speedups={"fp32": 1.0, "bf16": 0.8}, loss=falling)
    assert switches(outcome) == ["bf16", "fp32"]
    assert "saved no measurable energy" in changes(outcome, "precision")[1].reason
    assert said(outcome, "budget_short").step <= 100 and used(outcome) <= 0.6


@pytest.mark.parametrize("bad", [math.nan, math.inf, 9.0])
def test_a_bad_loss_undoes_it_for_good(bad):
    def loss(step, precision):
        return bad if precision == "bf16" and step > 500 else falling(step, precision)

    outcome = run(
        {"share": 0.65},
        speedups=BF16,
        loss=loss,
        phases=(Phase("checkpoint", every_steps=15, seconds=0.5),),
        interrupt_at=(800,),
    )
    down, up = changes(outcome, "precision")
    assert (down.value, up.value) == ("bf16", "fp32") and 500 < up.step < 560
    assert ("jumped" if bad == 9 else "not finite") in up.reason
    named = int(said(outcome, "precision_undone").text.rstrip(".").split()[-1])
    assert down.step - 30 < named <= down.step and named % 15 == 0
    assert used(outcome) <= 0.65


def test_a_loss_that_creeps_up_is_caught_and_one_spike_is_not():
    def creeping(step, precision):
        return falling(step, precision) + max(0, step - 800) / 150

    def spiking(step, precision):
        return 30 if step == spike[0] else falling(step, precision)

    assert switches(run({"share": 0.6}, speedups=BF16, loss=creeping)) == ["bf16", "fp32"]
    checks = []
    run({"share": 0.6}, speedups=BF16, loss=lambda s, p: checks.append(s) or falling(s, p))
    spike = [step for step in checks if step > 700]
    assert switches(run({"share": 0.6}, speedups=BF16, loss=spiking)) == ["bf16"]


def test_it_says_when_no_loss_guards_the_switch():
    outcome = run({"share": 0.6}, speedups=BF16)
    assert switches(outcome) == ["bf16"] and "loss=" in said(outcome, "precision_unguarded").text
