"""Sweeps and simulated jobs that the controller's tests share."""

from greentrain.carbon.sources import open_intensity
from greentrain.control.cost import ENERGY, StepLimit
from greentrain.control.mixing import best_mix
from greentrain.core.sweeps import Measured, Sweep
from greentrain.settings import Settings
from greentrain.simulation.hindsight import measured_points
from greentrain.simulation.pipeline import Pass, Pipeline
from greentrain.simulation.run import simulate
from greentrain.simulation.scenario import Scenario

# Cap, and time and energy relative to the highest cap; shaped like a V100 and an A100.
DEEP = (
    (100, 1.8, 0.82), (125, 1.35, 0.76), (150, 1.16, 0.75), (175, 1.09, 0.8), (200, 1.05, 0.87),
    (225, 1.02, 0.95), (250, 1.0, 1.0),
)  # fmt: skip
SHALLOW = (
    (175, 1.68, 1.01), (200, 1.36, 0.93), (225, 1.16, 0.895), (250, 1.07, 0.905),
    (275, 1.03, 0.95), (300, 1.0, 1.0),
)  # fmt: skip
QUEUE_STEPS = 3
FLAT = ((100, 1.0, 1.0), (250, 1.0, 1.0))


def sweep(shape=DEEP, step_seconds=1.0, watts=220.0, gpus=1):
    points = (Measured(cap, step_seconds * t, watts * e / t) for cap, t, e in shape)
    return Sweep("gpu", "model", gpus, tuple(points))


def pipeline(work=(0.8, 1.0, 0.8, 0.7), replicas=1, microbatches=32):
    stages = tuple(
        tuple(Pass(cap, 0.04 * size * t, 0.08 * size * t, cap, 75.0) for cap, t, _ in SHALLOW)
        for size in work
    )
    return Pipeline("gpu", "model", microbatches, stages, replicas)


def uncapped_joules(of, steps):
    top = of.points[-1]
    return top.step_seconds * top.watts * of.gpus * steps


def run(goal, of=None, steps=2000, intensity=None, **scenario):
    """`share` in the goal stands for a budget of that share of the uncapped energy."""
    of, goal = of or sweep(), {"total_steps": steps, **goal}
    if "share" in goal:
        goal["budget"] = f"{goal.pop('share') * uncapped_joules(of, steps)} J"
    settings = Settings.parse({name: value for name, value in goal.items() if value is not None})
    job = Scenario(sweep=of, steps=steps, **{"queue_steps": QUEUE_STEPS, **scenario})
    return simulate(job, settings, intensity or open_intensity(settings))


def used(outcome, of=None, steps=2000):
    """As a share of the uncapped energy."""
    return outcome.spent.joules / uncapped_joules(of or sweep(), steps)


def over_hindsight(outcome, share, of=None, steps=2000):
    of = of or sweep()
    limit = StepLimit(ENERGY, share * uncapped_joules(of, 1))
    best = best_mix(measured_points(of, 0, Settings()), [limit], fastest=True)
    assert best.feasible
    return outcome.seconds / (best.step.seconds * steps) - 1


def said(outcome, key):
    return next((notice for notice in outcome.notices if notice.key == key), None)


def changes(outcome, kind):
    return [action for action in outcome.actions if action.kind == kind]


def steps_at_caps(outcome):
    steps = {}
    for moment, after in zip(outcome.history, outcome.history[1:], strict=False):
        cap = round(moment.cap_watts)
        steps[cap] = steps.get(cap, 0) + after.step - moment.step
    return steps
