"""Kubeflow, Flux, LSF and Slurm's interactive shell, by their variables and stand-in commands."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from greentrain import SettingError, load_run
from greentrain.launch.tasks import find_task
from greentrain.training.cluster.scheduler import batch_job
from tests.jobs.harness.jobs import ENV, busy_gpus, snapshots, steady_joules, wait_for_agents
from tests.tools import wait_until

PYTORCH_JOB = "RANK=1 WORLD_SIZE=16 PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=8"
SRUN = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4"


def variables(text):
    return dict(word.split("=") for word in text.split())


def set_variables(monkeypatch, text):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)


def wrapper(*arguments, env):
    command = [sys.executable, "-m", "greentrain", "run", *arguments]
    env = {**os.environ, **ENV, **env}
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def stand_in(monkeypatch, name, answers):
    """A command that knows only these lists of arguments."""
    cases = "".join(f"'{words}') echo '{answer}';;\n" for words, answer in answers.items())
    Path(name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 1;; esac\n')
    Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("text", "task"),
    [
        ("PET_NODE_RANK=2 PET_NNODES=3", (2, 3)),
        (PYTORCH_JOB, (1, 2)),
        ("RANK=0 WORLD_SIZE=8 PET_NODE_RANK=0 PET_NNODES=1", (0, 1)),
        (f"{PYTORCH_JOB} RANK=11 LOCAL_RANK=3", (11, 16)),  # inside its torchrun
        (f"{SRUN} FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2", (1, 2)),
        ("JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=6", (5, 6)),
        (SRUN, (0, 4)),
        (f"{SRUN} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4", (0, 1)),
        (f"{SRUN} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0", (0, 2)),
        (f"{SRUN} SLURM_PTY_PORT=1 SLURM_PROCID=3", (3, 4)),
    ],
)
def test_each_launcher_names_the_task(monkeypatch, text, task):
    set_variables(monkeypatch, text)
    assert find_task(None) == task


def test_elastic_pods_are_not_each_given_the_budget(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "1:4")
    with pytest.raises(SettingError, match="--task"):
        find_task(None)
    assert find_task(None, has_goal=False) == (0, 1)


def test_the_pods_of_a_pytorch_job_share_one_budget(tmp_path):
    flags = ("--run-dir", "run", "--budget", "4000 J", "--scope", "gpu", "--grace", "1s")
    pods = [
        wrapper(
            *(*flags, "--node-name", f"pod{pod}", "--", "sleep", "100"),
            env=variables(f"{PYTORCH_JOB} RANK={pod} PET_NODE_RANK={pod}")
            | busy_gpus(tmp_path / str(pod), 1, node=pod).env,
        )
        for pod in range(2)
    ]

    errors = [pod.communicate()[1] for pod in pods]

    report = load_run("run")
    assert (report.attempts, report.gpus, report.status) == (1, 2, "budget_exhausted"), errors
    assert report.energy.gpu_joules <= 4000 and steady_joules(report) <= 4000


def test_without_a_goal_a_pod_that_shares_no_folder_runs_and_says_what_it_covers():
    pod = wrapper("--", "true", env=variables("PET_NODE_RANK=0 PET_NNODES=2"))

    assert "where 1 of 2 tasks ran" in pod.communicate()[1]
    assert pod.returncode == 0


def test_at_fluxs_limit_the_command_gets_the_alarm_and_the_record_is_whole(monkeypatch):
    stand_in(monkeypatch, "flux", {"job timeleft": 3600})
    script = "trap 'touch saved; exit 3' ALRM; touch began; while :; do sleep 0.05; done"
    began = time.time()
    flux = variables("FLUX_JOB_ID=ƒ2abc FLUX_ENCLOSING_ID=ƒ9x")
    task = wrapper("--", "sh", "-c", script, env=flux)
    run_dir = "greentrain-runs/run-jobf9x.f2abc-1"
    wait_until(Path("began").exists, "the command", 100)

    for pid in (snapshots(run_dir)[0].pid, task.pid):
        os.kill(pid, signal.SIGALRM)
    task.communicate()

    wait_for_agents(run_dir)
    (last,) = snapshots(run_dir)
    assert task.returncode == 3 and Path("saved").exists()
    assert (last.status, last.agent_restarts) == ("interrupted", 0)
    assert began < last.header.time_limit - 3600 < time.time()


@pytest.mark.parametrize(
    ("text", "answer", "job_id", "seconds"),
    [
        ("FLUX_URI=local:///flux SLURM_JOB_ID=7", "90", "f5", 90),  # a batch script
        ("FLUX_JOB_ID=ƒ6", "4294967295", "f6", None),
        ("LSB_JOBID=8 LSB_JOBINDEX=0", "26:5 L", "8", 93900),
        ("LSB_JOBID=8 LSB_JOBINDEX=2", "0:12 L", "8[2]", 720),
        ("LSB_JOBID=8", "0:12 E", "8", None),
        ("LSB_JOBID=8", "-", "8", None),
        ("LSB_JOBID=9", "the command fails", "9", None),
    ],
)
def test_flux_and_lsf_tell_the_job_and_its_end(monkeypatch, text, answer, job_id, seconds):
    stand_in(monkeypatch, "flux", {"getattr jobid": "ƒ5", "job timeleft": answer})
    questions = (f"-noheader -o time_left {known}" for known in ("8", "8[2]"))
    stand_in(monkeypatch, "bjobs", dict.fromkeys(questions, answer))
    set_variables(monkeypatch, text)

    job, before = batch_job(), time.time()
    end = job.end_time()

    assert job.id == job_id
    assert end is None if seconds is None else before <= end - seconds <= time.time()


@pytest.mark.parametrize(("shell", "outcome"), [("-ic", "0 1 alone"), ("-c", "0 4 refused")])
def test_what_is_typed_into_sruns_shell_is_one_rank_but_its_script_is_four(shell, outcome):
    Path("probe.py").write_text(
        "import greentrain, greentrain.launch.tasks as tasks\n"
        "print(*tasks.find_task(None), end=' ')\n"
        "try: greentrain.Monitor(budget='1 kWh').start(); print('alone')\n"
        "except greentrain.StartError: print('refused')\n"
    )
    line = f"export SLURM_TASK_PID=$$; {sys.executable} probe.py > outcome; true"
    ours, terminal = pty.openpty()

    subprocess.run(
        ["setsid", "--ctty", "--wait", "bash", "--norc", shell, line],
        env={**os.environ, **ENV, **variables(f"{SRUN} SLURM_PTY_PORT=1")},
        stdin=terminal,
        stderr=terminal,
        check=True,
    )

    for descriptor in (ours, terminal):
        os.close(descriptor)
    assert Path("outcome").read_text().strip() == outcome
