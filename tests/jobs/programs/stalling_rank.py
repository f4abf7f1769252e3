"""A loop in which one rank gets stuck, while the others wait in a collective."""

import ctypes
import sys
import time
from pathlib import Path

from tests.jobs.programs import rank as base


def wait_for_data(folder):
    while not (folder / "go").exists():
        time.sleep(0.05)


def call_a_stuck_library(_):
    ctypes.PyDLL(None).sleep(1000)  # with the GIL held


def train(plan, rank, folder):
    import torch
    import torch.distributed as dist

    from greentrain import Monitor

    address = f"tcp://127.0.0.1:{plan['port']}"
    dist.init_process_group("gloo", address, rank=rank, world_size=plan["ranks"])
    with Monitor(**plan["settings"]) as monitor:
        while monitor.steps < plan["steps"]:
            time.sleep(0.02)
            is_due = monitor.steps == plan.get("stuck_after") or (folder / "hang").exists()
            if is_due and rank == plan["stuck_rank"]:
                globals()[plan["how"]](folder)
            try:
                dist.all_reduce(torch.ones(1))
            except RuntimeError:
                time.sleep(1000)  # gloo notices a lost peer, but NCCL would wait on
            monitor.step()
            if rank == 0:
                base.write(folder / "progress", {"steps": monitor.steps})
    base.write(folder / f"result-{rank}", {"steps": monitor.steps})
    dist.barrier()


if __name__ == "__main__":
    base.train = train
    base.main(Path(sys.argv[1]))
