"""A model that really trains on the CPU, over a stand-in GPU whose draw follows the work.

Each step queues work of a fixed length on the GPU, and every planted delay is a sleep. So a busy
machine changes little.
"""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.standins import StandInNode
from tests.standins.cuda import IDLE_WATTS, QueuedGpu

BUSY_WATTS, EVAL_WATTS, HUNG_WATTS = 300.0, 220.0, 130.0
ROWS = 16


@dataclass(frozen=True)
class Recipe:
    """The node has four GPUs. The job works on the first, and another job on the last."""

    steps: int = 200
    step_seconds: float = 0.2
    batch_seconds: float = 0.0
    workers: int = 0
    epochs: int = 1
    synchronises: bool = False  # after each step, as a loop does that reads its loss
    start_up_seconds: float = 0.0
    checkpoint_every: int = 10**9
    eval_every: int = 10**9
    phase_seconds: float = 0.5
    hang_seconds: float = 0.0
    given_gpus: int = 1
    bf16: bool = True


class Batches(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        inputs = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(index))
        return inputs, inputs.sum(1, keepdim=True).sin()


def train(recipe, folder):
    """Writes the run, and `truth.json` with what the given GPUs really drew, into `folder`."""
    from greentrain import Monitor

    node = StandInNode(folder)
    node.configure(None, tick=0.1, low=IDLE_WATTS, high=IDLE_WATTS)
    node.set_load(3, BUSY_WATTS)
    given = ",".join(map(str, range(recipe.given_gpus)))
    os.environ.update(node.env, CUDA_VISIBLE_DEVICES=given)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches = Batches(recipe.steps // recipe.epochs, recipe.batch_seconds)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=recipe.workers)
    gpu, losses = QueuedGpu(node, 0, depth=2).install(), []
    with Monitor(run_dir=folder / "run") as monitor:
        before = node.true_joules()
        time.sleep(recipe.start_up_seconds)
        for inputs, targets in (batch for _ in range(recipe.epochs) for batch in loader):
            gpu.launch(recipe.step_seconds, BUSY_WATTS)
            with torch.autocast("cpu", enabled=recipe.bf16):
                loss = torch.nn.functional.mse_loss(model(inputs).float(), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if recipe.synchronises:
                gpu.synchronize()
            monitor.step()
            after_step(recipe, len(losses), monitor, gpu, lambda: torch.save(model, folder / "pt"))
        gpu.synchronize()
        after = node.true_joules()
    joules = sum(after[: recipe.given_gpus]) - sum(before[: recipe.given_gpus])
    truth = {"joules": joules, "losses": losses, "blocking_calls": gpu.blocking_calls}
    (folder / "truth.json").write_text(json.dumps(truth))


def after_step(recipe, step, monitor, gpu, save):
    if step % recipe.checkpoint_every == 0:
        with monitor.phase("checkpoint"):
            save()
            time.sleep(recipe.phase_seconds)
    if step % recipe.eval_every == 0:
        with monitor.phase("eval"):
            gpu.launch(recipe.phase_seconds, EVAL_WATTS)
            gpu.synchronize()
    if step == recipe.steps // 2 and recipe.hang_seconds:
        gpu.launch(recipe.hang_seconds, HUNG_WATTS)  # a collective that spins
        gpu.synchronize()


if __name__ == "__main__":
    train(Recipe(**json.loads(sys.argv[1])), Path(sys.argv[2]))
