"""The jobs that faults strike: data-parallel training of a small model, over gloo.

One process imports torch, and forks a launcher for each folder that it reads from its input. As
torchrun does, a launcher serves the store from outside the ranks, and ends them if one fails.
"""

import hashlib
import json
import os
import random
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

from greentrain import Monitor
from tests.jobs.faults.jobs import IDLE_WATTS, STEP_SECONDS
from tests.jobs.programs.rank import LOAD_WATTS, step_seconds, write
from tests.standins import StandInNode

AGES = 1e6


def digests(rank):
    """One for each step, of all weights. It draws on torch's and Python's global generators."""
    torch.manual_seed(rank)
    random.seed(rank)
    weights, digest = torch.zeros(8, 8, requires_grad=True), hashlib.sha256()
    while True:
        inputs = torch.randn(4, 8) * random.uniform(0.5, 1.5)
        (gradient,) = torch.autograd.grad(
            ((inputs @ weights).tanh() - inputs).pow(2).sum(), weights
        )
        if dist.is_initialized():
            dist.all_reduce(gradient)
        weights.data -= 0.01 * gradient
        digest.update(repr(weights.tolist()).encode())
        yield digest.hexdigest()[:16]


def use_gpus(gpus, indices):
    """As a real GPU does, each works for one step and then idles, however late its rank wakes."""
    seconds = step_seconds({"step_seconds": STEP_SECONDS}, gpus)
    for index in indices:
        gpus.configure(
            index, low=IDLE_WATTS, high=LOAD_WATTS, period=2 * AGES, phase=AGES - seconds
        )
    time.sleep(seconds)


def wait_at_the_gate(folder, step):
    while (gate := folder / "gate").is_symlink():
        with suppress(FileNotFoundError):
            if step < int(gate.readlink().name):
                return
        time.sleep(0.02)


def connections():
    """Each network socket's descriptor and far port. /proc/net/tcp skips lines as it changes."""
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            descriptor = socket.socket(fileno=int(path.name))
            try:
                if descriptor.family != socket.AF_UNIX:
                    found.add((path.name, descriptor.getpeername()[1]))
            finally:
                descriptor.detach()
    return found


def train(folder, rank, own, log):
    os.environ.update(own["env"])
    import_module("tests.jobs.faults.injected.sitecustomize")
    gpus = StandInNode.attach()

    def note(event, **more):
        joules = sum(gpus.true_joules()[index] for index in own["gpus"])
        log(event=event, time=time.monotonic(), true_joules=joules, caps=gpus.caps(), **more)

    before = connections()
    note("starting")
    with Monitor(**own["settings"]) as monitor:
        note("started", ports=[port for _, port in connections() - before])
        steps = digests(rank)
        while not monitor.should_stop:
            wait_at_the_gate(folder, monitor.steps)
            if (folder / f"raise-{rank}").exists():
                raise ArithmeticError
            use_gpus(gpus, own["gpus"])
            digest, began = next(steps), time.monotonic()
            monitor.step(tokens=8)
            waited, live = time.monotonic() - began, monitor.live.totals.facility_joules
            note("step", digest=digest, waited=waited, live_joules=live)
        note("ending")


def run_rank(folder, plan, rank, port):
    if port:
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=len(plan["ranks"]))
    with (folder / f"rank-{rank}").open("a", buffering=1) as file:

        def log(**entry):
            file.write(json.dumps(entry) + "\n")

        if "plain_steps" in plan:
            for digest in islice(digests(rank), plan["plain_steps"]):
                log(event="step", digest=digest)
        else:
            train(folder, rank, plan["ranks"][rank], log)


def serve_store(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.write(pipe, str(store.port).encode())
    time.sleep(AGES)


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def launch(folder):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # whatever nohup or a shell's & has set
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(folder)
    plan = json.loads((folder / "plan").read_text())
    store = port = None
    if len(plan["ranks"]) > 1:
        ours, theirs = os.pipe()
        store = fork(serve_store, theirs)
        port = int(os.read(ours, 16))
    ranks = [fork(run_rank, folder, plan, rank, port) for rank in range(len(plan["ranks"]))]
    write(folder / "pids", {"ranks": ranks, "store": store, "port": port})
    codes = {}
    while waiting := set(ranks) - set(codes):
        if any(codes.values()):
            for pid in waiting:
                os.kill(pid, signal.SIGTERM)
        pid, status = os.wait()
        if pid == store:
            store = None
        else:
            codes[pid] = os.waitstatus_to_exitcode(status)
    if store:
        os.kill(store, signal.SIGKILL)
        os.wait()
    write(folder / "codes", [codes[pid] for pid in ranks])


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        fork(launch, Path(line.rstrip("\n")))
