"""Held-out loss of annealed runs, against runs that were planned for their length or cut off.

    python benchmarks/training/anneal.py [--model transformer] [--shapes | --trainers]

A small character-level language model really trains on the CPU, on Python's language reference.
The annealed run has a real Monitor and budget, on a simulated GPU. The two others get the same
weights, batches and number of steps. A constant schedule is planned with a linear decay at its end.
"""

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import torch
from torch import nn

from greentrain import Monitor, load_run
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.demo.text import VOCABULARY
from greentrain.hardware.simulated_gpu import MODELS as GPUS

STEPS, WARM_UP_STEPS, ROWS, LENGTH = 2000, 30, 8, 16
SHARES, SEEDS = (0.4, 0.6, 0.8), (0, 1, 2)
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}
PLANNED = SCHEDULES | {"constant": lambda done: min(1.0, (1 - done) / 0.2)}
SHAPES = {"linear": lambda left: left, "1-sqrt": lambda left: 1 - math.sqrt(1 - left)}


class Perceptron(nn.Module):
    """Predicts a character from the four before it."""

    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, 16)
        layers = nn.Linear(64, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, VOCABULARY)
        self.layers = nn.Sequential(*layers)

    def forward(self, text):
        windows = self.characters(nn.functional.pad(text, (3, 0))).unfold(1, 4, 1)
        return self.layers(windows.flatten(2))


# With the peak rate that was best for a planned cosine run of another seed.
MODELS = {
    "perceptron": (Perceptron, 0.04),
    "transformer": (lambda: TinyTransformer(32, 1, LENGTH), 0.015),
}


def split_text():
    """Every tenth paragraph is held out. The reference repeats some, so each is taken once."""
    found = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in found))
    parts = [part for n, part in enumerate(paragraphs) if n % 10], paragraphs[::10]
    train, held = (torch.tensor(list(" ".join(part).encode("ascii", "ignore"))) for part in parts)
    return train, held.unfold(0, LENGTH + 1, LENGTH)


TRAIN, HELD_OUT = split_text()


class Training:
    """One run. `shape` maps the share of `steps` that is done to a share of the peak rate."""

    def __init__(self, model, seed, shape, steps=STEPS):
        make, self.peak = MODELS[model]
        torch.manual_seed(seed)
        self.model, self.rates = make(), []
        starts = torch.randint(len(TRAIN) - LENGTH, (STEPS, ROWS, 1))
        self.batches = list(TRAIN[starts + torch.arange(LENGTH + 1)])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.peak, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS) * shape(step / steps)
        )
        self.optimizer.register_step_pre_hook(
            lambda optimizer, *_: self.rates.append(optimizer.param_groups[0]["lr"])
        )

    def loss(self, batch, model=None):
        return next_character_loss((model or self.model)(batch[:, :-1]), batch[:, 1:])

    def step(self, batch):
        self.loss(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def run(self, steps):
        for batch in self.batches[:steps]:
            self.step(batch)
        return self.held_out_loss()

    @torch.no_grad()
    def held_out_loss(self):
        return self.loss(HELD_OUT).item()


def loop(training, monitor, step):
    with monitor:
        for batch in training.batches:
            step(batch)
            monitor.step()
            if monitor.should_save or monitor.should_stop:
                with monitor.phase("checkpoint"):
                    torch.save([training.model.state_dict(), training.optimizer.state_dict()], "pt")
            if monitor.should_stop:
                break


def plain(training, settings):
    monitor = Monitor(**settings)
    monitor.anneal(training.optimizer)
    loop(training, monitor, training.step)


def transformers(training, settings):
    from transformers import Trainer, TrainingArguments

    from greentrain.integrations.transformers import GreenTrainCallback

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(training.batches)

    options = {"per_device_train_batch_size": 1, "max_grad_norm": 0, "remove_unused_columns": False}
    options |= {"report_to": "none", "logging_strategy": "no", "disable_tqdm": True}
    trainer = Trainer(
        training.model,
        TrainingArguments("saved", max_steps=STEPS, use_cpu=True, **options),
        lambda rows: {"text": rows[0]},
        Batches(),
        optimizers=(training.optimizer, training.scheduler),
        callbacks=[GreenTrainCallback(**settings, anneal=True)],
    )
    trainer.compute_loss = lambda model, inputs, **_: training.loss(inputs["text"], model)
    trainer.train()


def lightning(training, settings):
    from lightning import LightningModule, Trainer
    from lightning.fabric.plugins.environments import LightningEnvironment

    from greentrain.integrations.lightning import GreenTrainCallback

    class Module(LightningModule):
        def training_step(self, batch):
            return training.loss(batch)

        def configure_optimizers(self):
            return [training.optimizer], [{"scheduler": training.scheduler, "interval": "step"}]

    module, callback = Module(), GreenTrainCallback(**settings, anneal=True)
    module.model = training.model
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"accelerator": "cpu", "plugins": [LightningEnvironment()]}
    loader = torch.utils.data.DataLoader(training.batches, batch_size=None)
    Trainer(max_steps=STEPS, callbacks=[callback], **options).fit(module, loader)


