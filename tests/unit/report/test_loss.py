"""The loss against energy, on ledgers of 1 kW and one step a second."""

import csv
import io
import json
import random

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from pytest import approx

from greentrain.cli.main import main
from greentrain.core.energy import Energy, Totals
from greentrain.ledger.records import Loss, Restored
from greentrain.report.analysis import losses as analysis
from greentrain.report.build import load_run
from greentrain.report.compare.runs import compare_runs
from greentrain.report.render.formats import FORMATS, render
from tests.unit.report.ledgers import KWH, START, write_attempt


def falling(step):
    return 5 - step / 1000


def losses(steps, value=falling, first=0, start=START, every=10, **fields):
    """Of an attempt that sets out from step `first`."""
    return [
        Loss(
            time=start + at,
            step=first + at,
            step_time=start + at,
            steps=1 if fields.get("held_out") else every,
            mean=(mean := value(first + at)),
            not_finite=int(mean is None),
            **fields,
        )
        for at in range(every, steps + 1, every)
    ]


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), env={"COLUMNS": "200"})
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize("rows", [1, 360])
def test_a_target_costs_what_was_spent_up_to_it_at_the_rates_of_the_time(tmp_path, rows):
    write_attempt(tmp_path, events=losses(3600), intensities=((0, 100.0), (1800, 300.0)), pue=1.5)
    report = load_run(tmp_path, target_loss=2.3001, rows=rows)
    point = report.training_loss.reached
    assert (point.step, point.seconds, point.it_joules) == approx((2700, 2700, 0.75 * KWH))
    assert (point.facility_joules, point.grams) == approx((1.125 * KWH, 1.5 * (50 + 75)))
    assert report.training_loss.points[-1].grams == approx(report.emissions.operational_grams)
    repriced = load_run(tmp_path, target_loss=2.3001, rows=rows, pue=1, intensity=40)
    assert repriced.training_loss.reached.grams == approx(30)


@pytest.mark.parametrize("lucky", [1, 2, 50, 99, 100])
def test_one_lucky_batch_reaches_nothing(tmp_path, lucky):
    events = losses(100, lambda step: -100.0 if step == lucky else 3.0, every=1)
    curve = load_run(write_attempt(tmp_path, events=events), target_loss=2.99).training_loss
    assert (curve.reached, curve.best.smoothed, curve.last) == (None, 3, 3)
    assert (
        "To training loss 2.99 never reached" in run("report", tmp_path, "--target-loss", 2.99)[1]
    )


def test_a_step_that_is_timed_too_early_is_not_taken_for_a_step_back(tmp_path):
    events = losses(100)
    events[5] = replace(events[5], step_time=START + 25)
    points = load_run(write_attempt(tmp_path, events=events)).training_loss.points
    assert [point.step for point in points] == list(range(10, 101, 10))


def test_a_noisy_loss_reaches_its_target_where_its_trend_does(tmp_path):
    noise = random.Random(0)
    events = losses(3600, lambda step: falling(step) + noise.gauss(0, 0.2), every=4)
    curve = load_run(write_attempt(tmp_path, events=events), target_loss=3).training_loss
    assert curve.reached.step == approx(2000, rel=0.05)
    assert next(event.step for event in events if event.mean <= 3) < 1800


def test_steps_that_a_resume_lost_cost_energy_and_reach_nothing(tmp_path):
    held_out = {"every": 600, "held_out": True}
    write_attempt(tmp_path, status=None, events=losses(3600) + losses(3600, **held_out))
    again = {"first": 1200, "start": START + 9000}
    events = losses(3600, **again) + losses(3600, **again, **held_out)
    write_attempt(
        tmp_path, 2, start=START + 9000, first_step=3600, restored_step=1200, events=events
    )
    report = load_run(tmp_path, target_loss=2.0)
    assert [point.step for point in report.training_loss.points] == list(range(10, 4801, 10))
    assert [point.step for point in report.eval_loss.points] == list(range(600, 4801, 600))
    for curve in (report.training_loss, report.eval_loss):
        assert (curve.reached.step, curve.reached.seconds) == approx((3000, 3600 + 1800))
        assert curve.reached.it_joules == approx(1.5 * KWH)


def test_losses_follow_an_attempt_that_turns_out_to_have_begun_again(tmp_path):
    write_attempt(tmp_path, seconds=600, events=losses(600))
    later = START + 9000
    guessed = [replace(event, step=event.step + 600) for event in losses(290, start=later)]
    recount = Restored(time=later + 295, from_step=600, step=0, tokens=0)
    events = [*guessed, recount, *losses(600, start=later)[29:]]
    write_attempt(tmp_path, 2, start=later, seconds=600, first_step=600, events=events)
    points = load_run(tmp_path).training_loss.points
    assert [(p.step, p.seconds) for p in points] == [(n, 600 + n) for n in range(10, 601, 10)]


