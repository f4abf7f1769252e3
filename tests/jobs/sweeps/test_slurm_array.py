"""The example of a job array, under a real Slurm. Other sweeps are in tests/jobs/integrations."""

import os
import sys
from pathlib import Path

from greentrain import load_run
from greentrain.ledger.attempts import read_history
from tests.jobs.harness.jobs import ENV, python, wait_for_agents
from tests.jobs.harness.slurm import one_node_slurm
from tests.tools import ROOT, wait_until

JOULES = 2200
# Task 0 is stopped early and requeued, and then finishes. The others have too much to do.
TASK = f"""
case $SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT in
    0.) export GREENTRAIN_BUDGET=500J; steps=25 ;;
    0.*) export GREENTRAIN_BUDGET=1kWh; steps=25 ;;
    *) steps=1000000 ;;
esac
{sys.executable} {ROOT}/examples/sweeps/train_once.py --steps $steps "$@" || exit
if [ "$GREENTRAIN_BUDGET" = 500J ]; then scontrol requeue "$SLURM_JOB_ID"; sleep 300; fi
"""


def test_an_array_ends_with_its_allowance_and_a_requeued_task_resumes(tmp_path):
    create = ("allowance", "create", "lab", "--budget", f"{JOULES} J", "--scope", "gpu")
    assert python("-m", "greentrain", *create).returncode == 0
    Path("task.sh").write_text(TASK)
    env = {**os.environ, **ENV, "GREENTRAIN_SCOPE": "gpu", "GREENTRAIN_POWER_CAPS": "off"}
    command = ("sh", "task.sh", "--allowance", "lab", "--sensors", "simulated:a100@100ms")
    script = ROOT / "examples/sweeps/array.sbatch"
    with one_node_slurm(tmp_path / "slurm") as slurm:

        def first_task():
            return slurm("squeue", "-hrj1_0", "-o%T").strip()

        slurm("sbatch", "--hold", "--array=0-7%1", script, *command, env=env)
        slurm("scontrol", "release", "1_0")
        wait_until(lambda: list(Path().glob("runs/*/*.pt")), "the first checkpoint", 120)
        wait_until(lambda: first_task() == "PENDING", "the requeue", 120)
        # Slurm refuses a launch in the same second in which it revoked the job's credential.
        slurm("scontrol", "update", "JobId=1_0", "StartTime=now+3")
        wait_until(lambda: not first_task(), "the first task to end", 120)
        slurm("scontrol", "release", "1_[1-7]")
        wait_until(lambda: not slurm("squeue", "-h").strip(), "the array to end", 120)

    runs = {}
    for folder in (path.parent for path in Path().glob("greentrain-runs/*/attempt-0001")):
        wait_for_agents(folder)
        tags = read_history(folder).header.tags
        runs[tags["sweep"], tags["trial"], tags["lr"]] = load_run(folder)
    endings = {key: (run.status, run.attempts) for key, run in runs.items()}
    assert endings.pop(("job1", "0", "0.0003")) == ("completed", 2)
    # What a stop leaves over may be enough for one more task to start.
    assert ("job1", "1", "0.0005") in endings and {*endings.values()} == {("budget_exhausted", 1)}
    assert JOULES / 2 < sum(run.energy.gpu_joules for run in runs.values()) <= JOULES
    outputs = {path.name: path.read_text() for path in Path().glob("slurm-*.out")}
    assert len(outputs) == len(runs) + 1 < 8
    assert "".join(outputs.values()).count("too little left to start") == 1
    assert "Traceback" not in "".join(outputs.values())
