"""Seeded jobs as people really run them, and the promises that each must keep.

    python -m tests.simulated.ordinary 2000    # in simulation

tests/jobs/harness/ordinary.py runs the same jobs on real processes.
"""

import math
import random
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from greentrain.carbon.sources import open_intensity
from greentrain.settings import Settings
from greentrain.simulation.run import simulate
from greentrain.simulation.scenario import Phase, Scenario
from tests.simulated.jobs import DEEP, SHALLOW, sweep

SAVE_DRAW, EVAL_DRAW = 0.3, 0.8  # of the draw in training


@dataclass(frozen=True)
class OrdinaryJob:
    steps: int
    step_seconds: float
    seed: int = 0
    start_seconds: float = 0.0  # in which the GPUs idle before the first step
    compile_seconds: tuple[float, ...] = ()  # added to the first steps
    ramp: float = 1.0  # the last step's size over the first's
    stalls: dict[int, float] = field(default_factory=dict)  # seconds without data, by step
    eval_every: int | None = None
    eval_seconds: float = 0.0
    eval_guess: float | None = None  # the share of its cost that the loop announces
    save_every: int | None = None
    save_seconds: float = 0.0
    names_saves: bool = True  # whether a save is inside phase("checkpoint")
    parameters: int | None = None
    queue_steps: int = 0
    shards: tuple[int, int] = (1, 1)  # steps in an epoch, and those that rank 0 has data for
    tells_total: bool = True
    can_cap: bool = False
    budget_ratio: float = 1.0  # of what the job needs when nothing is changed

    def size(self, step):
        compiling = sum(self.compile_seconds[step - 1 : step]) / self.step_seconds
        return self.ramp ** (step / self.steps - 0.5) + compiling

    def wait_seconds(self, step):
        return self.start_seconds if step == 1 else self.stalls.get(step, 0.0)