def test_what_was_carried_in_counts_and_the_report_admits_what_it_cannot_see(tmp_path):
    carried = replace(Totals.priced(Energy(KWH), 1.0, 100.0), seconds=1000)
    write_attempt(tmp_path, restored_step=1000, carried=carried, events=losses(3600, first=1000))
    point = load_run(tmp_path, target_loss=2.2).training_loss.reached
    assert (point.step, point.it_joules, point.seconds) == approx((2800, 1.5 * KWH, 2800))
    assert "or sooner" in run("report", tmp_path, "--target-loss", 4.5)[1]
    assert "may have reached the target sooner" in run("compare", tmp_path, "--target-loss", 4.5)[1]


def test_a_loss_that_is_not_finite_is_counted_and_is_in_no_format_as_a_number(tmp_path):
    events = losses(3600, lambda step: falling(step) if step <= 3000 else None)
    report = load_run(write_attempt(tmp_path, events=events), target_loss=1)
    curve = report.training_loss
    assert (curve.last, curve.not_finite, curve.reached) == (None, 60, None)
    assert curve.best.smoothed == approx(2, abs=0.1)
    texts = {name: render(report, name) for name in FORMATS}
    assert json.loads(texts["json"], parse_constant=pytest.fail)["training_loss"]["last"] is None
    assert "not finite in 60 sampled values" in texts["markdown"]
    assert "Loss against carbon" in texts["html"]


def test_the_series_has_both_losses_and_an_evaluation_in_parts_is_one(tmp_path):
    parts = [
        Loss(time=START + 60 + at, step=60, step_time=START + 60 + at, held_out=True, **values)
        for at, values in enumerate([{"mean": 1.0}, {"mean": 3.0, "count": 3}])
    ]
    report = load_run(write_attempt(tmp_path, events=losses(3600) + parts), rows=2, target_loss=2)
    assert (report.eval_loss.last, report.eval_loss.reached) == (2.5, None)
    first, second = csv.DictReader(io.StringIO(render(report, "csv")))
    assert (float(first["loss"]), float(second["loss"])) == approx((falling(905), falling(2705)))
    assert (first["eval_loss"], second["eval_loss"]) == ("2.5", "")


def test_a_long_curve_is_thinned_and_keeps_its_best_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_POINTS", 50)
    evaluations = losses(3600, lambda step: 0.5 if step == 1230 else 2.0, held_out=True)
    report = load_run(write_attempt(tmp_path, events=losses(3600) + evaluations), target_loss=3)
    assert len(report.training_loss.points) <= 50 >= len(report.eval_loss.points)
    assert report.training_loss.reached.step == approx(2000, abs=80)
    assert (report.eval_loss.best.step, report.eval_loss.points[-1].step) == (1230, 3600)


def sweep(folder, held_out=()):
    for index, (name, pace) in enumerate({"slow": 1, "quick": 2}.items()):
        events = losses(1800, lambda step, pace=pace: falling(pace * step))
        if name in held_out:
            events += losses(1800, lambda n, pace=pace: falling(pace * n), every=300, held_out=True)
        when = {"run_id": name, "first_gpu": 2 * index, "nodes": (name,), "seconds": 1800}
        write_attempt(folder / name, name=name, events=events, **when)
    return folder


def test_runs_are_compared_at_the_lowest_loss_that_all_reached(tmp_path):
    both = compare_runs([sweep(tmp_path / "both", held_out=("slow", "quick"))])
    assert [(r.loss_kind, r.best_loss, r.target_loss, r.target_step) for r in both.runs] == [
        ("held-out", approx(1.4), 3.2, 900),
        ("held-out", 3.2, 3.2, 1800),
    ]
    assert [line.target_facility_joules for line in both.runs] == approx([KWH / 4, KWH / 2])
    assert both.total.best_loss is None
    one = compare_runs([sweep(tmp_path / "one", held_out=("slow",))])
    assert {line.loss_kind for line in one.runs} == {"training"}


def test_the_commands_say_what_was_never_reached_or_recorded(tmp_path):
    write_attempt(sweep(tmp_path) / "mute", name="mute", start=START + 9000)
    code, text = run("compare", tmp_path, "--target-loss", 2)
    assert (code, text.count("not reached")) == (0, 1)
    assert "Never reached 2: slow. " in text
    assert "No loss to compare was recorded for mute." in text
    assert "no loss was recorded" in run("report", tmp_path / "mute", "--target-loss", 2)[1]
    assert "Loss" not in render(load_run(tmp_path / "mute"), "markdown")
    for command in ("report", "compare"):
        code, text = run(command, tmp_path / "slow", "--target-loss", "nan")
        assert (code, "should be a finite number" in text) == (2, True)
