"""Moves each of the controller's tuning numbers by 30%, in simulation: python -m benchmarks.tuning

Each number goes down and up by itself, in the jobs that read it. Then all move at once, each to a
random side. Exits with 1 if a budget is exceeded, or if the controller fails.
"""

import argparse
import ast
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import greentrain.control
from greentrain.simulation.pipeline import Straggler
from tests.simulated import ordinary
from tests.simulated.grids import DAY, START, grid
from tests.simulated.jobs import SHALLOW, pipeline, run, sweep, uncapped_joules

MOVE = 0.3
NOT_TUNED = {"VERSION", "MAX_STEP", "NEVER_SECONDS", "LOG_TIME", "LOG_ENERGY", "SCALE_DIGITS"}
ORDINARY_SEEDS = (3, 7, 12, 21)


class Knob(NamedTuple):
    """One number in a module's constant, which may be a tuple or a dictionary of them."""

    module: str
    name: str
    path: tuple

    def __str__(self):
        place = "".join(f"[{key}]" for key in self.path)
        return f"{self.module.removeprefix('greentrain.control.')}.{self.name}{place}"


class Result(NamedTuple):
    used: float  # of the budget
    steps: int
    seconds: float


def knobs() -> Iterator[Knob]:
    def leaves(value, path=()):
        if isinstance(value, dict | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(item, (*path, key))
        elif type(value) in (int, float) and value:
            yield path

    for name, module in sorted(sys.modules.items()):
        if name.startswith(greentrain.control.__name__):
            tree = ast.parse(Path(module.__file__).read_text())
            assigned = (node.targets[0] for node in tree.body if isinstance(node, ast.Assign))
            for word in (one for target in assigned for one in ast.walk(target)):
                word = getattr(word, "id", "")
                if word.isupper() and word[0] != "_" and word not in NOT_TUNED:
                    yield from (Knob(name, word, path) for path in leaves(getattr(module, word)))


@contextmanager
def moved(knob: Knob, side: int) -> Iterator[None]:
    def changed(value, path):
        if isinstance(value, dict):
            return value | {path[0]: changed(value[path[0]], path[1:])}
        if path:
            return (*value[: path[0]], changed(value[path[0]], path[1:]), *value[path[0] + 1 :])
        step = MOVE * value
        return value + side * (max(1, round(step)) if isinstance(value, int) else step)

    old = getattr(sys.modules[knob.module], knob.name)
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):  # also where it has been imported
            if name.startswith(greentrain.control.__name__) and vars(module).get(knob.name) is old:
                stack.enter_context(patch.object(module, knob.name, changed(old, knob.path)))
        yield


def jobs(seed: int) -> dict[str, Callable[[], Result]]:
    def within(share, of=None, steps=500, goal=(), **scenario):
        of = of or sweep()
        outcome = run({"share": share, **dict(goal)}, of, steps, seed=seed, drift=0.03, **scenario)
        used = outcome.spent.joules / (share * uncapped_joules(of, steps))
        return Result(used, outcome.steps, outcome.seconds)

    def by_the_hour():
        goal, hours = {"budget": "150 g", "pause": True}, sweep(step_seconds=DAY / 1000)
        outcome = run(goal, hours, 200, grid(), start=START, seed=seed)
        return Result(outcome.spent.grams / 150, outcome.steps, outcome.seconds)

    def ordinary_job(number):
        """A model of unknown size is a surprise that no number guards against, so it has one."""
        job = ordinary.ordinary_job(number, seconds=(300, 10_000), steps=(200, 400))
        size = int(job.save_seconds * 1e9 / 14)
        job = replace(job, parameters=size, budget_ratio=0.85, eval_guess=1.0, stalls={9: 5.0})
        budget = ordinary.budget_of(job)

        def once():
            outcome = ordinary.under_budget(job, budget)
            return Result(outcome.spent.joules / budget, outcome.steps, outcome.seconds)

        return once

    stages = pipeline()
    slow = (Straggler(0, 1.4, 900),)
    limit = {"power_limit": "950 W", "scope": "gpu"}
    bf16 = {"speedups": {"fp32": 1.0, "bf16": 1.5}, "loss": lambda step, _: 1 + 100 / (step + 9)}
    return {
        "paced": lambda: within(0.85, tokens=lambda step: 1000 + step % 7 * 50),
        "quick steps, resumed": lambda: within(
            0.97, sweep(SHALLOW, 0.2), 1000, {"deadline": "215s"}, interrupt_at=(400,)
        ),
        "cut off": lambda: within(0.5, later_sweep=(100, sweep(SHALLOW, 1.3))),
        "precision": lambda: within(0.6, **bf16),
        "pipeline": lambda: within(0.88, stages.sweep(), 1500, pipeline=stages, stragglers=slow),
        "pipeline, limited": lambda: within(0.8, stages.sweep(), 1000, limit, pipeline=stages),
        "clean hours": by_the_hour,
    } | {f"ordinary {n + 100 * seed}": ordinary_job(n + 100 * seed) for n in ORDINARY_SEEDS}


def names_read(job: Callable[[], Result]) -> tuple[Result, set[str]]:
    """The result, and the global names in the functions that it called."""
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        result = job()
    finally:
        sys.setprofile(None)
    return result, {name for code in called for name in code.co_names}


def attempt(what: str, job: Callable[[], Result]) -> Result:
    try:
        result = job()
    except Exception as error:
        print(f"FAILED    {what}: {error!r}", flush=True)
        return Result(float("inf"), 0, 0.0)
    if result.used > 1:
        print(f"EXCEEDED  {what}: {result.used:.2%}", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="numbers whose name holds this text")
    parser.add_argument("--together", type=int, default=40, help="rounds with all numbers moved")
    options = parser.parse_args()
    chosen = [knob for knob in knobs() if options.only in str(knob)]
    usual = {name: (job, *names_read(job)) for name, job in jobs(0).items()}
    alone, idle, unread = [], [], []
    for knob in chosen:
        readers = {name: one for name, one in usual.items() if knob.name in one[2]}
        if not re.search("balancing|slack|power_limit", knob.module):  # those jobs are slow
            readers = {name: one for name, one in readers.items() if "pipeline" not in name}
        effect = 0.0
        for side in (-1, 1):
            with moved(knob, side):
                for name, (job, was, _) in readers.items():
                    alone.append(now := attempt(f"{knob} {side * MOVE:+.0%}, {name}", job))
                    effect = max(effect, *(abs(a / b - 1) for a, b in zip(now, was, strict=True)))
        print(f"{knob!s:75} {effect:6.2%} at most, on energy, steps or time", flush=True)
        (idle if readers else unread).extend([knob] * (effect == 0))
    together = []
    for seed in range(1, options.together + 1):
        rng, these = random.Random(seed), jobs(seed)
        with ExitStack() as stack:
            for knob in chosen:
                stack.enter_context(moved(knob, rng.choice((-1, 1))))
            together += [attempt(f"all, seed {seed}, {name}", job) for name, job in these.items()]
    print(f"\n{len(chosen)} numbers: {len(idle)} changed no job, {len(unread)} were read by none")
    for title, results in (("One at a time", alone), ("All at once", together)):
        over, most = sum(one.used > 1 for one in results), max((r.used for r in results), default=0)
        print(f"{title}: {over} of {len(results)} runs over budget; at most {most:.2%} used")
    return any(one.used > 1 for one in alone + together)


if __name__ == "__main__":
    sys.exit(main())
