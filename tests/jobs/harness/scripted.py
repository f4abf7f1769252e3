"""Runs a script as the ranks of one job. They are forked, so that torch is imported only once."""

import json
import multiprocessing
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

from tests.tools import free_port, wait_until

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["torch.distributed", "greentrain.training.monitor", __name__])


def run_ranks(script, size=2, env=None, torchrun_store=False, **plan):
    """What each rank's `script(rank, **plan)` returned, and all that the ranks printed."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    env = {**os.environ, **address, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    if torchrun_store:
        env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    Path("output").touch()
    launcher = _server.Process(target=_launch, args=(script, size, env, Path.cwd(), plan))
    launcher.start()
    launcher.join(120)
    if launcher.is_alive():
        os.killpg(launcher.pid, 9)
    output = Path("output").read_text()
    assert launcher.exitcode == 0, output
    return [json.loads(Path(f"result-{rank}").read_text()) for rank in range(size)], output


def init(seconds=60):
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))


def train(monitor, steps=5):
    import torch

    for _ in range(steps):
        time.sleep(0.01)
        torch.distributed.all_reduce(torch.ones(1))
        if monitor:
            monitor.step(tokens=10)


def tell(word):
    Path(word).touch()


def hear(word):
    wait_until(Path(word).exists, word, 100)


def _launch(script, size, env, folder, plan):
    import torch.distributed as dist

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    log = os.open("output", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    pids = [os.fork() or _run_rank(script, rank, plan) for rank in range(size)]
    if "TORCHELASTIC_USE_AGENT_STORE" in env:  # as torchrun does, it serves for the whole job
        _store = dist.TCPStore("127.0.0.1", int(env["MASTER_PORT"]), is_master=True)
    if any(os.wait()[1] for _ in pids):
        os.killpg(0, 9)


def _run_rank(script, rank, plan):
    os.environ["RANK"] = str(rank)
    try:
        Path(f"result-{rank}").write_text(json.dumps(script(rank, **plan)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stderr.flush()
    os._exit(0)
