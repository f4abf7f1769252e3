"""A start that is refused leaves no folder behind."""

from pathlib import Path

import pytest

from greentrain import Monitor, SettingError
from tests.jobs.control.test_drawing import create, spent
from tests.jobs.control.test_requests import cli
from tests.jobs.harness.jobs import wait_for_agents
from tests.jobs.launch.test_wrapper import start
from tests.tools import greentrain


def test_two_tasks_that_a_spent_allowance_refuses_leave_the_run_as_it_was():
    lab = create("1000 node-hours")
    with Monitor(run_dir="run", allowance=lab):
        pass
    assert cli("allowance", "set", lab, "--budget", "1e-9 node-hours").exit_code == 0
    before = sorted(Path("run").iterdir())

    tasks = [
        start("--task", f"{n}/2", "--node-name", n, "--run-dir", "run", "--allowance", lab, "true")
        for n in range(2)
    ]

    assert all("too little left" in task.communicate()[1] for task in tasks)
    assert sorted(Path("run").iterdir()) == before


def test_a_task_that_waits_for_the_others_in_vain_leaves_no_run_directory():
    flags = ("--task", "0/2", "--budget", "1 kWh", "--start-timeout", "0.1s")

    result = greentrain("run", *flags, "--run-dir", "runs/first", "true")

    assert (result.returncode, list(Path().iterdir())) == (2, []), result.stderr


def test_a_batch_job_that_is_refused_gives_its_folder_back(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    with pytest.raises(SettingError, match="allowance"):
        Monitor(allowance="missing").start()

    assert list(Path().iterdir()) == []


def test_a_script_that_the_system_cannot_run_leaves_no_attempt():
    Path("train").write_text("#!/no/such/python\n")
    Path("train").chmod(0o755)

    result = greentrain("run", "--run-dir", "runs/first", "./train")

    assert (result.returncode, list(Path().iterdir())) == (2, [Path("train")]), result.stderr


@pytest.mark.parametrize("scope", ["facility", "gpu"])
def test_the_last_few_joules_start_no_command_whose_draw_is_not_yet_known(scope):
    lab = create("1 MJ", "--scope", scope)
    with Monitor(allowance=lab, sensors="simulated:a100@100ms") as monitor:
        for _ in range(3):
            monitor.step()
    wait_for_agents(monitor.run_dir)
    assert cli("allowance", "set", lab, "--budget", f"{1.1 * spent():.1f} J").exit_code == 0

    result = greentrain("run", "--allowance", lab, "--run-dir", "late", "touch", "started")

    assert result.returncode == 2 and "too little left to start" in result.stderr
    assert not Path("late").exists() and not Path("started").exists()
