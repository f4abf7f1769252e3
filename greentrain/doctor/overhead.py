"""Throughput with and without a monitor, in ranks of their own that train under DDP."""

from __future__ import annotations

import json
import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessRaisedException, start_processes

from greentrain.core.formatting import plural
from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness
from greentrain.doctor.workload import SmallTransformer, wait_for

ROUNDS = 3
TRIAL_STEPS = 10
MOST_OVERHEAD_RATIO = 0.02
PATIENCE_SECONDS = 180.0
_LOOPBACK = "127.0.0.1"
_TCPStore = dist.TCPStore  # type: ignore[attr-defined]
_LIBRARIES = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}
_STAY_LOCAL = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def check_overhead(name: str, harness: Harness, backend: str, ranks: int) -> Check:
    listener = socket.create_server((_LOOPBACK, 0))  # torch's own would listen on every address
    port = listener.getsockname()[1]
    store = _TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    job = start_processes(_rank, (ranks, port, harness, backend), ranks, join=False)  # type: ignore[no-untyped-call]
    give_up = time.monotonic() + PATIENCE_SECONDS + 6 * ROUNDS * harness.seconds
    try:
        while not job.join(1.0):
            if time.monotonic() > give_up:
                return Check(name, False, f"{ranks} ranks under {_LIBRARIES[backend]} hang")
    except ProcessRaisedException as error:  # a whole traceback, with the cause at its end
        return Check(name, False, " ".join(str(error).split())[-300:])
    finally:
        for process in job.processes:
            process.kill()
    setting = f"{plural(ranks, 'rank')} under {_LIBRARIES[backend]}"
    return judged(name, json.loads(store.get("ratios")), setting)


def judged(name: str, ratios: list[float], setting: str) -> Check:
    ratio = statistics.median(ratios)
    text = (
        f"{ratio:.1%} of that without ({setting}; rounds: {min(ratios):.1%} to {max(ratios):.1%})"
    )
    return Check(name, ratio >= 1 - MOST_OVERHEAD_RATIO, text, {"throughput_ratio": ratio})


def throughput_ratios(harness: Harness, device: torch.device) -> list[float]:
    """One rank's part. The two kinds of round take turns, so that drift cancels."""
    work = SmallTransformer(device)
    work.forward = torch.nn.parallel.DistributedDataParallel(work.model)

    def timed(step: Callable[[], object], steps: int) -> float:
        dist.all_reduce(torch.zeros(1, device=device))
        wait_for(device)
        began = time.monotonic()
        for _ in range(steps):
            step()  # a wait here would hide one in the monitor
        wait_for(device)
        return time.monotonic() - began

    timed(work.step, TRIAL_STEPS)
    fitting = torch.tensor(TRIAL_STEPS * harness.seconds / timed(work.step, TRIAL_STEPS)).to(device)
    dist.broadcast(fitting, 0)
    steps, ratios = max(TRIAL_STEPS, int(fitting)), []
    # A choice of precisions makes it read the loss. The budget never calls for a change.
    goal: dict[str, Any] = {"budget": "1 MWh", "total_steps": steps, "precisions": "fp32,tf32"}
    for _ in range(ROUNDS):
        bare = timed(work.step, steps)
        with harness.monitor(standalone=False, scope="it", **goal) as monitor:
            ratios.append(bare / timed(lambda: monitor.step(work.token_count, work.step()), steps))
    return ratios


def _rank(rank: int, ranks: int, port: int, harness: Harness, backend: str) -> None:
    os.dup2(2, 1)  # NCCL prints, and the doctor's output may be JSON
    os.environ.update(_STAY_LOCAL)
    device = torch.device(backend, rank)
    getattr(torch, backend).set_device(device)
    store = _TCPStore(_LOOPBACK, port)
    dist.init_process_group(_LIBRARIES[backend], store=store, rank=rank, world_size=ranks)
    ratios = throughput_ratios(harness, device)
    if rank == 0:
        store.set("ratios", json.dumps(ratios))
    dist.destroy_process_group()
