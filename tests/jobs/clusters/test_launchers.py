"""Real launchers, and nodes that share neither a network stack nor a file system."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from greentrain import load_run
from greentrain.core.processes import is_running
from tests.jobs.harness.jobs import (
    ENV,
    busy_gpus,
    snapshots,
    steady_joules,
    torchrun,
    wait_for_agents,
)
from tests.jobs.harness.slurm import one_node_slurm
from tests.tools import free_port, need_program, need_root, wait_until

# Takes its rank from whichever launcher started it, as a cluster's scripts do.
SCRIPT = """
import json, os, pathlib, sys, time
import torch, torch.distributed as dist
from greentrain import Monitor

def variable(*names):
    return int(next(os.environ[name] for name in names if name in os.environ))

rank = variable("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
size = variable("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
dist.init_process_group("gloo", rank=rank, world_size=size)
with Monitor() as monitor:
    while not monitor.should_stop:
        time.sleep(0.02)
        dist.all_reduce(torch.ones(1))
        monitor.step(tokens=1)
pathlib.Path(f"steps-{rank}").write_text(str(monitor.steps))
dist.barrier()
"""


def job_env(gpus, budget):
    Path("train.py").write_text(SCRIPT)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    budgeted = {"GREENTRAIN_BUDGET": f"{budget} J", "GREENTRAIN_SCOPE": "gpu"}
    return {**os.environ, **ENV, **gpus.env, **address, **budgeted}


def assert_one_stop(run_dir, ranks, budget, least_share=0.8):
    wait_for_agents(run_dir)
    report = load_run(run_dir)
    assert {int(Path(f"steps-{rank}").read_text()) for rank in range(ranks)} == {report.steps}
    assert report.status == "budget_exhausted"
    # A kill can come when only some ranks have ended a step.
    assert report.tokens == pytest.approx(ranks * report.steps, abs=report.attempts - 1)
    assert least_share * budget < report.energy.gpu_joules <= budget
    assert steady_joules(report) <= budget


def test_open_mpi(tmp_path):
    local = ("--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,vader", "--oversubscribe")
    command = [need_program("mpirun"), "--allow-run-as-root", *local, "-n", "2"]

    subprocess.run(
        [*command, sys.executable, "train.py"], env=job_env(busy_gpus(tmp_path), 2500), check=True
    )

    assert_one_stop(next(Path("greentrain-runs").iterdir()), 2, 2500)


def test_slurm_runs_it_and_a_requeue_resumes_it(tmp_path):
    env = job_env(busy_gpus(tmp_path), 6000)
    run_dir = Path("greentrain-runs/run-job1-1")
    with one_node_slurm(tmp_path / "slurm") as slurm:
        slurm(
            "sbatch",
            "--requeue",
            "-n2",
            "-t10",
            "--wrap",
            f"srun {sys.executable} train.py",
            env=env,
        )
        wait_until(
            lambda: any(s.reading.step > 10 for s in snapshots(run_dir)), "the job to train", 120
        )
        slurm("scontrol", "requeue", "1")
        wait_until(lambda: slurm("squeue", "-ho%T").strip() == "PENDING", "the requeue")
        # Slurm refuses a launch in the same second in which it revoked the job's credential.
        slurm("scontrol", "update", "JobId=1", "StartTime=now+3")
        wait_until(lambda: not slurm("squeue", "-h").strip(), "the job to end", 120)

    assert_one_stop(run_dir, 2, 6000)
    headers = [snapshot.header for snapshot in snapshots(run_dir)]
    assert [(header.job_id, header.restart_count) for header in headers] == [("1", 0), ("1", 1)]
    assert headers[1].time_limit is None or headers[1].time_limit > headers[1].time


def test_an_elastic_restart_resumes_the_run_without_init_process_group():
    Path("train.py").write_text(
        "import os, signal, greentrain\n"
        "with greentrain.Monitor(sensors='simulated:a100@10ms', budget='1 kWh') as monitor:\n"
        "    for _ in range(10): monitor.step()\n"
        "    if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
    )

    result = torchrun("--max-restarts=1", "train.py")

    assert result.returncode == 0, result.stderr
    (run_dir,) = Path("greentrain-runs").iterdir()
    assert (load_run(run_dir).attempts, load_run(run_dir).status) == (2, "completed")


@pytest.fixture
def two_hosts():
    """Commands that run in two network namespaces joined by one cable."""
    need_root()
    ip, names = need_program("ip"), [f"gt{os.getpid()}{side}" for side in "ab"]
    try:
        for name in names:
            subprocess.run([ip, "netns", "add", name], check=True)
        cable = f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"
        subprocess.run([ip, *cable.split()], check=True)
        for number, name in enumerate(names, start=1):
            for words in (
                f"addr add 192.0.2.{number}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                subprocess.run([ip, "-n", name, *words.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], check=False)


def start_nodes(hosts, tmp_path, budget):
    """Each node sees its own disk at the path `disk`."""
    ranks = []
    Path("disk").mkdir()
    for rank, host in enumerate(hosts):
        Path(f"disk{rank}").mkdir()
        buses = (16 + rank, 32 + rank)  # which give each GPU a UUID of its own
        env = job_env(busy_gpus(tmp_path / f"gpus{rank}", buses=buses), budget) | {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "192.0.2.1",
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": "cable",
            "GREENTRAIN_NODE_NAME": f"node{rank}",
            "GREENTRAIN_RUN_DIR": "disk/run",
        }
        script = f"mount --bind disk{rank} disk && exec {sys.executable} train.py"
        ranks.append((host, script, env))
    return [subprocess.Popen([*host, "sh", "-c", script], env=env) for host, script, env in ranks]


def gathered():
    for rank in range(2):
        wait_for_agents(f"disk{rank}/run")
        shutil.copytree(f"disk{rank}/run", "together", dirs_exist_ok=True)
    return "together"


def test_two_nodes_keep_one_budget_and_their_ledgers_give_one_report(two_hosts, tmp_path):
    ranks = start_nodes(two_hosts, tmp_path, 9000)

    assert [rank.wait() for rank in ranks] == [0, 0]

    assert_one_stop(gathered(), 2, 9000)
    whole, lead_only = load_run("together"), load_run("disk0/run")
    assert sorted({device.node for device in whole.devices}) == ["node0", "node1"]
    assert lead_only.energy.gpu_joules == pytest.approx(whole.energy.gpu_joules, rel=0.01)


def test_a_silent_node_is_charged_and_flagged_and_hangs_nobody(two_hosts, tmp_path):
    ranks = start_nodes(two_hosts, tmp_path, 30_000)
    (second,) = wait_until(
        lambda: [s for s in snapshots("disk1/run") if s.time - s.header.time > 6],
        "the second node",
        120,
    )

    os.kill(second.pid, signal.SIGSTOP)
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
        run_dir = gathered()  # its rank wakes the agent at the end
    finally:
        if is_running(second.pid):
            os.kill(second.pid, signal.SIGKILL)

    # The budget allows for the guess being too low, so more of it is left.
    assert_one_stop(run_dir, 2, 30_000, least_share=0.7)
    report = load_run("together").to_dict()
    assert report["energy"]["gpu_joules"] == pytest.approx(
        1200 * report["duration_seconds"], rel=0.05
    )
    assert "No report has come from node1" in json.dumps(report)
