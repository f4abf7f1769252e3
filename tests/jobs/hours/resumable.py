"""A script that checkpoints and resumes: by a Monitor, or by a signal and a stand-in optimizer."""

import json
import mmap
import os
import signal
import sys
import time
from pathlib import Path

from greentrain import Monitor

STEPS = 2000
saved = Path("checkpoint")
starts = json.loads(saved.read_text()) if saved.exists() else []
began = time.time()
last_step = 3 if starts else STEPS  # the second start only shows that it happened

if sys.argv[1] == "monitor":
    with Monitor() as monitor:
        first = monitor.steps
        while not monitor.should_stop and monitor.steps - first < last_step:
            time.sleep(0.02)
            monitor.step()
    seen = {"first": first, "last": monitor.steps, "resume_time": monitor.resume_time}
else:
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    count = mmap.mmap(os.open(os.environ["GREENTRAIN_STEP_FILE"], os.O_RDWR), 8)
    steps = 0
    while not told and steps < last_step:
        time.sleep(0.02)
        steps += 1
        count[:8] = steps.to_bytes(8, "little")
    seen = {}
saved.write_text(json.dumps([*starts, {"began": began, **seen}]))
