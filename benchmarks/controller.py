"""The controller against hindsight, in simulation: python benchmarks/controller.py SWEEPS.csv

The file holds cap sweeps in the columns of `greentrain simulate`; ours come from the Zeus (NSDI
2023) and Perseus (SOSP 2024) repositories. Every workload that can save 5% is run, each case with
a seed of its own. Exits with 1 if a target is missed.
"""

import argparse
import random
import sys
import time
from pathlib import Path
from statistics import median, quantiles

from greentrain.carbon.sources import open_intensity
from greentrain.control.cost import ENERGY, NOTHING, TIME, Cost, StepLimit
from greentrain.control.mixing import best_mix
from greentrain.core.servers import usual_server
from greentrain.core.sweeps import Measured, Sweep
from greentrain.settings import Settings
from greentrain.simulation.hindsight import measured_points
from greentrain.simulation.machine import step_cost
from greentrain.simulation.outcome import Outcome
from greentrain.simulation.run import simulate
from greentrain.simulation.scenario import Scenario
from greentrain.simulation.sweep import read_sweeps

PLAIN = Settings()
INTENSITY = open_intensity(PLAIN)
BUDGET_SHARES = (0.25, 0.5, 0.75)
# By steps: the share of cases that finish, and the median and 90th percentile over hindsight.
TARGETS = {2000: (0.99, 0.007, 0.02), 20000: (0.99, 0.0025, 0.0075)}
# Zeus's defaults: 10 + 40 steps at every 25 W, then the least 0.5 energy + 0.5 top power x time.
ZEUS_STEPS, ZEUS_STRIDE_WATTS, ZEUS_ETA = 50, 25, 0.5
OPTIONS = argparse.Namespace(host=False, queue=0)  # the flags that shape each scenario
PARTS = ("measured", "synthetic", "rescaled", "slowdown", "stop")
# Factors on watts. The controller was never tuned on these.
FACTORS = (0.61, 1.19, 1.73, 3.1)
# Of synthetic GPUs: the highest and lowest cap, and idle power.
LIMITS = {
    "700 W": (700, 200, 75),
    "560 W": (560, 100, 90),
    "450 W": (450, 150, 20),
    "1000 W": (1000, 200, 140),
    "350 W": (350, 100, 35),
    "72 W": (72, 40, 12),
}


def synthetic_sweeps(per_gpu: int = 6) -> list[Sweep]:
    """From a model of voltage and frequency, at caps that are no round numbers."""
    rng = random.Random(0)
    return [_sweep(rng, name, f"workload {i}") for name in LIMITS for i in range(per_gpu)]


def _sweep(rng: random.Random, name: str, workload: str) -> Sweep:
    top, lowest, idle = LIMITS[name]
    demand = top * rng.uniform(0.7, 1.15)  # at the full clock, if no cap were in the way
    static = min(idle + rng.uniform(0.02, 0.15) * top, 0.9 * lowest + 0.1 * idle)
    floor_voltage, knee = rng.uniform(0.65, 0.8), rng.uniform(0.55, 0.8)
    compute_share = rng.uniform(0.5, 1.0)
    step_seconds = 10 ** rng.uniform(-0.7, 1.2)

    def watts(clock: float) -> float:
        voltage = floor_voltage + (1 - floor_voltage) * max(0.0, clock - knee) / (1 - knee)
        return static + (demand - static) * clock * voltage**2

    count, points = rng.randint(6, 12), []
    for index in range(count):
        cap = lowest + (top - lowest) * index / (count - 1)
        clock = max((c / 1000 for c in range(100, 1001) if watts(c / 1000) <= cap), default=0.1)
        slowdown = 1 - compute_share + compute_share / clock
        seconds = step_seconds * slowdown * rng.lognormvariate(0, 0.003)
        points.append(Measured(cap, seconds, watts(clock) * rng.lognormvariate(0, 0.005)))
    return Sweep(name, workload, 8, tuple(points))


def rescaled(sweep: Sweep, factor: float) -> Sweep:
    """The same curve on a larger GPU, so that its caps miss the controller's first levels."""
    points = (
        Measured(p.cap_watts * factor, p.step_seconds, p.watts * factor) for p in sweep.points
    )
    return Sweep(sweep.gpu, sweep.workload, sweep.gpus, tuple(points))


def host_watts(sweep: Sweep) -> float:
    return usual_server(sweep.gpu).job_host_watts(1) if OPTIONS.host else 0.0


def best_step(sweep: Sweep, limit: StepLimit) -> Cost:
    """With hindsight: the fastest mix within a limit on energy, or the most frugal within time."""
    points = measured_points(sweep, host_watts(sweep), PLAIN)
    mix = best_mix(points, [limit], fastest=limit.rate == ENERGY)
    assert mix.feasible
    return mix.step


def costs(sweep: Sweep) -> list[Cost]:
    return [point.step for point in measured_points(sweep, host_watts(sweep), PLAIN)]


def least_energy(sweep: Sweep) -> Cost:
    return min(costs(sweep), key=lambda step: step.joules)


def run(sweep: Sweep, steps: int, seed: int, **goal: str) -> Outcome:
    settings = Settings.parse({"total_steps": steps, **goal})
    scenario = Scenario(
        sweep=sweep, steps=steps, seed=seed, host_watts=host_watts(sweep), queue_steps=OPTIONS.queue
    )
    return simulate(scenario, settings, INTENSITY)


