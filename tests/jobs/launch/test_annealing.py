"""`greentrain run --anneal`, around a script that knows nothing of it."""

import json
from pathlib import Path

import torch

from greentrain import load_run
from tests.jobs.launch.test_keeping_work import FOLDER, SLOW_WATTS, torchrun, wrap  # noqa: F401

SCRIPT = """
import json, os, time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
log = open(f"rates-{os.environ['RANK']}", "w", buffering=1)
optimizer.register_step_post_hook(lambda it, *_: print(it.param_groups[0]["lr"], file=log))
while True:
    time.sleep(0.05)
    model(torch.ones(1)).sum().backward()
    optimizer.step()
"""


def test_the_ranks_of_an_unchanged_script_are_annealed_alike(wrap):  # noqa: F811
    Path("train.py").write_text(SCRIPT)
    flags = ("--anneal", "--total-steps", 10_000, "--grace", "2s")
    wrapped = wrap(*flags, "--", *torchrun("--nproc-per-node=2", "train.py"), budget="1 kJ")

    wrapped.spend(from_step=5, watts=SLOW_WATTS)
    wrapped.wait()

    rates = [list(map(json.loads, Path(f"rates-{n}").read_text().split())) for n in (0, 1)]
    start = load_run("run").annealed.start_step
    assert rates[0] == rates[1] and rates[0][0] == 1 > rates[0][-1], wrapped.errors
    before, last = (torch.load(FOLDER / name / "state.pt") for name in ("before-cooldown", ""))
    assert 0 < before["steps"] <= start < last["steps"]
    assert last["optimizers"][0]["param_groups"][0]["lr"] == 1
