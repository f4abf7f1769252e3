"""A real model under torchrun, on a budget that only bf16 can keep."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from greentrain import Monitor
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.demo.text import Corpus

STEPS = 100

dist.init_process_group("gloo")
torch.manual_seed(0)
model, corpus = TinyTransformer(32, 1, 16), Corpus(seed=dist.get_rank())
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
types, losses, hooks = [], [], []
model.head.register_forward_hook(lambda _, __, output: types.append(str(output.dtype)))

with Monitor(total_steps=STEPS, precisions=["fp32", "bf16"], run_dir="run") as monitor:
    if "own" in sys.argv:
        monitor.add_precision(
            "fp8",
            enable=lambda: hooks.append(("on", monitor.steps)),
            disable=lambda: hooks.append(("off", monitor.steps)),
        )
    else:
        parallel = monitor.wrap(parallel)
    while monitor.steps < STEPS and not monitor.should_stop:
        inputs, targets = corpus.batch(16, model.context)
        loss = next_character_loss(parallel(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        poisoned = "poison" in sys.argv and monitor.precision == "bf16" and dist.get_rank() == 1
        monitor.step(tokens=inputs.numel(), loss=float("nan") if poisoned else loss)
        losses.append(loss.item())
result = {"types": types, "losses": losses, "hooks": hooks}
Path(f"rank-{dist.get_rank()}").write_text(json.dumps(result))
dist.destroy_process_group()
