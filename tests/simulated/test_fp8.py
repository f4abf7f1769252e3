"""When FP8 is tried, kept and undone."""

import random
from unittest import mock

import pytest

from greentrain.control.types import LossGap, Observation
from tests.simulated.jobs import changes, run, said, used
from tests.simulated.test_precision import falling, switches


def fp8_run(goal, speedup=1.25, **scenario):
    speedups, scenario = {"bf16": 1.0, "fp8": speedup}, {"loss": falling, **scenario}
    return run({"precisions": "bf16,fp8", **goal}, speedups=speedups, can_cap=False, **scenario)


def observing(change):
    """`change` gives the fields that the lead sees differently while FP8 is on."""

    def observe(**seen):
        return Observation(**seen | (change(seen) if seen["precision"] == "fp8" else {}))

    return mock.patch("greentrain.simulation.run.Observation", observe)


@pytest.mark.parametrize(
    "goal",
    [
        {},
        {"total_steps": None},
        {"max_slowdown": "0%"},
        {"deadline": "10 h"},
        {"share": 0.85},
        {"share": 0.85, "total_steps": None},
    ],
    ids=str,
)
def test_it_is_tried_and_kept_for_any_goal_or_none(goal):
    outcome = fp8_run(goal, steps=1000)
    assert switches(outcome) == ["fp8"] and outcome.steps == 1000
    assert used(outcome, steps=1000) < 0.82
    assert "energy changed by -20%" in said(outcome, "precision_kept:fp8").text


def test_a_budget_that_fits_at_full_speed_leaves_it_alone_and_says_so():
    outcome = fp8_run({"share": 1.2}, steps=500)
    assert switches(outcome) == [] and said(outcome, "precision_not_needed")


def test_it_spares_the_caps_that_would_keep_a_budget_slowly():
    options = {"speedups": {"bf16": 1.0, "fp8": 1.25}, "loss": falling}
    outcome = run({"share": 0.85, "precisions": "bf16,fp8"}, **options)
    assert switches(outcome) == ["fp8"] and outcome.seconds < 0.85 * 2000


@pytest.mark.parametrize("speedup", [0.81, 1.0])
def test_without_a_saving_it_is_undone_and_not_tried_again_after_a_resume(speedup):
    outcome = fp8_run({}, speedup, steps=1000, interrupt_at=(500,))
    assert switches(outcome) == ["fp8", "bf16"] and used(outcome, steps=1000) < 1.01
    assert "saved no measurable energy" in changes(outcome, "precision")[1].reason


@pytest.mark.parametrize(("seconds", "is_kept"), [(100, True), (1500, False)])
def test_the_recompilation_must_be_repaid(seconds, is_kept):
    switch = changes(fp8_run({}, steps=1000), "precision")[0].step
    outcome = fp8_run({}, steps=1000, waits=lambda step: seconds * (step == switch + 1))
    assert switches(outcome) == (["fp8"] if is_kept else ["fp8", "bf16"])
    assert is_kept or "does not repay the switch" in said(outcome, "precision_useless:fp8").text


def test_it_is_not_tried_if_compiling_took_more_than_it_could_save():
    outcome = fp8_run({}, steps=200, size=lambda step: 100 if step == 1 else 1)
    assert switches(outcome) == []
    assert "compiling took" in said(outcome, "precision_unmeasured:fp8").text


@pytest.mark.parametrize(
    ("gap", "noise", "since", "is_kept"),
    [(0.002, 0.002, 0, True), (0, 0.02, 0, True), (0.03, 0.01, 0, False), (0.03, 0.01, 600, False)],
)
def test_a_loss_that_is_higher_on_the_same_batches_undoes_it(gap, noise, since, is_kept):
    rises, draw = {}, random.Random(0)

    def with_gap(seen):
        step = seen["loss"].step
        rises.setdefault(step, draw.gauss(gap * (step > since), noise))
        return {"loss_gap": LossGap(sum(rises.values()), len(rises))}

    with observing(with_gap):
        outcome = fp8_run({}, steps=1000)
    assert switches(outcome) == (["fp8"] if is_kept else ["fp8", "bf16"])
    assert bool(said(outcome, "precision_kept:fp8")) == (is_kept or since > 0)
    if not is_kept:
        undone = changes(outcome, "precision")[1]
        assert "on the same batches" in undone.reason and since < undone.step < since + 120


def test_a_spoiled_layer_undoes_it_whatever_the_estimate_says():
    with observing(lambda seen: {"loss_gap": LossGap(-(step := seen["loss"].step), step, step)}):
        outcome = fp8_run({}, steps=500)
    assert switches(outcome) == ["fp8", "bf16"] and not said(outcome, "precision_kept:fp8")
    assert "lost most of a layer's output" in said(outcome, "precision_harmful:fp8").text


def test_a_trial_ends_although_the_level_never_reads_back():
    with observing(lambda seen: {"level": None}):
        outcome = fp8_run({}, steps=1000)
    down, up = changes(outcome, "precision")
    assert up.step < down.step + 200 and "did not read back" in up.reason


def test_one_that_saves_energy_but_is_slower_is_undone():
    switch = changes(fp8_run({}, steps=500), "precision")[0].step
    outcome = fp8_run({}, 2.0, steps=500, waits=lambda step: 0.6 * (switch < step < switch + 40))
    assert "fp8 is slower" in changes(outcome, "precision")[1].reason
