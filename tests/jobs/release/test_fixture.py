"""What the first release recorded. Never regenerate it: later versions must read and resume it.

`format-1` is a run on two nodes, killed once, resumed and stopped. `checkpoint-1` is a run of two
attempts that began from the checkpoint of a third, and the state that it saved at its end.
"""

import json
import shutil
from pathlib import Path

import pytest

from greentrain import Monitor, load_run
from greentrain.report.compare.runs import compare_runs
from tests.jobs.harness.jobs import wait_for_agents
from tests.tools import ROOT

FIXTURE = ROOT / "tests/fixtures/format-1"
RESUMED = ROOT / "tests/fixtures/checkpoint-1"
CARRIED_JOULES, OWN_JOULES = 201.658, 204.879  # of its GPU


def test_it_opens_whole():
    run = load_run(FIXTURE)

    assert (run.status, run.attempts, run.steps, run.tokens) == ("budget_exhausted", 2, 114, 22800)
    assert run.energy.gpu_joules == pytest.approx(2338.127)
    assert run.energy.facility_joules == pytest.approx(2819.2068)
    assert run.emissions.operational_grams == pytest.approx(0.032452203)
    assert [action.kind for action in run.actions] == [
        "power_cap",
        "power_cap",
        "power_cap",
        "power_cap",
        "stop",
    ]


def test_it_resumes():
    shutil.copytree(FIXTURE, "run")

    with Monitor(run_dir="run", budget="1 kWh") as monitor:
        assert monitor.steps == 114
        job = monitor.live  # a slow machine has already spent some more
        since = 1.2 * job.attempt_energy.it_joules  # at the run's PUE, which it keeps
        assert job.budgets[0].spent - since == pytest.approx(2819.2068)


def test_what_it_carried_is_in_its_totals():
    run = load_run(RESUMED / "run")

    assert (run.attempts, run.steps, run.throughput.processed_tokens) == (3, 40, 4000)
    assert run.energy.gpu_joules == pytest.approx(CARRIED_JOULES + OWN_JOULES, rel=1e-4)
    assert run.energy.facility_joules == pytest.approx(run.budgets[0].spent)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("folder", ["greentrain-runs/run", "elsewhere"])
def test_its_checkpoint_resumes(folder):
    import torch.distributed.checkpoint as checkpoint

    shutil.copytree(RESUMED / "run", folder)
    state = json.loads((RESUMED / "state.json").read_text())
    checkpoint.save({"monitor": state}, checkpoint_id="saved")

    with Monitor(sensors="simulated:a100@5ms") as monitor:
        checkpoint.load({"monitor": monitor}, checkpoint_id="saved")  # fails on any new key
        monitor.step(tokens=100)
    # The fixture's own pids may be any process's on this machine.
    wait_for_agents(monitor.run_dir, from_attempt=3 if folder != "elsewhere" else 1)

    run, found = load_run(monitor.run_dir), folder != "elsewhere"
    assert (monitor.run_dir == Path(folder).absolute(), run.region) == (
        found,
        "FR" if found else None,
    )
    assert (run.steps, run.tokens) == (41, 4100)
    earlier = run.energy.gpu_joules - run.shares[-1].gpu_joules
    assert earlier == pytest.approx(CARRIED_JOULES + OWN_JOULES, rel=1e-4)
    total = compare_runs([Path()]).total
    assert (total.steps, total.facility_joules) == (
        41,
        pytest.approx(run.energy.facility_joules, rel=1e-4),
    )
