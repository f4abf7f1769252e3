"""Real models: the precision switch, the examples and the demo."""

import json
import re
from itertools import groupby
from pathlib import Path
from statistics import mean

import torch

from greentrain import load_run
from greentrain.training.precision import PrecisionSwitch
from tests.jobs.harness.jobs import python, torchrun
from tests.tools import ROOT, greentrain
from tests.unit.training.test_precision import Probe

# In fp32 the 100 steps need 13 kJ, and 11.7 kJ at the best cap.
SWITCHING = {
    "GREENTRAIN_SENSORS": "simulated:a100@200ms",
    "GREENTRAIN_BUDGET": "9 kJ",
    "GREENTRAIN_SCOPE": "gpu",
}


def switching(*arguments):
    result = torchrun(ROOT / "tests/jobs/programs/switching.py", *arguments, env=SWITCHING)
    assert result.returncode == 0, result.stderr
    first, second = (json.loads(Path(f"rank-{rank}").read_text()) for rank in range(2))
    assert (first["types"], first["hooks"]) == (second["types"], second["hooks"])
    return first, load_run("run").to_dict()


def test_all_ranks_go_to_bf16_at_one_step_and_keep_learning():
    rank, report = switching()

    switch, losses = rank["types"].index("torch.bfloat16"), rank["losses"]
    assert [kind for kind, _ in groupby(rank["types"])] == ["torch.float32", "torch.bfloat16"]
    assert [a["step"] for a in report["actions"] if a["kind"] == "precision"] == [switch]
    assert mean(losses[-10:]) < mean(losses[switch : switch + 10]) - 0.05
    assert (report["status"], report["steps"]) == ("completed", 100)
    assert report["energy"]["gpu_joules"] <= 9000


def test_a_bad_loss_on_one_rank_undoes_the_switch_for_good():
    rank, report = switching("poison")

    kinds = [kind for kind, _ in groupby(rank["types"])]
    assert kinds == ["torch.float32", "torch.bfloat16", "torch.float32"]
    assert report["status"] == "budget_exhausted"
    assert report["energy"]["gpu_joules"] <= 9000


def test_a_users_own_precision_is_tried_on_all_ranks_at_one_step_and_undone():
    rank, report = switching("own")

    assert [call for call, _ in rank["hooks"]] == ["on", "off"]
    tried = next(action for action in report["actions"] if action["kind"] == "precision")
    assert tried["step"] == rank["hooks"][0][1]
    assert report["status"] == "budget_exhausted"
    assert report["energy"]["gpu_joules"] <= 9000


def test_the_example_stops_with_a_checkpoint_and_resumes_from_it():
    script = ROOT / "examples/train_transformer.py"
    flags = ("--total-steps", 80, "--sensors", "simulated:a100@50ms", "--run-dir", "run")

    stopped = torchrun(script, *flags, "--budget", "1500 J")
    assert stopped.returncode == 0, stopped.stderr
    assert load_run("run").status == "budget_exhausted" and load_run("run").budgets[0].kept
    resumed = python(script, *flags, "--budget", "1 kWh")

    report = load_run("run")
    assert resumed.returncode == 0, resumed.stderr
    assert (report.status, report.attempts, report.steps) == ("completed", 2, 80)


def test_the_learning_rate_ends_with_the_budget():
    flags = ("--budget", "3 kJ", "--total-steps", 1000, "--sensors", "simulated:a100@60ms")

    result = python(ROOT / "examples/anneal_to_budget.py", *flags, "--power-caps", "off")

    steps, rate = re.search(r"steps (\d+), final rate ([\d.]+)%", result.stdout).groups()
    assert int(steps) < 200 and float(rate) < 25
    assert 0 < torch.load("before-cooldown.pt")["monitor"]["steps"] < int(steps)


def test_the_demo():
    result = greentrain("demo", "--run-dir", "run", "--total-steps", 120)

    report = load_run("run").to_dict()
    assert result.returncode == 0, result.stderr
    first_loss, last_loss = re.search(r"fell from (\d\.\d+) to (\d\.\d+)", result.stdout).groups()
    assert float(last_loss) < 0.7 * float(first_loss)
    assert "SIMULATED" in result.stdout and "Without the budget" in result.stdout
    assert "budget  kept" in result.stderr
    assert "power_cap" in {action["kind"] for action in report["actions"]}
    assert Path("run/report.html").exists()


def test_a_compiled_model_under_its_own_autocast_is_refused():
    model, switch = Probe(), PrecisionSwitch()
    switch.begin(("fp32", "bf16"), simulated=False)
    switch.wrap(model)
    with torch.autocast("cpu", torch.float16):
        torch.compile(model, backend="eager")(torch.ones(1, 4))
    assert "already runs under autocast" in switch.offer()[1]["bf16"]
