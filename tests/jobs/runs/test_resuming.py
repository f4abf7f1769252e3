"""The budget covers every attempt, and a new run inherits nothing."""

import signal
from pathlib import Path

import pytest

from greentrain import Monitor, StartError, load_run
from tests.jobs.harness.jobs import busy_gpus, snapshots, wait_for_agents
from tests.jobs.programs.rank import LOAD_WATTS


def test_a_run_killed_twice_keeps_its_budget_and_counts_every_attempt(tmp_path, start_job):
    gpus = busy_gpus(tmp_path, settable=False)
    # Each attempt's end is known to a counter's tick, which must be small beside the total.
    budget, truth, state = 15000, 0.0, None
    settings = {"gpus": gpus, "budget": f"{budget} J", "scope": "gpu"}

    def under_load(job, step):
        """The GPUs draw only while the job is training, so all their energy is the job's."""
        job.wait_for_step(step)
        for index in range(2):
            gpus.set_load(index, LOAD_WATTS)

    def idle():
        for index in range(2):
            gpus.set_load(index, 0.001)

    idle()
    truth -= sum(gpus.true_joules())
    for ranks in (2, 1):
        job = start_job(ranks=ranks, state=state, **settings)
        under_load(job, (state["steps"] if state else 0) + 1)
        job.wait_for_step(job.steps + 40)
        state = job.read("progress")["state"]
        job.wait_for_step(job.steps + 30)
        idle()
        job.wait_for_step(job.steps + 8)
        job.signal_ranks(signal.SIGKILL)
        job.wait()
    job = start_job(state=state, **settings)
    under_load(job, state["steps"] + 1)
    result = job.succeed()[0]
    truth += sum(result["truth_at_end"])

    report = job.report()
    assert (report["attempts"], report["status"]) == (3, "budget_exhausted")
    assert report["steps"] == result["steps"]
    assert report["energy"]["gpu_joules"] == pytest.approx(truth, rel=0.01)
    assert 0.9 * budget < report["energy"]["gpu_joules"] <= budget and truth <= budget
    assert "as attempt 3, having spent" in job.output


def short_run(steps=3, **settings):
    with Monitor(sensors="simulated:a100@10ms", **settings) as monitor:
        for _ in range(steps):
            if monitor.should_stop:
                break
            monitor.step(tokens=10)
    wait_for_agents(monitor.run_dir)
    return monitor


def test_the_same_folder_goes_on_counting():
    short_run(run_dir="run")
    monitor = short_run(run_dir="run")

    report = monitor.summary()
    assert (monitor.steps, report["steps"], report["tokens"], report["attempts"]) == (6, 6, 60, 2)


def test_a_spent_budget_stops_before_the_first_step():
    short_run(steps=30, run_dir="run")

    monitor = short_run(run_dir="run", budget="1 J")

    assert (monitor.should_stop, monitor.steps) == (True, 30)
    assert monitor.summary()["status"] == "budget_exhausted"


def test_default_folders_are_new_each_time():
    assert short_run().run_dir != short_run().run_dir


def test_a_checkpoint_carries_spending_to_a_new_folder_once():
    first = short_run(steps=30, run_dir="first")
    spent = first.live.totals.facility_joules

    for _ in range(2):
        monitor = Monitor(run_dir="second", sensors="simulated:a100@10ms", budget="1 kWh")
        monitor.load_state_dict(first.state_dict())
        with monitor:
            assert monitor.steps == 30
        assert monitor.live.carried.facility_joules == pytest.approx(spent)
        assert monitor.live.budgets[0].spent >= spent
        assert monitor.live.tokens == 300


def test_a_requeue_finds_its_folder_but_a_new_trial_does_not(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4242")
    finished = short_run(total_steps=3).run_dir
    unfinished = short_run(total_steps=100).run_dir
    assert finished != unfinished

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert short_run(total_steps=100).run_dir == unfinished
    assert short_run(total_steps=100).run_dir not in (finished, unfinished)
    assert snapshots(unfinished)[-1].header.job_id == "4242"


def test_a_requeue_resumes_a_run_that_left_cleanly_and_has_no_total(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    folders = {}
    for restart_count in "01":
        monkeypatch.setenv("SLURM_RESTART_COUNT", restart_count)
        for task in "10" if restart_count == "1" else "01":
            monkeypatch.setenv("SLURM_PROCID", task)
            run_dir = short_run(budget="1 kWh", standalone=True).run_dir
            assert folders.setdefault(task, run_dir) == run_dir
    assert folders["0"] != folders["1"]


def test_a_pbs_rerun_resumes_only_a_killed_run_with_the_same_settings(monkeypatch):
    monkeypatch.setenv("PBS_JOBID", "31[2].polaris")
    with pytest.raises(KeyboardInterrupt), Monitor(budget="1 kWh") as killed:
        raise KeyboardInterrupt
    wait_for_agents(killed.run_dir)

    with Monitor(budget="2 kWh") as other, Monitor(budget="1 kWh") as rerun:
        pass

    assert other.run_dir != killed.run_dir == rerun.run_dir
    assert snapshots(rerun.run_dir)[-1].header.job_id == "31[2].polaris"


def test_a_stop_past_the_total_is_not_called_completed(caplog):
    short_run(steps=20, run_dir="run", total_steps=20)

    monitor = short_run(steps=10**6, run_dir="run", total_steps=20, budget="400 J")

    assert monitor.summary()["status"] == "budget_exhausted"
    assert "passed its total_steps" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchs_distributed_checkpoint_carries_the_spending():
    import torch.distributed.checkpoint as checkpoint

    first = short_run(steps=30, run_dir="first")
    checkpoint.save({"monitor": first}, checkpoint_id="saved")

    with Monitor(run_dir="second") as monitor:
        checkpoint.load({"monitor": monitor}, checkpoint_id="saved")

    assert (monitor.steps, monitor.live.carried) == (30, first.live.totals)


def test_a_folder_in_use_is_refused(start_job, monkeypatch):
    monkeypatch.setattr("greentrain.training.startup.attempt._PREVIOUS_JOB_SECONDS", 0.3)
    job = start_job()
    job.wait_for_step(1)

    with pytest.raises(StartError, match="in use by a run that is still going"):
        Monitor(run_dir=job.run_dir).start()

    job.finish()
    assert job.report()["attempts"] == 1


def test_other_files_in_the_folder_are_left_alone():
    Path("run/attempt-0001").mkdir(parents=True)
    Path("run/model.pt").write_text("weights")

    short_run(run_dir="run")

    assert Path("run/model.pt").read_text() == "weights"
    assert load_run("run").steps == 3
