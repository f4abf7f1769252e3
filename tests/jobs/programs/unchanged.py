"""A script that knows nothing of greentrain. On SIGTERM it checkpoints and exits with 3."""

import os
import signal
import sys
import time
from pathlib import Path

import torch


class Counted(torch.optim.SGD):
    def step(self):
        return super().step()


told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(True))
torch.optim.SGD([torch.zeros(1)], lr=1)  # makes torch hook the base class too
weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
optimizers = [Counted([weights[0]], lr=0.1), torch.optim.Adam([weights[1]])]
steps = 0
while steps < int(sys.argv[1]) and not told:
    time.sleep(0.02)
    for optimizer in optimizers:
        optimizer.step()
    steps += 1
Path(f"checkpoint-{os.environ.get('RANK', 0)}").write_text(str(steps))
# Ranks end together. One that began only after another had gone would be taken for its restart.
while len(list(Path().glob("checkpoint-*"))) < int(os.environ.get("WORLD_SIZE", 1)):
    time.sleep(0.02)
os._exit(3 if told else 0)
