"""The loop of an `OrdinaryJob`, on a stand-in GPU with a launch queue. It never waits for the GPU.

With uneven shards there are two ranks, which train a real model under DDP's `join`.
"""

import logging
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tests.jobs.programs import rank as base
from tests.simulated.ordinary import EVAL_DRAW, SAVE_DRAW, OrdinaryJob
from tests.standins import StandInNode
from tests.standins.cuda import QueuedGpu

IDLE_WATTS = 30.0


def train(plan, rank, folder):
    from greentrain import Monitor

    fields = plan["job"]
    job = OrdinaryJob(**fields | {"stalls": {int(at): s for at, s in fields["stalls"].items()}})
    model = ddp_model(plan, rank) if plan["ranks"] > 1 else None
    node = StandInNode.attach()
    gpu = QueuedGpu(node, rank, job.queue_steps, IDLE_WATTS).install()
    result = {"warnings": []}
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda said: result["warnings"].append((said.getMessage(), spent()))
    logging.getLogger("greentrain").addHandler(handler)

    def spent():
        return sum(node.true_joules()) - at_start

    def stretched(seconds):
        return base.step_seconds({"step_seconds": seconds}, node)

    def save():
        with monitor.phase("checkpoint") if job.names_saves else nullcontext():
            gpu.launch(job.save_seconds, SAVE_DRAW * base.LOAD_WATTS)
            gpu.synchronize()

    def step(number):
        time.sleep(job.wait_seconds(number))
        if model:
            model(sys.modules["torch"].ones(1)).sum().backward()
        gpu.launch(partial(stretched, job.step_seconds * job.size(number)), base.LOAD_WATTS)
        monitor.step()
        if job.eval_every and number % job.eval_every == 0 and number < job.steps:
            with monitor.phase("eval"):
                gpu.launch(job.eval_seconds, EVAL_DRAW * base.LOAD_WATTS)
        if job.save_every and number % job.save_every == 0 and number < job.steps:
            save()

    at_start = sum(node.true_joules())
    with Monitor(**plan["settings"]) as monitor:
        at_start = sum(node.true_joules())
        monitor.describe_model(None, job.parameters)
        if job.eval_every and job.eval_guess:
            seconds = job.eval_guess * job.eval_seconds * EVAL_DRAW
            monitor.expect_phase("eval", job.eval_every, seconds=seconds)
        first, batches = 1, job.shards[1 if rank == 0 else 0]
        while first <= job.steps and not monitor.should_stop:
            with model.join() if model else nullcontext():
                for number in range(first, min(first + batches, job.steps + 1)):
                    if monitor.should_stop:
                        break
                    step(number)
                    if rank == 0:
                        base.write(folder / "progress", {"steps": monitor.steps})
            first += job.shards[0]
        if model:
            sys.modules["torch"].distributed.barrier()  # as a collective save needs
        result["waits"] = sum(gpu.blocking_calls.values())
        if job.save_seconds:
            save()
        result["queued_at_end"] = gpu.unfinished
        result["joules"] = spent()
    result["joules_with_end"] = spent()
    result |= {"steps": monitor.steps, "stopped": monitor.should_stop, "left": gpu.unfinished}
    base.write(folder / f"result-{rank}", result)


def ddp_model(plan, rank):
    import torch

    address = f"tcp://127.0.0.1:{plan['port']}"
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=plan["ranks"])
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))


if __name__ == "__main__":
    base.train = train
    base.main(Path(sys.argv[1]))
