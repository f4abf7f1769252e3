"""Jobs that are not a steady loop, on real ranks whose GPUs run behind the CPU."""

import os
import signal
import time
from dataclasses import replace

import pytest

from tests.jobs.harness.jobs import busy_gpus, python, snapshots
from tests.jobs.harness.ordinary import judged, start
from tests.jobs.programs.rank import LOAD_WATTS
from tests.simulated.ordinary import EVAL_DRAW, OrdinaryJob

PLAIN = OrdinaryJob(steps=400, step_seconds=0.02, queue_steps=5)


def slurm(seconds):
    return {"SLURM_JOB_ID": "77", "SLURM_JOB_END_TIME": str(int(time.time()) + seconds)}


def test_a_slow_start_does_not_bring_the_time_limit_nearer(tmp_path, start_job):
    job = replace(PLAIN, steps=1000, step_seconds=0.0005, start_seconds=3, queue_steps=0)
    process, _, _ = start(start_job, tmp_path, job, budget=None, rank_env={0: slurm(150)})

    (result,) = process.succeed()

    assert (result["steps"], result["stopped"]) == (1000, False)


def test_without_a_goal_a_silent_agent_stops_nothing(start_job):
    job = start_job(ranks=2, step_seconds=0.001, rank_env={0: slurm(3600)})
    job.wait_for_step(10)
    agent = snapshots(job.run_dir)[0].pid
    os.kill(agent, signal.SIGSTOP)
    try:
        job.wait_for_step(job.steps + 600)
    finally:
        os.kill(agent, signal.SIGCONT)

    assert not any(result["stopped"] for result in job.finish())


def test_four_slow_steps_among_quick_ones_stop_nothing(tmp_path, start_job):
    slow = (0.0,) * 20 + (1.0,) * 4
    job = replace(PLAIN, steps=1000, step_seconds=0.002, compile_seconds=slow, queue_steps=0)
    process, _, budget = start(start_job, tmp_path, replace(job, budget_ratio=3))

    assert judged(job, process, budget)[0] == "finished inside the budget"
    assert process.report()["status"] == "completed"


def test_a_paced_run_has_room_for_its_only_save(tmp_path, start_job):
    job = replace(PLAIN, steps=700, save_seconds=3, can_cap=True, budget_ratio=0.97)
    process, _, budget = start(start_job, tmp_path, job)

    assert judged(job, process, budget)[1] <= 1
    assert any(action["kind"] == "power_cap" for action in process.report()["actions"])


def test_a_broken_controller_keeps_the_budget_and_the_reserve(tmp_path, start_job):
    sabotage = "import greentrain.control.controller as c; c.Controller.decide = lambda *_: 1 / 0"
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    job, env = replace(PLAIN, steps=1000, budget_ratio=0.5), {0: {"PYTHONPATH": str(tmp_path)}}
    process, _, budget = start(start_job, tmp_path, job, reserve="600 J", rank_env=env)

    (result,) = process.succeed()

    assert result["stopped"] and 0.95 * (budget - 600) < result["joules"] <= budget - 600
    assert sum("The controller failed" in text for text, _ in result["warnings"]) == 1
    assert process.report()["status"] == "budget_exhausted"


@pytest.mark.parametrize("queue_steps", [30, 1000])
def test_queued_steps_are_paid_for(tmp_path, start_job, queue_steps):
    job = replace(PLAIN, steps=300, step_seconds=0.05, queue_steps=queue_steps, budget_ratio=0.5)
    process, _, budget = start(start_job, tmp_path, job)

    assert judged(job, process, budget)[0] == "stopped inside the budget"
    (result,) = process.succeed()
    assert result["waits"] == 0
    assert process.report()["energy"]["gpu_joules"] == pytest.approx(result["joules"], rel=0.04)


def test_queued_work_stays_in_its_phase_and_the_end_waits_for_it(tmp_path, start_job):
    job = replace(PLAIN, steps=100, step_seconds=0.04, eval_every=50, eval_seconds=2)
    process, _, _ = start(start_job, tmp_path, replace(job, queue_steps=40), budget=None)

    (result,) = process.succeed()

    report = process.report()
    seconds = {phase["name"]: phase["seconds"] for phase in report["phases"]}
    assert result["left"] == 0
    assert seconds["eval"] == pytest.approx(2, rel=0.1)
    assert report["energy"]["gpu_joules"] >= 0.95 * (4 + 2 * EVAL_DRAW) * LOAD_WATTS


@pytest.mark.parametrize("shards", [(11, 10), (400, 5)])
def test_ranks_with_unequal_shards_stop_together(tmp_path, start_job, shards):
    job = replace(PLAIN, steps=600, step_seconds=0.03, shards=shards, budget_ratio=0.5)
    process, _, budget = start(start_job, tmp_path, job)

    assert judged(job, process, budget)[0] == "stopped inside the budget"
    report = process.report()
    assert (report["status"], report["steps"]) == ("budget_exhausted", process.wait()[1]["steps"])


def test_a_first_evaluation_that_outlasts_the_budget_is_warned_of(tmp_path, start_job):
    job = replace(PLAIN, steps=200, eval_every=100, eval_seconds=8, budget_ratio=0.6)
    process, _, budget = start(start_job, tmp_path, replace(job, queue_steps=0))

    (result,) = process.succeed()

    told = [joules for text, joules in result["warnings"] if "about to be crossed" in text]
    assert result["stopped"] and len(told) == 1 and told[0] > 0.7 * budget


def test_an_announced_evaluation_is_not_begun_if_it_cannot_be_paid_for(tmp_path, start_job):
    job = replace(PLAIN, steps=200, eval_every=100, eval_seconds=8, eval_guess=1, budget_ratio=0.6)
    process, _, budget = start(start_job, tmp_path, job)

    (result,) = process.succeed()

    assert result["steps"] == 99 and result["joules"] <= budget


def test_a_silent_gpu_at_its_cap_costs_the_budget_little(tmp_path, start_job):
    gpus = busy_gpus(tmp_path, 1, settable=False)
    gpus.set_cap(0, LOAD_WATTS)
    job = start_job(gpus=gpus, scope="gpu", budget=f"{15 * LOAD_WATTS} J")
    job.wait_for_step(100)
    for call in ("TotalEnergyConsumption", "PowerUsage", "FieldValues"):
        gpus.inject(f"nvmlDeviceGet{call}", "hang")

    (result,) = job.succeed()

    gpus.heal()
    spent = result["truth_at_end"][0] - result["truth_at_start"][0]
    assert job.report()["energy"]["filled_joules"] > 0
    assert result["stopped"] and 0.88 < spent / (15 * LOAD_WATTS) <= 1


ON_A_GPU = """
import os, sys
from greentrain import Monitor
from tests.standins import StandInNode
from tests.standins.cuda import QueuedGpu

gpu = QueuedGpu(StandInNode.attach(), 0, 30).install()
with Monitor(budget="1 kWh") as monitor:
    for step in range(1, 20):
        gpu.launch(0.02, 300)
        if step == 3:  # at which the ranks ask for more
            gpu.synchronize()
            with gpu.capture():
                monitor.step()
        else:
            monitor.step()
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    with monitor.phase("checkpoint"):
        raise OSError("no space")
"""


def test_events_are_left_alone_in_a_capture_and_in_a_forked_worker(tmp_path):
    result = python("-c", ON_A_GPU, env=busy_gpus(tmp_path, 1).env)

    assert result.stderr.strip().endswith("OSError: no space")
    assert "The checkpoint failed" in result.stderr and "training goes on" not in result.stderr
