"""End the learning-rate schedule with the budget, so that a stopped run is a finished model.

    python examples/anneal_to_budget.py --budget "1.5 Wh" --total-steps 1000 \\
        --sensors simulated:a100@50ms --power-caps off

To carry on from before the cooldown, add --resume before-cooldown.pt and raise the budget.
"""

import argparse
import math

import torch

from greentrain import Monitor
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.demo.text import Corpus

PEAK_RATE = 1.2e-2
WARM_UP_STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description="Anneal the learning rate to the budget's end.")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    Monitor.add_arguments(parser)
    args = parser.parse_args()
    monitor = Monitor.from_args(args)
    planned = monitor.settings.total_steps or 1000

    def cosine(step: int) -> float:
        return min(1, (step + 1) / WARM_UP_STEPS) * (1 + math.cos(math.pi * step / planned)) / 2

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, corpus = TinyTransformer(), Corpus()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "monitor": monitor}
    if args.resume:
        for name, state in torch.load(args.resume).items():
            parts[name].load_state_dict(state)

    def save(path: str) -> None:
        with monitor.phase("checkpoint"):
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)

    rate = 0.0
    with monitor:
        monitor.anneal(optimizer)
        while monitor.steps < planned and not monitor.should_stop:
            rate = scheduler.get_last_lr()[0] * monitor.lr_scale
            inputs, targets = corpus.batch(rows=16, length=model.context)
            next_character_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            monitor.step(tokens=inputs.numel())
            if monitor.should_save:
                save("before-cooldown.pt")
        save("final.pt")

    inputs, targets = Corpus(seed=1).batch(rows=1024, length=model.context)
    with torch.no_grad():
        loss = next_character_loss(model(inputs), targets)
    print(f"steps {monitor.steps}, final rate {rate / PEAK_RATE:.1%} of peak, loss {loss:.3f}")


if __name__ == "__main__":
    main()
