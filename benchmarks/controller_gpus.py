"""GPUs for benchmarks/controller.py that are not in the measured file."""

import random

from greentrain.core.sweeps import Measured, Sweep

# The highest and lowest cap, and idle power.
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


def rescaled(sweep: Sweep, factor: float = 1.37) -> Sweep:
    """The same curve on a larger GPU, so that its caps miss the controller's first levels."""
    points = (
        Measured(p.cap_watts * factor, p.step_seconds, p.watts * factor) for p in sweep.points
    )
    return Sweep(sweep.gpu, sweep.workload, sweep.gpus, tuple(points))
