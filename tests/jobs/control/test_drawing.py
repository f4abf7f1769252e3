"""Real runs that draw on an allowance, held against what their GPUs really drew."""

import sys
import time
from pathlib import Path

import pytest

from greentrain import Monitor, SettingError
from greentrain.allowance.log import Log
from greentrain.allowance.status import read_status
from greentrain.allowance.terms import read_terms
from greentrain.core.processes import own_login_name
from tests.jobs.control.test_requests import actions, cli
from tests.jobs.harness import pipeline
from tests.jobs.harness.jobs import TICK_SECONDS, busy_gpus, snapshots
from tests.tools import greentrain


def create(budget, *flags):
    assert cli("allowance", "create", "lab", "--budget", budget, *flags).exit_code == 0
    return str(Path("lab").absolute())


def spent():
    status = read_status(Path("lab"))
    return getattr(status.spent, status.terms.budget[0].dimension)


def test_runs_in_turn_use_it_up_and_a_raise_lets_the_cut_one_resume(tmp_path, start_job):
    gpus = busy_gpus(tmp_path, 2)
    run_joules = 100 * pipeline.STEP_SECONDS * sum(gpus.caps())
    lab = create(f"{1.5 * run_joules:.0f} J", "--scope", "gpu")

    def train(name):
        settings = {"run_dir": str(tmp_path / name), "scope": "facility", "power_caps": "off"}
        return pipeline.start_pipeline(start_job, gpus, (1, 1), 100, allowance=lab, **settings)

    first = train("first")
    drawn = pipeline.drawn(first.succeed())[0]
    second = train("second")
    drawn += pipeline.drawn(second.succeed())[0]

    assert [job.report()["status"] for job in (first, second)] == ["completed", "budget_exhausted"]
    assert 0.93 * 1.5 * run_joules < drawn <= 1.5 * run_joules
    last_ticks = 2 * TICK_SECONDS * sum(gpus.caps())  # a counter is read that stale, in each run
    assert drawn - last_ticks <= spent() <= 1.5 * run_joules
    assert "will not fit its part of the allowance" in second.output
    assert "is used up" in actions(second.run_dir, "stop")[0]["reason"]

    third = train("third")
    refusals = third.wait()
    assert [one["error"] for one in refusals] == ["AllowanceSpentError"] * 2
    assert own_login_name() in refusals[0]["text"] and not third.run_dir.exists()

    assert cli("allowance", "set", lab, "--budget", "1 kWh").exit_code == 0
    with Monitor(run_dir=second.run_dir) as monitor:
        assert monitor.live.allowance.folder == lab and not monitor.should_stop


def test_a_run_that_loses_the_folder_stops_at_the_end_of_its_slice(tmp_path, start_job):
    lab = create("50 kJ", "--scope", "gpu")
    job = start_job(gpus=busy_gpus(tmp_path, 2), allowance=lab, power_caps="off")
    job.wait_for_step(10)

    Path("lab").rename("unmounted")

    [result] = job.succeed()
    assert result["stop_reason"] == "allowance" and "cannot be reached" in job.output
    assert "when it last answered" in job.output
    Path("unmounted").rename("lab")
    assert spent() == pytest.approx(job.report()["energy"]["gpu_joules"], rel=0.01)


def test_the_allowance_is_told_of_a_runs_time_limit():
    lab, began = Path(create("1 kWh")), time.time()
    with Monitor(allowance=lab, time_limit="1h"):
        [claim] = Log(lab, read_terms(lab)[0]).books.running()

    assert began <= claim.time_limit - 3600 <= time.time()


def test_a_command_and_the_monitor_in_it_are_charged_once():
    lab, script = create("1000 node-hours"), "import greentrain\nwith greentrain.Monitor(): pass"
    command = ("sh", "-c", f"sleep 1; \"$0\" -c '{script}'; sleep 2", sys.executable)

    result = greentrain("run", "--run-dir", "run", "--allowance", lab, "--", *command)

    assert result.returncode == 0, result.stderr
    assert spent() == pytest.approx(snapshots("run")[0].job.totals.node_seconds, rel=0.01)


FAILS_TWICE = """
from greentrain.allowance.account import Account
renew, faults = Account.renew, [OSError(116, "Stale file handle")] * 2
def flaky(self, need):
    if faults:
        raise faults.pop()
    return renew(self, need)
Account.renew = flaky
"""


def test_a_passing_fault_of_the_folder_does_not_refuse_a_start(monkeypatch):
    Path("sitecustomize.py").write_text(FAILS_TWICE)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with Monitor(allowance=create("1 kWh")) as monitor:
        assert monitor.live.allowance.in_sight and not monitor.should_stop


@pytest.mark.parametrize(
    ("budget", "error", "cause"),
    [(None, SettingError, "lab"), ("300 EUR", SettingError, "needs a price in EUR")],
)
def test_an_allowance_that_cannot_be_used_starts_nothing(budget, error, cause):
    if budget:
        create(budget)
    with pytest.raises(error, match=cause):
        Monitor(allowance="lab", run_dir="run").start()
    assert not Path("run").exists()
