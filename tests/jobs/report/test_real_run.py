"""From a real monitor and agent to the report."""

import os
import re
import subprocess
import sys
import time

from pytest import approx

from greentrain.ledger.reader import read_run
from greentrain.report.analysis.summary import SummaryFile
from greentrain.report.build import load_run
from greentrain.report.render.formats import render
from tests.jobs.carbon.conftest import server  # noqa: F401
from tests.jobs.carbon.test_services import TOKEN, iso
from tests.tools import greentrain, wait_until

LOOP = """
import time, greentrain
with greentrain.Monitor(run_dir="run", sensors="simulated:a100", pue=1.3, budget="1 kg") as monitor:
    for step in range(30):
        time.sleep(0.05)
        monitor.step(tokens=10)
"""


def train(**variables):
    return subprocess.run(
        [sys.executable, "-c", LOOP],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        check=True,
    )


def test_a_service_prices_a_run_and_its_token_is_written_nowhere(server, tmp_path):  # noqa: F811
    reply = {"zone": "DE", "carbonIntensity": 321, "datetime": iso(time.time() - 60)}
    server.answer = lambda request: (200, reply)
    done = train(GREENTRAIN_INTENSITY="electricitymaps:DE", GREENTRAIN_ELECTRICITYMAPS_TOKEN=TOKEN)
    run = load_run(tmp_path / "run")
    assert (run.status, run.steps, run.tokens) == ("completed", 30, 300)
    assert "Electricity Maps" in [use.source for use in run.emissions.sources]
    wait_until((tmp_path / "run" / "report.html").exists, "the page")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files)
    assert TOKEN not in done.stdout + done.stderr


def test_the_report_agrees_with_the_budget_that_the_agent_kept(tmp_path):
    train(GREENTRAIN_INTENSITY="100")
    train(GREENTRAIN_INTENSITY="700")
    run = load_run(tmp_path / "run")
    job = read_run(tmp_path / "run")[-1].lead.job
    assert (run.attempts, run.steps, len(run.devices)) == (2, 60, 1)
    assert run.energy.facility_joules == approx(job.totals.facility_joules, rel=1e-3)
    assert run.budgets[0].spent == approx(job.budgets[0].spent, rel=1e-3)
    assert 100 < run.emissions.grams_per_kwh < 700
    summary = wait_until(lambda: SummaryFile(tmp_path / "run").read(), "the summary")
    assert summary.shares == run.shares


def test_a_command_that_counts_no_steps_is_not_said_to_have_done_none(tmp_path):
    greentrain("run", "--run-dir", "run", "--sensors", "simulated:a100", "--", "true")
    run = load_run(tmp_path / "run")
    assert run.verdict == "No budget was set. Completed."
    paragraph = r"We trained for [\d.]+ s \([\d.]+ GPU-hours\), using 1 x Simulated A100"
    assert re.search(paragraph, render(run, "html"))
