"""Pauses and prices through real agents. The series' hours are seconds here."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from greentrain import load_run
from tests.jobs.harness.jobs import ENV, Job, wait_for_agents
from tests.tools import ROOT

SCRIPT = ROOT / "tests/jobs/hours/resumable.py"
GOAL = {
    "total_steps": 2000,
    "deadline": "6h",
    "restart_time": "0.01s",
    "sensors": "simulated:a100",
    "power_caps": "off",
}


def flags(settings):
    return [
        word
        for key, value in settings.items()
        for word in (f"--{key}".replace("_", "-"), str(value))
    ]


def start_wrapper(how, intensity):
    settings = {**GOAL, "intensity": intensity, "run_dir": "run"}
    command = [sys.executable, "-m", "greentrain", "run", "--pause", *flags(settings)]
    return subprocess.Popen(
        [*command, "--", sys.executable, SCRIPT, how],
        env={**os.environ, **ENV},
        stderr=subprocess.PIPE,
        text=True,
    )


def hourly_grid(path):
    """This hour is dirty, and the next is forecast to be clean."""
    first = int(time.time())
    rows = [f"{first},900,900", *(f"{first + 3600 * hour},,10" for hour in range(1, 9))]
    path.write_text("\n".join(["time,actual (g/kWh),forecast (g/kWh)", *rows]))
    return str(path), first + 3600


@pytest.mark.parametrize("how", ["monitor", "signal"])
def test_the_wrapper_waits_and_starts_the_command_again(tmp_path, how):
    # Dirty and clean in turns of two seconds, so a pause comes soon and is short.
    first = int(time.time())
    rows = (f"{first + 2 * index},{value},{value}" for index, value in enumerate([900, 10] * 2000))
    grid = tmp_path / "grid.csv"
    grid.write_text("\n".join(["time,actual (g/kWh),forecast (g/kWh)", *rows]))
    wrapper = start_wrapper(how, grid)

    errors = wrapper.communicate(timeout=150)[1]

    wait_for_agents("run")
    report, starts = load_run("run"), json.loads(Path("checkpoint").read_text())
    assert wrapper.returncode == 0 and len(starts) == 2, errors
    assert [action.kind for action in report.actions] == ["pause"]
    assert report.attempts == 2 and report.resume_time is None
    assert "The command starts again at" in errors
    if how == "monitor":
        assert starts[1]["first"] == starts[0]["last"]
        assert starts[1]["began"] >= starts[0]["resume_time"]


def test_a_signal_ends_the_wait(tmp_path):
    grid, clean_from = hourly_grid(tmp_path / "grid.csv")
    wrapper = start_wrapper("signal", grid)
    next(line for line in wrapper.stderr if "The command starts again at" in line)

    wrapper.send_signal(signal.SIGTERM)

    try:
        wrapper.communicate(timeout=60)
    finally:
        wrapper.kill()
    assert wrapper.returncode == 143
    assert load_run("run").resume_time == pytest.approx(clean_from)


def test_the_slurm_example_requeues_for_the_time_that_the_run_names(tmp_path):
    grid, clean_from = hourly_grid(tmp_path / "grid.csv")
    for name, body in {
        "srun": 'exec "$@"',
        "scontrol": 'echo "$@" >> asked',
        "greentrain": f'exec {sys.executable} -m greentrain "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {f"GREENTRAIN_{key.upper()}": str(value) for key, value in GOAL.items()}
    env |= {"GREENTRAIN_INTENSITY": grid, "SLURM_JOB_ID": "7"}
    env["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    example = ROOT / "examples/pause_and_requeue.sbatch"
    began = time.time()

    command = ["bash", example, sys.executable, SCRIPT, "monitor"]
    subprocess.run(command, env={**os.environ, **ENV, **env}, check=True, timeout=150)

    requeue, update = Path("asked").read_text().splitlines()
    assert requeue == "requeue 7" and update.startswith("update JobId=7 StartTime=now+")
    assert began - 1 <= clean_from - int(update.rpartition("+")[2]) <= time.time() + 1
    report = load_run("runs/job-7")
    assert report.status == "interrupted" and "Paused until" in report.verdict
    assert json.loads(Path("checkpoint").read_text())[0]["resume_time"] == report.resume_time


def test_the_budget_and_the_report_follow_a_price_series(tmp_path):
    first = int(time.time())
    rows = (f"{first + second},{100 + 200 * (second % 2)}" for second in range(600))
    (tmp_path / "prices.csv").write_text("\n".join(["time,EUR/MWh", *rows]))
    money = {"price": "9 EUR/kWh", "price_series": str(tmp_path / "prices.csv"), "budget": "5 EUR"}
    job = Job(tmp_path / "job", steps=110, sensors="simulated:a100", **money)
    job.succeed()
    (tmp_path / "prices.csv").rename(tmp_path / "moved.csv")

    report = load_run(job.run_dir)

    kwh = report.energy.facility_joules / 3.6e6
    assert 0.11 < report.cost.amount / kwh < 0.29
    assert report.budgets[0].spent == pytest.approx(report.cost.amount)
    assert load_run(job.run_dir, price="1 EUR/kWh").cost.amount == pytest.approx(kwh)
    again = load_run(job.run_dir, price_series=tmp_path / "moved.csv")
    assert 0.11 < again.cost.amount / kwh < 0.29
