"""Ranks that train until they are stopped, and note where and until when."""

import sys
import time
from pathlib import Path

from tests.jobs.programs import rank as base


def train(plan, rank, folder):
    import torch.distributed as dist

    from greentrain import Monitor

    address = f"tcp://127.0.0.1:{plan['port']}"
    dist.init_process_group("gloo", address, rank=rank, world_size=plan["ranks"])
    with Monitor(**plan["settings"]) as monitor:
        while monitor.steps < plan["steps"] and not monitor.should_stop:
            time.sleep(plan["step_seconds"])
            dist.barrier()
            monitor.step()
    base.write(folder / f"result-{rank}", {"steps": monitor.steps, "until": monitor.resume_time})
    dist.barrier()


if __name__ == "__main__":
    base.train = train
    base.main(Path(sys.argv[1]))
