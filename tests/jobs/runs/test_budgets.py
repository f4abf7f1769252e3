"""Budgets, on real ranks over stand-in GPUs whose speed follows their cap."""

import time

import pytest

from greentrain.control.guard.reserve import SAVE_SECONDS
from tests.jobs.harness.jobs import busy_gpus
from tests.jobs.programs.rank import LOAD_WATTS
from tests.jobs.runs import test_balancing

STEPS, STEP_SECONDS, GPUS = 600, 0.025, 2
UNCAPPED_JOULES = STEPS * STEP_SECONDS * GPUS * LOAD_WATTS


def spent(results):
    return sum(results[0]["truth_at_end"]) - sum(results[0]["truth_at_start"])


def kinds(report):
    return {action["kind"] for action in report["actions"]}


def budgeted(start_job, gpus, budget, **options):
    options = {"ranks": 2, "scope": "gpu", "total_steps": STEPS, **options}
    return start_job(steps=STEPS, step_seconds=STEP_SECONDS, gpus=gpus, budget=budget, **options)


def test_caps_fit_all_steps_into_92_percent(tmp_path, start_job):
    """On a clock that only steps move: a plan this tight cannot make up for a machine's stall."""
    gpus = busy_gpus(tmp_path, GPUS)
    found = gpus.caps()
    budget = 0.92 * STEPS * test_balancing.STEP_SECONDS * sum(found)
    job = test_balancing.start_pipeline(start_job, gpus, (1, 1), STEPS, budget=f"{budget} J")

    steps = job.succeed()[-1]["steps"]

    report = job.report()
    assert (report["status"], report["steps"]) == ("completed", STEPS)
    training = sum(step["watts"] * step["seconds"] for step in steps)
    watts = training / sum(step["seconds"] for step in steps)
    save, margin = SAVE_SECONDS * watts, 2 * training / STEPS
    assert 0.98 * budget - save - margin < training <= budget - save
    assert report["energy"]["gpu_joules"] <= budget
    assert kinds(report) == {"power_cap"}
    assert all(action["reason"] for action in report["actions"])
    assert gpus.caps() == found


@pytest.mark.parametrize(("vendor", "settable"), [("amd", True), ("nvidia", False)])
def test_half_the_energy_stops_every_rank_at_one_step(tmp_path, start_job, vendor, settable):
    gpus = busy_gpus(tmp_path, GPUS, vendor=vendor, settable=settable)
    budget = 0.5 * UNCAPPED_JOULES
    job = budgeted(start_job, gpus, f"{budget} J", ranks=4)

    results = job.succeed()

    report = job.report()
    assert {(result["steps"], result["stopped"]) for result in results} == {(report["steps"], True)}
    assert all(result["affordable"] == results[0]["affordable"] for result in results)
    assert report["status"] == "budget_exhausted"
    assert 0.9 * budget <= spent(results) <= budget
    assert 0.9 * budget <= report["energy"]["gpu_joules"] <= budget
    assert kinds(report) == ({"power_cap", "stop"} if settable else {"stop"})
    assert report["actions"][-1]["step"] <= report["steps"]
    assert job.output.count("stopped at its budget") == 1


def test_a_carbon_budget_counts_the_host_and_the_pue(tmp_path, start_job):
    job = start_job(gpus=busy_gpus(tmp_path), budget="0.05 g CO2e", region="France", pue=1.5)

    job.succeed()

    report = job.report()
    energy = report["energy"]
    assert report["status"] == "budget_exhausted"
    assert energy["facility_joules"] == pytest.approx(
        1.5 * (energy["gpu_joules"] + energy["host_joules"])
    )
    assert 0.85 * 0.05 <= report["emissions"]["operational_grams"] <= 0.05


def test_a_loop_that_leaves_early_is_not_credited_with_the_steps_it_skipped(tmp_path, start_job):
    job = start_job(steps=100, gpus=busy_gpus(tmp_path), budget="1 kWh", total_steps=1000)

    job.succeed()

    assert job.report()["saving"] is None


def test_warn_lets_the_run_finish(tmp_path, start_job):
    job = start_job(steps=100, gpus=busy_gpus(tmp_path), budget="300 J", on_exhausted="warn")

    assert job.succeed()[0]["steps"] == 100
    assert job.report()["status"] == "completed"
    assert "EXCEEDED" in job.output


def test_rank_0s_budget_binds_ranks_that_were_not_given_it(tmp_path, start_job):
    job = start_job(
        ranks=2, gpus=busy_gpus(tmp_path), rank_env={0: {"GREENTRAIN_BUDGET": "1500 J"}}
    )

    first, second = job.succeed()

    assert first["stopped"] and second["stopped"] and first["steps"] == second["steps"]


def test_the_schedulers_time_limit_asks_for_a_checkpoint(start_job):
    slurm = {"SLURM_JOB_ID": "77", "SLURM_JOB_END_TIME": str(int(time.time()) + 14)}
    job = start_job(rank_env={0: slurm})

    assert job.succeed()[0]["stopped"]
    report = job.report()
    assert report["status"] == "interrupted"
    assert "time limit" in report["actions"][-1]["reason"]
