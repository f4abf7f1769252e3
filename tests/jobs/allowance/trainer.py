"""One run of the campaign. Its GPU is busy during each step and its checkpoint."""

import json
import sys
import time
from pathlib import Path

from tests.jobs.programs.rank import LOAD_WATTS, step_seconds
from tests.standins import StandInNode

IDLE_WATTS = 50.0
STEP_SECONDS = 0.1
SAVE_SECONDS = 0.3


def write(name, value):
    Path("draft").write_text(json.dumps(value))
    Path("draft").replace(name)


def main(plan):
    from greentrain import AllowanceSpentError, Monitor

    gpus = StandInNode.attach()

    def work(seconds):
        gpus.set_load(0, LOAD_WATTS)
        time.sleep(step_seconds({"step_seconds": seconds}, gpus))
        gpus.set_load(0, IDLE_WATTS)

    total = {"total_steps": plan["steps"]} if plan["tells_total"] else {}
    try:
        with Monitor(allowance="../lab", run_dir="run", **total) as monitor:
            write("start", gpus.true_joules()[0])
            while monitor.steps < plan["steps"] and not monitor.should_stop:
                work(STEP_SECONDS)
                monitor.step()
            with monitor.phase("checkpoint"):
                work(SAVE_SECONDS)
            ending = (
                "finished" if monitor.steps == plan["steps"] else f"cut ({monitor.stop_reason})"
            )
            write("end", (ending, gpus.true_joules()[0]))
    except AllowanceSpentError:
        write("end", ("refused", 0.0))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
