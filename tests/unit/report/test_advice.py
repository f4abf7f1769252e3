import pytest

from greentrain.carbon.places import world
from greentrain.control.types import CurvePoint, Forecast, Range
from greentrain.core.energy import Lever
from greentrain.ledger.records import Action
from greentrain.report.build import load_run
from greentrain.report.render.formats import render
from tests.unit.report.ledgers import KWH, START, write_attempt

CAPPED = Action(time=START, step=10, kind="power_cap", reason="", value=250.0)


def advice(run_dir, **shape):
    return " ".join(load_run(write_attempt(run_dir, **shape)).advice)


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        # 1 - 1.06 * (0.94 * 0.8 / 0.92 * 600 + 200) / 800 of the energy
        ({}, "--gpu-power=260 to cap the GPUs, which mostly drew 300 W."),
        ({}, "9% of the energy for 6% more time"),
        ({"max_slowdown": "5%"}, "--gpu-power=295 "),
        ({"status": "budget_exhausted", "budget": "1 kWh"}, "--gpu-power=230 "),
        ({"found_cap_watts": 320.0}, "--gpu-power=320 to keep it"),
        ({"site": "frontier", "found_cap_watts": 560.0}, "--gpu-power-cap=260 "),
    ],
)
def test_a_run_that_could_not_cap_is_given_the_schedulers_flag(tmp_path, shape, text):
    assert text in advice(tmp_path, gpu_watts=(300, 300), **{"site": "perlmutter", **shape})


@pytest.mark.parametrize(
    "shape", [{"site": "lumi"}, {"max_slowdown": "1%"}, {"gpu_watts": (60,)}, {"gpu_watts": ()}]
)
def test_no_flag_is_given_that_would_not_help(tmp_path, shape):
    assert "--gpu-power" not in advice(tmp_path, **{"site": "perlmutter", **shape})


def test_the_flag_is_of_the_site_where_the_run_took_place(tmp_path):
    run = load_run(write_attempt(tmp_path, site="perlmutter"), region="FR")
    assert "<code>--gpu-power=350</code>" in render(run, "html")


@pytest.mark.parametrize(("seconds", "time"), [(1.1, "10% more"), (0.98, "about the same")])
def test_a_measured_cap_goes_into_the_flag(tmp_path, seconds, time):
    curve = (CurvePoint(1.0, None, 1.0, 1000, 10), CurvePoint(0.625, None, seconds, 800, 90))
    job = {"lever": Lever("power_cap", 400.0, 0.25)}
    text = advice(tmp_path, site="perlmutter", events=[CAPPED], job=job, snapshot={"curve": curve})
    assert f"20% less energy than at 400 W, in {time} time. Submit with --gpu-power=250 " in text
    assert text.count("--gpu-power") == 1


def test_a_clean_job_with_no_settings_gets_no_advice_but_hears_what_was_assumed(tmp_path):
    run = load_run(write_attempt(tmp_path, intensities=((0, world().intensity),)))
    assert not run.advice and "For the next run" not in render(run, "html")
    assert "Set region" in " ".join(run.caveats) and "cooling is left out" in render(run, "html")


def test_the_budget_to_finish_leaves_room_for_what_stayed_unspent(tmp_path):
    forecast = Forecast({"joules": Range(2.8 * KWH, 3 * KWH, 3.21 * KWH)}, Range(0, 0, 0), False)
    text = advice(tmp_path, status="budget_exhausted", budget="1.2 kWh", job={"forecast": forecast})
    assert "a budget of 3.5 kWh" in text and text.count("kWh") == 1


def test_a_countrys_code_that_is_also_a_states_gets_no_remark(tmp_path):
    run = load_run(write_attempt(tmp_path), region="CA")
    assert run.emissions.sources[0].place == "Canada"
    assert "California" not in " ".join([*run.advice, *run.caveats])
    assert "California" not in render(run, "latex")
