"""One rank of the demo: a short pilot without a budget, then the run with one."""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel

from greentrain.core.errors import GreentrainError, StartError
from greentrain.core.formatting import format_energy
from greentrain.core.units import parse_count
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.demo.screen import Screen
from greentrain.demo.text import Corpus
from greentrain.ledger.records import JobState
from greentrain.report.build import load_run
from greentrain.training.monitor import Monitor

T = TypeVar("T")
BUDGET_SHARE = 0.94  # with the host counted, the best cap saves about a tenth
_WARM_UP_STEPS = 10
_PILOT_SECONDS = 3.5
# The CPU must finish its part well within the simulated GPU's step, or caps would not show.
_SIMULATED_STEP_OVER_CPU_STEP = 3
_RUN_SECONDS = 20.0
_PILOT_SETTINGS = ("sensors", "devices", "pue", "node_name")


class Trainer:
    """One rank's model, data and optimizer. A model that suits a CPU would leave a GPU idle."""

    def __init__(self, rank: int, device: str) -> None:
        torch.manual_seed(0)
        on_cpu = device == "cpu"
        self.model = (TinyTransformer() if on_cpu else TinyTransformer(384, 4, 256)).to(device)
        self._rows = 12 if on_cpu else 48
        self.tokens_per_step = self._rows * self.model.context
        self._parallel = DistributedDataParallel(self.model)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=6e-3 if on_cpu else 1e-3, fused=True
        )
        self._corpus = Corpus(seed=rank, device=device)

    def step(self) -> torch.Tensor:
        inputs, targets = self._corpus.batch(self._rows, self.model.context)
        loss = next_character_loss(self._parallel(inputs), targets)
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


def main(rank: int, world_size: int, rendezvous: str, given: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    store = distributed.FileStore(rendezvous, world_size)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    screen = Screen(quiet=rank != 0, highlight=False, markup=False)
    device = _choose_device(rank, given, screen)
    trainer = Trainer(rank, device)
    warm_up = timeit.repeat(lambda: float(trainer.step()), repeat=_WARM_UP_STEPS, number=1)
    step_seconds = _shared_by_rank_0(store, "step", statistics.median(warm_up))
    if device == "cuda":
        given = {"precisions": "fp32,bf16", **given}  # few users may set a cap
    else:
        step_seconds = min(0.2, max(0.05, round(_SIMULATED_STEP_OVER_CPU_STEP * step_seconds, 2)))
        given = {"sensors": f"simulated:a100@{step_seconds}s", **given}
    pilot = _pilot(trainer, max(10, round(_PILOT_SECONDS / step_seconds)), given, screen)
    settings = _with_budget(given, pilot, screen) if rank == 0 else {}
    settings = _shared_by_rank_0(store, "settings", settings)

    trainer = Trainer(rank, device)
    with Monitor(**settings) as monitor:
        monitor.wrap(trainer.model)
        losses = _train(trainer, monitor, monitor.settings.total_steps or 0, "Training", screen)
    if rank == 0 and losses and monitor.run_dir:
        screen.compare(load_run(monitor.run_dir), pilot)
        screen.print(
            f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}. The model now writes:"
        )
        screen.print(f"  {trainer.model.write('The ', 70)}\n", style="italic")
    if rank == 0:
        Path(rendezvous).with_name("run_dir").write_text(str(monitor.run_dir))
    distributed.barrier()
    distributed.destroy_process_group()


def _choose_device(rank: int, given: dict[str, Any], screen: Screen) -> str:
    screen.print(
        "Two ranks train a small transformer on the Python language reference.", style="bold"
    )
    if torch.cuda.is_available() and "simulated" not in str(given.get("sensors")):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        screen.print(f"They run on {torch.cuda.get_device_name()}.")
        return "cuda"
    if "sensors" not in given:
        screen.print("torch sees no GPU, so they train on the CPU and each has a SIMULATED A100.")
    return "cpu"


def _pilot(trainer: Trainer, steps: int, given: dict[str, Any], screen: Screen) -> JobState:
    settings = {name: given[name] for name in _PILOT_SETTINGS if name in given}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with Monitor(run_dir=folder, quiet=True, **settings) as monitor:
            _train(trainer, monitor, steps, "Pilot   ", screen)
        distributed.barrier()
    if monitor.live is None or not monitor.live.step_joules:
        raise StartError("the pilot run could not be measured; `greentrain doctor` may say why")
    return monitor.live


def _with_budget(given: dict[str, Any], pilot: JobState, screen: Screen) -> dict[str, Any]:
    steps = round(_RUN_SECONDS / (pilot.step_seconds or 1.0), -1)
    total_steps = parse_count(given.get("total_steps", max(50, steps)))
    settings = {"name": "demo", **given, "total_steps": total_steps}
    if "budget" not in given:
        joules = (pilot.step_joules or 0.0) * total_steps
        settings["budget"] = f"{BUDGET_SHARE * joules:.0f} J"
        settings.setdefault("reserve", "0 J")  # the demo writes no checkpoint
        screen.print(
            f"At the pilot's cost, {total_steps} steps take about {format_energy(joules)}.\n"
            f"The budget is {BUDGET_SHARE:.0%} of that: {format_energy(BUDGET_SHARE * joules)}."
        )
    return settings


def _shared_by_rank_0(store: Any, key: str, value: T) -> T:
    """As JSON, since torch's own way to share an object unpickles it from a socket."""
    if distributed.get_rank() == 0:
        store.set(key, json.dumps(value))
    shared: T = json.loads(store.get(key))
    return shared


def _train(
    trainer: Trainer, monitor: Monitor, steps: int, title: str, screen: Screen
) -> list[float]:
    losses = []
    with screen.progress(title, steps) as advance:
        while monitor.steps < steps and not monitor.should_stop:
            loss = trainer.step()
            monitor.step(tokens=trainer.tokens_per_step, loss=loss)
            losses.append(float(loss))
            advance(losses[-1], monitor.live)
    return losses


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4]))
    except GreentrainError as error:
        if sys.argv[1] == "0":
            print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    except KeyboardInterrupt:
        os._exit(130)
