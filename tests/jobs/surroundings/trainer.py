"""A short job for odd places. It reports through a file, since it may have no standard output."""

import json
import os
import time
from pathlib import Path


def crash():
    """In a container the agent is a child, and must not put the caps back while this one dies."""
    import psutil

    for child in psutil.Process().children():
        child.suspend()
    os._exit(9)


def train():
    from greentrain import Monitor

    steps = int(os.environ["TRAINER_STEPS"])
    with Monitor(**json.loads(os.environ["TRAINER_SETTINGS"])) as monitor:
        while not monitor.should_stop and monitor.steps < steps:
            time.sleep(0.002)
            monitor.step()
            if os.path.exists(os.environ.get("TRAINER_CRASH", "")):  # noqa: PTH110
                crash()
    job = monitor.live
    result = {
        "steps": monitor.steps,
        "stopped": monitor.should_stop,
        "run_dir": str(monitor.run_dir),
        "gpu_joules": job and job.totals.energy.gpu_joules,
    }
    Path(os.environ["TRAINER_RESULT"]).write_bytes(json.dumps(result).encode())


if __name__ == "__main__":
    train()
