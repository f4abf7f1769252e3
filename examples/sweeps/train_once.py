"""One training, which the sweeps in this folder repeat. It knows nothing of them.

python examples/sweeps/train_once.py --lr 0.003 --allowance lab --sensors simulated:a100@20ms
"""

import argparse
from pathlib import Path

import torch

from greentrain import Monitor
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.demo.text import Corpus


def train(lr, steps, checkpoint=None, **settings):
    """Returns the last loss. With a `checkpoint` path, it saves there and goes on from there."""
    corpus, model = Corpus(), TinyTransformer(width=32, layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    monitor = Monitor(total_steps=steps, **settings)
    parts = {"model": model, "optimizer": optimizer, "greentrain": monitor}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    else:  # the trial may have been started before, and ended with no checkpoint
        monitor.load_state_dict({"steps": 0, "tokens": 0})
    loss = torch.tensor(torch.nan)
    with monitor:
        while monitor.steps < steps and not monitor.should_stop:
            inputs, targets = corpus.batch(8, 32)
            loss = next_character_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.step(tokens=inputs.numel(), loss=loss)
        if checkpoint:
            with monitor.phase("checkpoint"):
                checkpoint.parent.mkdir(parents=True, exist_ok=True)
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return loss.item()


def sweep_flags(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--allowance", required=True, help="made by `greentrain allowance create`")
    parser.add_argument("--sensors", help="such as simulated:a100@20ms; real GPUs by default")
    parser.add_argument("--steps", type=int, default=100)
    return parser


if __name__ == "__main__":
    parser = sweep_flags(__doc__)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--checkpoint", type=Path)
    print("Loss:", train(**vars(parser.parse_args())))
