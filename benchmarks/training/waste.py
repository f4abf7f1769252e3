"""Does a job with a planted waste get the right advice, and is the figure what following it saves?

    python -m benchmarks.training.waste [--only NAME ...] [--keep FOLDER]

Each job runs twice: as planted, and changed as its advice says. The saving is the difference in the
stand-in GPUs' true energy, so it is compared with the GPUs' part of the advice's figure. The jobs
mostly sleep, and run side by side. It takes about three minutes.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch._dynamo  # noqa: F401  (optimizers import it, which all jobs then share)

from greentrain import load_run
from tests.jobs.programs.wasteful import Recipe, train
from tests.standins import build

TOLERANCE = 0.2
# Each job, and the kind of advice that it should get.
JOBS = {
    "slow loader": (Recipe(batch_seconds=0.35), "data"),
    "slow loader, loop reads its loss": (Recipe(batch_seconds=0.1, synchronises=True), "data"),
    "too few workers": (Recipe(batch_seconds=0.7, workers=2), "data"),
    "too many checkpoints": (Recipe(checkpoint_every=4), "checkpoint"),
    "too many long checkpoints": (Recipe(checkpoint_every=20, phase_seconds=4), "checkpoint"),
    "too many evaluations": (Recipe(eval_every=10), "eval"),
    "slow start": (Recipe(start_up_seconds=40), "start_up"),
    "idle GPU": (Recipe(given_gpus=2), "unused_gpus"),
    "hang": (Recipe(hang_seconds=80), "stalls"),
    "clean": (Recipe(checkpoint_every=200, eval_every=200), None),
    "clean, loader hidden by the queue": (Recipe(batch_seconds=0.12), None),
}


def following(recipe, waste):
    changes = {
        "data": {"workers": 6},
        "checkpoint": {"checkpoint_every": waste.every_steps},
        "eval": {"eval_every": waste.every_steps},
        "start_up": {"start_up_seconds": 0},
        "unused_gpus": {"given_gpus": recipe.given_gpus - waste.count},
        "stalls": {"hang_seconds": 0},
    }
    return replace(recipe, **changes[waste.kind])


def run_all(recipes, root):
    """Each job's report and true joules."""
    folders = {name: root / name.replace(",", "").replace(" ", "-") for name in recipes}
    fork = multiprocessing.get_context("fork")
    jobs = [fork.Process(target=train, args=(recipes[name], folders[name])) for name in recipes]
    for job in jobs:
        job.start()
        job.join(1.0)  # so that their starts do not compete for the CPU
    for job in jobs:
        job.join()
    results = {}
    for name, folder in folders.items():
        truth = json.loads((folder / "truth.json").read_text())
        assert mean(truth["losses"][-20:]) < mean(truth["losses"][:20]), f"{name} did not learn"
        results[name] = load_run(folder / "run"), truth["joules"]
    return results


def main(names, root):
    warnings.filterwarnings("ignore", "This DataLoader will create")  # its workers only sleep
    build.nvml(), build.physics()
    os.environ.update(GREENTRAIN_QUIET="1", GREENTRAIN_REGION="FR")
    planted = run_all({name: JOBS[name][0] for name in names}, root / "planted")
    found = {name: [waste.kind for waste in run.waste] for name, (run, _) in planted.items()}
    right = [name for name in names if found[name] == [JOBS[name][1]]]
    advised = {name: following(JOBS[name][0], planted[name][0].waste[0]) for name in right}
    fixed = run_all(advised, root / "fixed")
    print("| Job | Advice | Promised | Saved | Error | Advice afterwards |\n" + "|---" * 6 + "|")
    missed = 0
    for name in names:
        cells, is_met = [""] * 4, not found[name] and JOBS[name][1] is None
        if name in fixed:
            (before, joules), (after, joules_after) = planted[name], fixed[name]
            promised, saved = before.waste[0].gpu_joules, joules - joules_after
            error, left = promised / saved - 1, [waste.kind for waste in after.waste]
            cells = [f"{promised:,.0f} J", f"{saved:,.0f} J", f"{error:+.1%}", named(left)]
            is_met = abs(error) <= TOLERANCE and not left
        missed += not is_met
        print(f"| {' | '.join((name, named(found[name]), *cells))} |")
    return missed


def named(kinds):
    return ", ".join(kinds) or "none"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(arguments.only, arguments.keep or Path(scratch)))