def zeus(sweep: Sweep, steps: int) -> Cost:
    """Its rule with its profiling, given exact measurements."""
    lowest, top = sweep.points[0].cap_watts, sweep.points[-1].cap_watts
    caps = [top - ZEUS_STRIDE_WATTS * i for i in range(int((top - lowest) / ZEUS_STRIDE_WATTS) + 1)]
    tried = [step_cost(sweep, cap, host_watts(sweep), PLAIN) for cap in caps][: steps // ZEUS_STEPS]
    best = min(
        tried, key=lambda s: ZEUS_ETA * s.joules + (1 - ZEUS_ETA) * top * sweep.gpus * s.seconds
    )
    return sum(tried, NOTHING) * ZEUS_STEPS + best * (steps - ZEUS_STEPS * len(tried))


def budgets(title: str, sweeps: list[Sweep], steps: int, every: int) -> bool:
    rows: dict[str, list[tuple[bool, bool, float]]] = {}
    cpu_seconds = []
    cases = [(sweep, share) for sweep in sweeps for share in BUDGET_SHARES]
    for seed, (sweep, share) in list(enumerate(cases))[::every]:
        top, frugal = costs(sweep)[-1], least_energy(sweep)
        step_joules = frugal.joules + share * (top.joules - frugal.joules)
        best = best_step(sweep, StepLimit(ENERGY, step_joules)).seconds * steps
        began = time.process_time()
        ours = run(sweep, steps, seed, budget=f"{step_joules * steps} J")
        cpu_seconds.append(time.process_time() - began)
        for name, done, total in (
            ("greentrain", ours.steps, Cost(ours.seconds, ours.spent.joules)),
            ("no control", steps, top * steps),
            ("least-energy cap", steps, frugal * steps),
            ("Zeus's default rule", steps, zeus(sweep, steps)),
        ):
            late = total.seconds * steps / done / best - 1
            rows.setdefault(name, []).append(
                (total.joules > step_joules * steps, done == steps, late)
            )
    print(f"\n{title}: {len(cpu_seconds)} cases of {steps:,} steps")
    print(f"{'':22}{'exceeded':>9}{'all done':>10}{'median':>9}{'90th':>9}  (time over hindsight)")
    figures = {}
    for name, results in rows.items():
        exceeded, done, late = zip(*results, strict=True)
        figures[name] = (
            sum(exceeded),
            sum(done) / len(done),
            median(late),
            quantiles(late, n=10)[-1],
        )
        print("{:22}{:9}{:10.1%}{:9.2%}{:9.2%}".format(name, *figures[name]))
    print(f"CPU time of one run: median {median(cpu_seconds):.2f} s, most {max(cpu_seconds):.2f} s")
    if steps not in TARGETS:
        return True
    print("{:22}{:9}{:10.1%}{:9.2%}{:9.2%}".format("target", 0, *TARGETS[steps]))
    exceeded, done, middle, ninetieth = figures["greentrain"]
    least_done, most_middle, most_ninetieth = TARGETS[steps]
    return (
        not exceeded
        and done >= least_done
        and middle <= most_middle
        and ninetieth <= most_ninetieth
    )


def slowdown(sweeps: list[Sweep], steps: int, every: int) -> bool:
    held, shares = [], []
    for seed, sweep in list(enumerate(sweeps))[::every]:
        top = costs(sweep)[-1]
        best = best_step(sweep, StepLimit(TIME, 1.05 * top.seconds))
        ours = run(sweep, steps, seed, max_slowdown="5%")
        held.append(ours.seconds <= 1.05 * top.seconds * steps)
        shares.append((top.joules - ours.spent.joules / steps) / (top.joules - best.joules))
    print(
        f"\nmax_slowdown=5%, {steps:,} steps: held in {sum(held)} of {len(held)} (target 99%); "
        f"median saving {median(shares):.1%} of hindsight's (target 90%)"
    )
    return sum(held) >= 0.99 * len(held) and median(shares) >= 0.9


def must_stop(sweeps: list[Sweep], steps: int, every: int) -> bool:
    shares, told = [], []
    for seed, sweep in list(enumerate(sweeps))[::every]:
        joules = 0.7 * least_energy(sweep).joules * steps
        ours = run(sweep, steps, seed, budget=f"{joules} J")
        shares.append(ours.spent.joules / joules)
        told.append(next((one.step for one in ours.notices if one.key == "budget_short"), steps))
    print(
        f"\n70% of the least energy, {steps:,} steps: {min(shares):.2%} to {max(shares):.2%} "
        f"of the budget used (target 98%); told by {max(told) / steps:.1%} of the run (target 5%)"
    )
    return 0.98 <= min(shares) <= max(shares) <= 1 and max(told) <= 0.05 * steps


def can_save(sweeps: list[Sweep]) -> list[Sweep]:
    return [one for one in sweeps if least_energy(one).joules <= 0.95 * costs(one)[-1].joules]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sweeps", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=list(TARGETS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth case")
    parser.add_argument("--factors", type=float, nargs="+", default=FACTORS, help="on watts")
    parser.add_argument("--queue", type=int, default=0, help="steps that the CPU runs ahead")
    parser.add_argument("--host", action="store_true", help="count each GPU's usual host")
    options = parser.parse_args(namespace=OPTIONS)
    measured, every = can_save(read_sweeps(options.sweeps)), options.every
    parts = {
        "measured": lambda n: budgets("Measured sweeps", measured, n, every),
        "synthetic": lambda n: budgets("Synthetic GPUs", can_save(synthetic_sweeps()), n, every),
        "rescaled": lambda n: min(
            budgets(f"Watts x {factor}", [rescaled(one, factor) for one in measured], n, every)
            for factor in options.factors
        ),
        "slowdown": lambda n: slowdown(measured, n, every),
        "stop": lambda n: must_stop(measured, n, every),
    }
    missed = [
        f"{name} at {steps:,} steps"
        for steps in options.steps
        for name in options.parts
        if not parts[name](steps)
    ]
    print(f"\nMissed: {', '.join(missed)}" if missed else "\nEvery target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
