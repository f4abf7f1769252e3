"""However a run ends, its caps come back, its agent goes, and a report builds."""

import json
import os
import signal

import pytest

from greentrain.core.processes import is_running
from tests.jobs.harness.jobs import TICK_SECONDS, busy_gpus, snapshots, true_joules
from tests.jobs.programs.rank import LOAD_WATTS
from tests.tools import greentrain, wait_until

# Far too little for the work, so that the controller caps at once; yet minutes of running.
TIGHT = {"budget": "100 kJ", "total_steps": 100_000}


def capped_job(start_job, gpus, **options):
    found = gpus.caps()
    job = start_job(gpus=gpus, **TIGHT, **options)
    job.wait_for(lambda: gpus.caps() != found and snapshots(job.run_dir), "a lower cap")
    return job, found


@pytest.mark.parametrize(
    ("ending", "vendor", "status"),
    [
        ("finish", "nvidia", "completed"),
        ("raise", "amd", "interrupted"),
        (signal.SIGTERM, "amd", "interrupted"),
        (signal.SIGKILL, "nvidia", "interrupted"),
    ],
)
def test_caps_come_back(tmp_path, start_job, ending, vendor, status):
    gpus = busy_gpus(tmp_path, vendor=vendor)
    gpus.set_cap(1, 290)
    job, found = capped_job(start_job, gpus, ranks=2)
    steps = job.steps

    job.tell(ending) if isinstance(ending, str) else job.signal_ranks(ending)
    results = job.wait()

    assert gpus.caps() == found
    if ending == "raise":
        assert results[1] == {"error": "ArithmeticError", "text": "the loss is gone"}
    elif not isinstance(ending, str):
        assert job.read("codes") == [-ending, -ending]
    report = json.loads(greentrain("report", job.run_dir, "--format", "json").stdout)
    assert report["status"] == status
    assert report["steps"] >= steps
    assert report["energy"]["gpu_joules"] > 0


def test_sigterm_to_the_agent_restores_at_once_and_keeps_measuring(tmp_path, start_job):
    gpus = busy_gpus(tmp_path)
    job, found = capped_job(start_job, gpus)
    agent = snapshots(job.run_dir)[0].pid

    os.kill(agent, signal.SIGTERM)
    job.wait_for(lambda: gpus.caps() == found, "the caps to come back")
    job.wait_for_step(job.steps + 20)

    assert is_running(agent)
    job.finish()
    assert job.report()["status"] == "completed"


def test_a_killed_agent_is_replaced_and_little_is_lost(tmp_path, start_job):
    gpus = busy_gpus(tmp_path)
    found = gpus.caps()
    # The GPUs idle at the start and the end, so it matters little how long those take.
    gpus.configure(None, low=2, high=2)
    job = start_job(gpus=gpus, ranks=2, **TIGHT)
    job.wait_for_step(1)
    gpus.configure(None, low=LOAD_WATTS, high=LOAD_WATTS)
    job.wait_for(lambda: gpus.caps() != found, "a lower cap")
    before = snapshots(job.run_dir)[0]

    os.kill(before.pid, signal.SIGKILL)
    job.wait_for(lambda: snapshots(job.run_dir)[0].pid != before.pid, "a new agent")
    job.wait_for_step(job.steps + 200)
    gpus.configure(None, low=2, high=2)
    job.wait_for_step(job.steps + 10)
    result = job.finish()[0]

    report = job.report()
    truth = true_joules([result])
    assert gpus.caps() == found
    assert (report["status"], report["attempts"]) == ("completed", 1)
    assert (report["steps"], report["tokens"]) == (result["steps"], 200 * result["steps"])
    assert report["energy"]["gpu_joules"] == pytest.approx(truth, abs=2 * LOAD_WATTS * TICK_SECONDS)
    after = snapshots(job.run_dir)[0]
    filled = {m.covers: s.filled_joules for m, s in zip(after.meters, after.states, strict=True)}
    assert filled["gpu"] == 0 < filled["cpu"]  # only a GPU's counter covers the gap
    assert job.output.count("was restarted") == 1


def test_restore_undoes_what_was_killed_all_at_once(tmp_path, start_job):
    gpus = busy_gpus(tmp_path)
    job, found = capped_job(start_job, gpus)
    agent = snapshots(job.run_dir)[0].pid

    job.signal_ranks(signal.SIGSTOP)
    os.kill(agent, signal.SIGKILL)
    job.kill()
    wait_until(lambda: not is_running(agent), "the agent to die")

    assert job.report()["status"] == "interrupted"
    assert greentrain("restore", env=gpus.env).returncode == 0
    assert gpus.caps() == found


def test_a_vanishing_run_directory_does_not_reach_training_or_the_budget(tmp_path, start_job):
    job = start_job(gpus=busy_gpus(tmp_path), budget="3000 J", scope="gpu")
    job.wait_for_step(1)

    job.run_dir.rename(tmp_path / "moved")
    job.run_dir.write_text("a file is in the way now")
    result = job.succeed()[0]

    assert result["stopped"]
    assert true_joules([result]) <= 3000
    assert job.output.count("Cannot write") == 1
