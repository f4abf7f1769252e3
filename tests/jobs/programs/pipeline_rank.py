"""A real pipeline: each rank is a stage on its own stand-in GPU, and passes tensors on and back.

A stage's work takes longer under a lower cap. Its GPU draws by the share of a step that it works.
The last stage moves the job's clock and the GPUs' counters, and notes each step's caps and draw.
"""

import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.jobs.harness.step_clock import StepClock
from tests.jobs.programs import rank as base
from tests.standins import StandInNode

WAIT_WATTS = 80.0
BUSY_WATTS = 350.0


class Gpus:
    def __init__(self, plan, clock):
        self.history = []
        self._plan, self._clock, self._node = plan, clock, StandInNode.attach()
        self._joules = [self._node._counter(index) for index in range(plan["ranks"])]
        self._nodes = len({env["GREENTRAIN_NODE_NAME"] for env in plan["rank_env"].values()})

    def step(self):
        caps, plan = self._node.caps(), self._plan
        works = [
            plan["step_seconds"] * work * (BUSY_WATTS / cap) ** 0.6
            for work, cap in zip(plan["work"], caps, strict=True)
        ]
        seconds = max(works)
        wait_watts = BUSY_WATTS if plan["spins"] else WAIT_WATTS
        draws = [
            wait_watts + (cap - wait_watts) * work / seconds
            for work, cap in zip(works, caps, strict=True)
        ]
        with self._clock.moving(seconds, self._nodes):
            for index, watts in enumerate(draws):
                self._joules[index] += watts * seconds
                counter = {"frozen_joules": self._joules[index], "frozen": True}
                self._node.configure(index, low=watts, high=watts, **counter)
        self.history.append({"caps": caps, "seconds": seconds, "watts": sum(draws)})


def train(clock, plan, rank, folder):
    import torch
    import torch.distributed as dist

    from greentrain import Monitor
    from greentrain.hardware.interface import DeviceRef
    from greentrain.training import session

    if plan["spins"]:  # as torch would say, if it had a GPU
        session.devices_in_use = lambda: (DeviceRef("cuda", os.environ["CUDA_VISIBLE_DEVICES"]),)
    world = plan["ranks"]
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{plan['port']}", rank=rank, world_size=world)
    tensor, gpus = torch.zeros(1), None
    with Monitor(stage=rank, **plan["settings"]) as monitor, ExitStack() as stack:
        if rank == world - 1:
            stack.enter_context(clock.held())
            gpus = Gpus(plan, clock)
        while monitor.steps < plan["steps"] and not monitor.should_stop:
            if rank > 0:
                dist.recv(tensor, rank - 1)
            if gpus:
                gpus.step()
            else:
                dist.send(tensor + 1, rank + 1)
                dist.recv(tensor, rank + 1)
            if rank > 0:
                dist.send(tensor, rank - 1)
            if plan["spins"]:  # so the draws tell nothing
                monitor.worked(plan["step_seconds"] * plan["work"][rank])
                monitor.worked(float("nan"))
            monitor.step()
        dist.barrier()
    result = {"sum": tensor.item(), "steps": gpus and gpus.history}
    result["stopped_at"] = monitor.steps if monitor.should_stop else None
    base.write(folder / f"result-{rank}", result)
    dist.barrier()


if __name__ == "__main__":
    base.train = partial(train, StepClock.create(Path(sys.argv[1])))
    base.main(Path(sys.argv[1]))
