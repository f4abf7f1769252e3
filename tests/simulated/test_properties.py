"""Seeded random GPUs, workloads, drift and faults: no budget is exceeded, no cap is raised."""

import math
import random

import pytest

from greentrain.carbon.intensity import Intensity
from greentrain.core.sweeps import Measured, Sweep
from greentrain.settings import Settings
from greentrain.simulation.run import simulate
from greentrain.simulation.scenario import Phase, Scenario


def random_sweep(rng, found, step_seconds):
    lowest, draw = rng.uniform(0.2, 0.8), rng.uniform(0.3, 1.0)
    steepness, roughness = rng.uniform(0, 6), rng.choice([0, 0.01, 0.04])
    count = rng.randint(2, 12)
    points = []
    for index in range(count):
        level = 1 - (1 - lowest) * (count - 1 - index) / (count - 1)
        depth = max(0.0, 1 - level / draw)
        seconds = (1 + 0.3 * depth + steepness * depth**3) * rng.lognormvariate(0, roughness)
        watts = found * min(level, draw) * rng.lognormvariate(0, roughness)
        points.append(Measured(found * level, step_seconds * seconds, watts))
    return Sweep("", "", 4, tuple(points))


def random_drift(rng, steps, budget_share):
    """Factors from 1 to 2, some of them timed to strike just as the budget runs out."""
    factor = rng.choice([2.0, rng.uniform(1, 2)])
    end = steps * min(1.0, budget_share)
    at = rng.choice([rng.uniform(0, steps), end - rng.uniform(0, 15), end * rng.uniform(0.95, 1.1)])
    period = rng.uniform(10, steps)
    return rng.choice(
        [
            None,
            lambda step: factor if step > at else 1.0,
            lambda step: factor if step < at else 1.0,
            lambda step: factor ** (step / steps),
            lambda step: factor ** ((1 + math.sin(2 * math.pi * step / period)) / 2),
            lambda step: factor if step % period < period / 2 else 1.0,
        ]
    )


class SwingingGrid:
    def __init__(self, period_seconds):
        self.period_seconds = period_seconds

    def at(self, unix_time):
        slot = math.floor(24 * unix_time / self.period_seconds)
        return Intensity(300 + 100 * math.sin(2 * math.pi * slot / 24), "test")


def random_job(seed):
    rng = random.Random(seed)
    step_seconds = math.exp(rng.uniform(math.log(0.005), math.log(180)))
    steps = max(rng.randint(150, 700), int(90 / step_seconds))
    found = rng.uniform(70, 1000)
    sweep = random_sweep(rng, found, step_seconds)
    share = rng.uniform(0.3, 1.6)
    sometimes = lambda chance, value: value if rng.random() < chance else None  # noqa: E731
    every = steps // rng.randint(8, 20)
    phases = [Phase(name, every, 3 * step_seconds) for name in ("eval", "checkpoint")]
    phases = tuple(phase for phase in phases if rng.random() < 0.3)
    store_lost_at = sometimes(0.15, rng.randint(steps // 10, steps))
    scenario = Scenario(
        sweep=sweep,
        steps=steps,
        seed=seed,
        host_watts=rng.choice([0, 100]),
        noise=rng.choice([0.002, 0.01, 0.05]),
        tick_seconds=rng.choice([0, 0.1]),
        settle_seconds=rng.choice([0, 2]),
        can_cap=rng.random() < 0.8,
        # Once the store is lost, nothing can answer both a cap that is put back and a drift.
        size=None if store_lost_at else random_drift(rng, steps, share),
        speedups=sometimes(0.2, {"fp32": 1.0, "bf16": rng.uniform(0.9, 4)}) or {},
        loss=sometimes(0.5, lambda step, precision: math.nan if step == steps // 2 else 2.0),
        phases=phases,
        last_checkpoint=next((phase for phase in phases if phase.name == "checkpoint"), None),
        order_delay=rng.choice([0, 0, 2]),
        queue_steps=random.Random(seed).choice([0, 2, 8]),
        stalls=sometimes(0.3, lambda step: rng.random() ** 8),
        store_lost_at=store_lost_at,
        lever_lost_at=sometimes(0.1, rng.randint(1, steps)),
        stuck_below=sometimes(0.1, rng.uniform(0.5, 1)) or 0.0,
        interrupt_at=() if store_lost_at else sometimes(0.2, (rng.randint(20, steps - 1),)) or (),
    )
    top = sweep.points[-1]
    seconds = share * steps * top.step_seconds
    joules = seconds * (top.watts + scenario.host_watts) * sweep.gpus
    budgets = [
        f"{joules} J",
        f"{joules * 300 / 3.6e6} g",
        f"{seconds * 1.1 / 3600} node-hours",
        f"{seconds * 1.1 * sweep.gpus / 3600} GPU-hours",
        f"{joules / 3.6e6 * 0.2} USD",
    ]
    given = {
        "budget": rng.sample(budgets, rng.choice([1, 1, 2, 5])),
        "price": "0.2 USD/kWh",
        "total_steps": sometimes(0.85, rng.choice([steps, steps, steps // 2])),
        "deadline": sometimes(0.2, f"{seconds} s"),
        "max_slowdown": sometimes(0.2, "5%"),
    }
    settings = Settings.parse({name: value for name, value in given.items() if value is not None})
    return scenario, settings, SwingingGrid(rng.uniform(0.5, 3) * seconds)


@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_no_budget_is_exceeded_and_no_cap_raised(first_seed):
    for seed in range(first_seed, first_seed + 20):
        scenario, settings, grid = random_job(seed)
        outcome = simulate(scenario, settings, grid)
        for budget in settings.budget:
            assert getattr(outcome.spent, budget.dimension) <= budget.value, f"seed {seed}"
        assert outcome.highest_level <= 1, f"seed {seed}"
        assert all(action.reason for action in outcome.actions), f"seed {seed}"
        if outcome.status != "completed" and scenario.store_lost_at is None:
            shares = (getattr(outcome.spent, one.dimension) / one.value for one in settings.budget)
            assert max(shares) > 0.75, f"seed {seed} stopped for no reason"