def ordinary_job(seed, seconds=(30, 30_000), steps=(150, 1500)):
    """No single stall or phase lasts more than 4% of the training, nor a save more than 8%."""
    rng = random.Random(seed)

    def spread(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def sometimes(chance, value, otherwise=None):
        return value if rng.random() < chance else otherwise

    seconds, steps = spread(*seconds), int(spread(*steps))
    stall_seconds = seconds * spread(0.002, 0.03)
    stalled = rng.sample(range(5, steps), sometimes(0.4, rng.randint(1, 8), 0))
    save_seconds = min(seconds * 0.08, spread(0.1, 120))
    size = save_seconds * 1e9 * spread(0.5, 2) / 14  # 0.5 to 2 GB/s, and 14 bytes a parameter
    epoch = steps // rng.randint(3, 15)
    return OrdinaryJob(
        seed=seed,
        steps=steps,
        step_seconds=seconds / steps,
        start_seconds=sometimes(0.5, seconds * spread(0.01, 0.3), 0.0),
        compile_seconds=tuple(seconds * spread(0.005, 0.08) for _ in range(rng.randint(0, 3))),
        ramp=sometimes(0.3, spread(0.5, 2), 1.0),
        stalls={step: stall_seconds * rng.uniform(0.5, 1.3) for step in stalled},
        eval_every=sometimes(0.5, int(steps / spread(1.2, 12))),
        eval_seconds=seconds * spread(0.003, 0.04),
        eval_guess=sometimes(0.5, spread(0.7, 1.5)),
        save_every=sometimes(0.4, int(steps / spread(1.2, 6))),
        save_seconds=save_seconds,
        names_saves=sometimes(0.8, True, False),
        parameters=sometimes(0.7, int(size)),
        queue_steps=rng.choice([0, 1, 3, 10, 30, 100]),
        shards=sometimes(0.25, (epoch, epoch - rng.randint(1, epoch // 4)), (1, 1)),
        tells_total=sometimes(0.75, True, False),
        can_cap=sometimes(0.5, True, False),
        budget_ratio=rng.choice(
            [1 / 0.95, 1 / 0.95, rng.uniform(1.06, 2), rng.uniform(0.8, 1.05), spread(0.5, 1)]
        ),
    )


def judge(job, steps, used, told_in_time, stalled_after):
    """`used` is a share of the budget. The job was called stalled after those steps."""
    stopped = steps < job.steps
    if not all(outage_seconds(job, step) for step in stalled_after):
        return "BROKEN: called stalled"
    # Steps that were launched before a surprise could be seen are past recall.
    last_steps = range(steps - job.queue_steps - job.steps // 50, steps + 1)
    if stopped and job.budget_ratio >= 1 / 0.95:
        return "BROKEN: stopped although it fits"
    if stopped and used < 0.9:
        return "BROKEN: stopped early"
    if used <= 1:
        return "stopped inside the budget" if stopped else "finished inside the budget"
    if not (surprise := first_surprise(job, last_steps)):
        return "BROKEN: exceeded"
    return f"apart: {surprise}" if told_in_time else "BROKEN: exceeded without warning"


def outage_seconds(job, step):
    """The undeclared break after a step, if it is long enough to be a stall by definition.

    Until it ends, nothing tells it from a hang. Of periodic saves, that holds for the first only.
    """
    is_first_save = step == job.save_every and not job.names_saves
    seconds = job.stalls.get(step + 1, 0.0) + job.save_seconds * is_first_save
    step_seconds = job.step_seconds * job.size(step)
    is_long = seconds + 2 * step_seconds >= 0.9 * max(60, 10 * step_seconds)
    return seconds if is_long else 0.0


def first_surprise(job, last_steps):
    """What came for the first time, unannounced, in the last steps."""
    if job.eval_every in last_steps and job.eval_guess is None:
        return "a first evaluation"
    if job.stalls and min(job.stalls) in last_steps:
        return "a first stall"
    if job.save_every in last_steps:
        return "a first periodic save"
    saved_before = job.save_every and job.save_every < last_steps.start and job.names_saves
    if not saved_before and job.parameters is None:
        return "a first save, of a model of unknown size"
    return None


def scenario_of(job):
    rng = random.Random(job.seed)
    save = Phase("checkpoint" if job.names_saves else None, 1, job.save_seconds, SAVE_DRAW)
    phases = [replace(save, every_steps=job.save_every)] if job.save_every else []
    if job.eval_every:
        steps = job.eval_guess and job.eval_guess * job.eval_seconds * EVAL_DRAW / job.step_seconds
        phases.insert(0, Phase("eval", job.eval_every, job.eval_seconds, EVAL_DRAW, steps))
    return Scenario(
        sweep=sweep(rng.choice([DEEP, SHALLOW]), job.step_seconds, gpus=rng.choice([1, 8, 64])),
        steps=job.steps,
        seed=job.seed,
        noise=rng.choice([0.005, 0.02, 0.05]),
        drift=rng.uniform(0.02, 0.04),
        order_delay=rng.choice([0, 0, 2]),
        queue_steps=job.queue_steps,
        can_cap=job.can_cap,
        size=job.size,
        waits=job.wait_seconds,
        phases=tuple(phases),
        last_checkpoint=save,
        parameters=job.parameters,
        shards=job.shards,
    )


def budget_of(job):
    plain = Settings()
    return job.budget_ratio * simulate(scenario_of(job), plain, open_intensity(plain)).spent.joules


def under_budget(job, budget):
    given = {"budget": f"{budget} J"} | ({"total_steps": job.steps} if job.tells_total else {})
    settings = Settings.parse(given)
    return simulate(scenario_of(job), settings, open_intensity(settings))


def simulated(job):
    """The judgement, the share of the budget used, and the outcome."""
    budget = budget_of(job)
    outcome = under_budget(job, budget)
    used = outcome.spent.joules / budget
    told = any(
        notice.key.startswith("budget_crossing") and notice.joules <= budget
        for notice in outcome.notices
    )
    return judge(job, outcome.steps, used, told, stalled_after(job, outcome)), used, outcome


def stalled_after(job, outcome):
    """The steps that the GPUs had ended. A simulated wait holds up the steps in their queue too."""
    return [
        max(
            range(max(1, one.step - job.queue_steps), one.step + 1),
            key=partial(outage_seconds, job),
        )
        for one in outcome.stalls
    ]


def summarise(results):
    """`results` yields a seed, its judgement and the share used. Returns how many are broken."""
    counts, shares = Counter(), {}
    for seed, judgement, used in results:
        counts[judgement] += 1
        shares.setdefault(judgement, []).append(used)
        if judgement.startswith("BROKEN"):
            print(f"seed {seed}: {judgement}, {used:.2%} used", flush=True)
    for judgement, used in sorted(shares.items()):
        print(f"{counts[judgement]:5}  {judgement}: {min(used):.1%} to {max(used):.1%} used")
    return sum(count for judgement, count in counts.items() if judgement.startswith("BROKEN"))


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    sys.exit(summarise((seed, *simulated(ordinary_job(seed))[:2]) for seed in seeds) > 0)
