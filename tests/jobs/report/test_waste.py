"""Real jobs whose waste is planted. benchmarks/training/waste.py checks the figures."""

import json
import os
import sys

import pytest

from greentrain import load_run
from greentrain.report.analysis.waste import savings
from tests.jobs.harness.jobs import python, snapshots, wait_for_agents
from tests.tools import ROOT, greentrain

# For the rank and its agent: no run is too short for advice, and a slow machine has time for it.
PATIENT = """
import greentrain.report.analysis.waste.savings as savings, greentrain.training.session as session
savings.TRIAL_SECONDS = savings.TRIAL_STEPS = 0
savings._LEAST = dict.fromkeys(savings._LEAST, (0.0, 0.0))
session._PAGE_SECONDS = 60
"""


@pytest.fixture
def patient(tmp_path, monkeypatch):
    monkeypatch.setattr(savings, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(savings, "TRIAL_STEPS", 0)
    monkeypatch.setattr(savings, "_LEAST", dict.fromkeys(savings._LEAST, (0.0, 0.0)))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(PATIENT)
    return {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path / "site", ROOT)))}


def test_a_plain_loop_is_told_its_waste_at_the_end(tmp_path, patient):
    """The loader forks in each epoch, which a child that freed a GPU's event would not survive."""
    recipe = {"steps": 21, "epochs": 7, "workers": 1, "batch_seconds": 0.1, "step_seconds": 0.05}
    recipe |= {"checkpoint_every": 1, "phase_seconds": 0.02, "given_gpus": 2, "bf16": False}
    env = patient | {"SLURM_JOB_GPUS": "0,1,2,3"}
    result = python("-m", "tests.jobs.programs.wasteful", json.dumps(recipe), tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    wait_for_agents(tmp_path / "run")

    run, (snapshot,) = load_run(tmp_path / "run"), snapshots(tmp_path / "run")
    found = {waste.kind: waste for waste in run.waste}
    assert found["data"].seconds > 6 * 0.1 / 2  # at least each later epoch's first batch
    assert found["checkpoint"].count == 21
    assert snapshot.activity.precision == "fp32"
    assert set(snapshot.activity.idle_watts.values()) == {60.0}
    # The second GPU is counted and the third is not. On the last, another step of the job works.
    unused = found["unused_gpus"]
    assert unused.count == 2 and run.devices[1].uuid in unused.gpus
    assert 0 < unused.uncounted_joules < unused.joules
    assert f"  advice  {run.waste[0].finding}" in result.stderr
    assert run.waste[0].finding in (tmp_path / "run/report.html").read_text()
    assert not json.loads((tmp_path / "truth.json").read_text())["blocking_calls"]


UNCHANGED = """
import time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def slowly(rows):
    time.sleep(0.05)
    return torch.stack(rows)
batches = iter(torch.utils.data.DataLoader(torch.ones(12, 2), collate_fn=slowly))
@torch.compile(backend="eager")
def loss_of_next():
    return model(next(batches)).sum()
for _ in range(12):
    with torch.autocast("cpu"):
        loss_of_next().backward()
    optimizer.step()
"""


def test_a_script_without_a_monitor_is_observed_too(tmp_path, patient):
    command = ("run", "--run-dir", "run", "--", sys.executable, "-c", UNCHANGED)
    result = greentrain(*command, env=patient)
    assert result.returncode == 0, result.stderr
    wait_for_agents("run")
    (snapshot,) = snapshots("run")
    assert snapshot.activity.precision == "bf16" and snapshot.activity.data_seconds >= 0.5
    assert "data" in [waste.kind for waste in load_run("run").waste]
    assert "  advice  " in result.stderr
