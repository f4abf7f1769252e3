"""Real jobs that stop stepping."""

import os
import re
import subprocess
import sys
from pathlib import Path

from greentrain import load_run
from greentrain.agent.ipc.protocol import ABORT_CODE
from greentrain.core.processes import is_running
from tests.jobs.harness.jobs import busy_gpus, snapshots
from tests.jobs.harness.slurm import one_node_slurm
from tests.tools import ROOT, greentrain, wait_until

PROGRAM = "tests.jobs.programs.stalling_rank"
UNCHANGED = """
import time, torch
def wait_for_data():
    time.sleep(1000)
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
for step in range(100):
    wait_for_data() if step == 60 else time.sleep(0.04)
    optimizer.step()
"""
STUCK_LOADER = """
import os, pathlib, time, torch, greentrain
def load(batch):
    os.closerange(1, 3)  # or the test would wait for the output of a worker that lives on
    pathlib.Path("worker").write_text(str(os.getpid()))
    time.sleep(300 if batch == [40] else 0.03)
loader = torch.utils.data.DataLoader(
    range(99), num_workers=1, collate_fn=load, multiprocessing_context="fork"
)
with greentrain.Monitor(stall_after="4s", on_stall="abort") as monitor:
    for _ in loader:
        monitor.step()
"""


def nodes(*names):
    return {
        rank: {"GREENTRAIN_NODE_NAME": name, "CUDA_VISIBLE_DEVICES": name[-1]}
        for rank, name in enumerate(names)
    }


def test_the_stuck_rank_is_named_and_the_stall_is_priced(tmp_path, start_job):
    program = (PROGRAM, {"stuck_rank": 2, "stuck_after": 30, "how": "wait_for_data"})
    given = {"stall_after": "4s", "price": "1 USD/kWh", "rank_env": nodes("n0", "n0", "n1")}
    job = start_job(ranks=3, steps=60, gpus=busy_gpus(tmp_path), program=program, **given)
    folder = job.run_dir / "attempt-0001/stall-30"
    job.wait_for(lambda: len(list(folder.glob("*.txt"))) == 3, "every node's stacks")
    job.wait_for(lambda: "All stacks" in job.output, "the stacks in the log")
    job.wait_for(lambda: load_run(job.run_dir).stalls, "the stall's record")
    top = greentrain("top", job.run_dir, "--once").stdout

    job.tell("go")

    assert [result["steps"] for result in job.succeed()] == [60] * 3
    assert "Rank 2 is behind.\n  Rank 2 on n1, after step 30:\n" in job.output
    assert "  2 ranks (0-1) on n0, after step 30:\n    torch/distributed/" in job.output
    assert "Steps have resumed" in job.output
    assert "in wait_for_data" in (folder / "node-n1.txt").read_text()
    assert "behind: rank 2" in top
    report = load_run(job.run_dir)
    stall = next(stall for stall in report.stalls if stall.step == 30)
    assert (report.status, stall.outcome, stall.ranks_behind) == ("completed", "resumed", "2")
    assert 0 < stall.facility_joules < report.energy.facility_joules
    assert 0 < stall.cost < report.cost.amount


def test_an_abort_ends_every_node_although_rank_0_holds_the_gil(tmp_path, start_job):
    gpus = busy_gpus(tmp_path, settable=True)
    found = gpus.caps()
    program = (PROGRAM, {"stuck_rank": 0, "how": "call_a_stuck_library"})
    given = {"stall_after": "4s", "on_stall": "abort", "power_limit": "400 W", "scope": "gpu"}
    job = start_job(ranks=2, gpus=gpus, program=program, rank_env=nodes("n0", "n1"), **given)
    job.wait_for(lambda: max(gpus.caps()) < min(found) and job.steps > 30, "lower caps")

    job.tell("hang")
    job.wait()

    assert job.read("codes") == [-9, ABORT_CODE], job.output
    assert f"Rank 0 on n0, after step {job.steps}, holds the GIL:" in job.output
    assert "no longer stuck" not in job.output
    assert "because on_stall is 'abort'" in job.output
    assert gpus.caps() == found
    assert [(one.status, one.aborted) for one in snapshots(job.run_dir)] == [
        ("interrupted", True)
    ] * 2
    report = load_run(job.run_dir)
    assert f"Aborted in a stall after {job.steps} steps." in report.verdict
    assert report.stalls[-1].place.endswith("in call_a_stuck_library")
    assert not (job.run_dir / "attempt-0001/.stalled").exists()


def test_an_unchanged_script_is_aborted_with_its_shell(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(UNCHANGED)
    flags = ("--run-dir", "run", "--stall-after", "4s", "--on-stall", "abort")

    result = greentrain("run", *flags, "--", "sh", "-c", f"{sys.executable} {script}; echo went on")

    assert (result.returncode, result.stdout) == (ABORT_CODE, ""), result.stderr
    assert "train.py:4 in wait_for_data" in result.stderr
    assert [(stall.step, stall.outcome) for stall in load_run("run").stalls][-1] == (60, "aborted")


def test_a_stuck_loader_is_named_and_does_not_outlive_an_abort():
    Path("train.py").write_text(STUCK_LOADER)

    result = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)

    assert result.returncode == ABORT_CODE, result.stderr
    assert "    torch/utils/data/dataloader.py:" in result.stderr
    wait_until(lambda: not is_running(int(Path("worker").read_text())), "the worker's end")


def test_the_guides_script_requeues_an_aborted_job(tmp_path):
    guide = (ROOT / "docs/guides/without-root/stalls.md").read_text()
    Path("job.sbatch").write_text(re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1])
    Path("train.py").write_text(
        "import time, greentrain\n"
        "with greentrain.Monitor(stall_after='2s') as monitor:\n"
        "    for step in range(99):\n"
        "        time.sleep(1000 if step == 40 else 0.03)\n"
        "        monitor.step()\n"
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    with one_node_slurm(tmp_path / "slurm") as slurm:
        number = slurm(
            "sbatch", "--parsable", "job.sbatch", env={**os.environ, "PATH": path}
        ).strip()
        wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", number), "the requeue")

    assert f"exit code {ABORT_CODE}" in Path(f"slurm-{number}.out").read_text()