def accelerate(training, settings):
    from accelerate import Accelerator

    from greentrain.integrations.accelerate import AccelerateMonitor

    host = Accelerator(cpu=True)
    training.model, training.optimizer = host.prepare(training.model, training.optimizer)
    loop(training, AccelerateMonitor(host, training.model, **settings, anneal=True), training.step)


def fabric(training, settings):
    from lightning import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    from greentrain.integrations.fabric import FabricMonitor

    host = Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
    training.model, training.optimizer = host.setup(training.model, training.optimizer)
    loop(training, FabricMonitor(host, training.model, **settings, anneal=True), training.step)


def command(training, settings):
    """`greentrain run --anneal`, around the `unchanged` loop."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags = [*(flag.removesuffix("=True") for flag in flags), "--anneal"]
    script = [sys.executable, __file__, *sys.argv[1:], "--unchanged"]
    subprocess.run([sys.executable, "-m", "greentrain", "run", *flags, "--", *script], check=False)
    training.model.load_state_dict(torch.load("run/attempt-0001/state.pt")["models"][0])
    training.rates = list(map(json.loads, Path("rates").read_text().split()))


def unchanged(training, step_seconds):
    with Path("rates").open("w", buffering=1) as log:
        began = time.monotonic()
        for step, batch in enumerate(training.batches, 1):
            training.step(batch)
            print(training.rates[-1], file=log)
            time.sleep(max(0.0, began + step * step_seconds - time.monotonic()))  # as for a GPU


TRAINERS = (transformers, lightning, accelerate, fabric, command)


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        yield
        os.chdir("/")


def compare(train, model, schedule, share, seed, step_seconds):
    joules = share * STEPS * step_seconds * GPUS["a100"].sweep.top.watts
    settings = {"budget": f"{joules:.0f} J", "scope": "gpu", "total_steps": STEPS, "quiet": True}
    settings |= {"sensors": f"simulated:a100@{1000 * step_seconds:g}ms", "power_caps": "off"}
    training = Training(model, seed, SCHEDULES[schedule])
    with scratch_folder():
        train(training, settings | {"run_dir": "run"})
        report = load_run("run")
    loss, steps = training.held_out_loss(), len(training.rates)
    return {
        "steps": steps,
        "loss": loss,
        "planned": loss / Training(model, seed, PLANNED[schedule], steps).run(steps) - 1,
        "cut": loss / Training(model, seed, SCHEDULES[schedule]).run(steps) - 1,
        "used": report.budgets[0].used_ratio,
        "rate": training.rates[-1] / training.peak,
    }


def show(label, runs):
    def column(name):
        return [run[name] for run in runs]

    planned, cut = (f"{mean(column(n)):+.2%} ({max(column(n)):+.2%})" for n in ("planned", "cut"))
    print(
        f"| {label} | {mean(column('steps')):.0f} | {mean(column('loss')):.3f} | {planned} | {cut} "
        f"| {max(column('used')):.1%} | {max(column('rate')):.1%} |",
        flush=True,
    )


def compare_shapes(model):
    """With the end known, and a seed that the other tables do not use."""
    cooldowns = [("linear", 0.1), ("linear", 0.2), ("linear", 0.4), ("1-sqrt", 0.2)]
    print("| Against the planned run |", *(f"{name}, {part:.0%} |" for name, part in cooldowns))
    for schedule, share in product(("cosine", "linear"), (0.4, 0.8)):
        steps, losses = int(share * STEPS), []
        planned = Training(model, 7, PLANNED[schedule], steps).run(steps)
        for name, part in cooldowns:

            def cooled(done, own=SCHEDULES[schedule], shape=SHAPES[name], end=share, part=part):
                return own(done) * shape(min(1.0, max(0.0, (1 - done / end) / part)))

            losses.append(Training(model, 7, cooled).run(steps))
        print(f"| {schedule}, {share:.0%} |", *(f"{x / planned - 1:+.2%} |" for x in losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="perceptron")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument("--step-seconds", type=float, default=0.005, help="of the simulated GPU")
    parser.add_argument("--shapes", action="store_true", help="compare kinds of cooldown")
    parser.add_argument("--trainers", action="store_true", help="one case in each trainer")
    parser.add_argument("--unchanged", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("greentrain").setLevel(logging.ERROR)  # every run is told that it won't fit
    if args.unchanged:
        return unchanged(Training(args.model, 0, SCHEDULES["cosine"]), args.step_seconds)
    if args.shapes:
        return compare_shapes(args.model)
    print("| Case | Steps | Loss | Against planned | Against cut off | Budget used | Last rate |")
    for train in TRAINERS * args.trainers:
        show(train.__name__, [compare(train, args.model, "cosine", 0.6, 0, args.step_seconds)])
    for schedule, share in () if args.trainers else product(args.schedules, SHARES):
        runs = [compare(plain, args.model, schedule, share, n, args.step_seconds) for n in SEEDS]
        show(f"{schedule}, {share:.0%}", runs)
    return None


if __name__ == "__main__":
    main()
