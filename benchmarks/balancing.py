"""A cap for each GPU, in simulation on measured data: pipelines, a straggler and a power limit.

    python benchmarks/balancing.py PIPELINES.csv [--seeds 3] [--noise 0.01] [--only PART]

The file is the stage table of Chung et al. (Perseus, SOSP 2024). The real controller runs on a
virtual clock, and all figures include its learning. Exits 1 if a target is missed.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from greentrain.carbon.sources import open_intensity
from greentrain.core.servers import usual_server
from greentrain.settings import Settings
from greentrain.simulation.pipeline import Straggler, read_pipelines, schedule_seconds
from greentrain.simulation.run import simulate
from greentrain.simulation.scenario import Scenario

STEPS, SLOWDOWN = 2000, 0.02
VARIANTS = {
    "measured": lambda one: one,
    "reordered": lambda one: replace(one, stages=one.stages[1::2] + one.stages[::2]),
    "replicas": lambda one: replace(one, replicas=96),
}


def cost(pipeline, caps=None, factors=None):
    seconds, watts = pipeline.step(caps or [pipeline.caps[-1]] * pipeline.gpus, factors)
    return seconds, seconds * sum(watts)


def best_static(pipeline, most_seconds):
    """The least joules of one replica's step over all measured caps of each stage. Exact."""
    count, stages = pipeline.microbatches, pipeline.stages
    wait_watts = sum(stage[0].wait_watts for stage in stages)

    def extra(one):  # a step's joules are the sum of these, plus waiting all the time
        return count * (one.forward_seconds + one.backward_seconds) * (one[3] - one[4])

    fastest = [(min(p[1] for p in stage), min(p[2] for p in stage)) for stage in stages]

    def seconds(times):
        return schedule_seconds(tuple(times), count)

    options = [
        sorted(
            (extra(one), one[1:3])
            for one in stage
            if seconds([*fastest[:at], one[1:3], *fastest[at + 1 :]]) <= most_seconds
        )
        for at, stage in enumerate(stages)
    ]
    best = float("inf")

    def descend(times, joules):
        nonlocal best
        at, least = len(times), seconds(times + fastest[len(times) :])
        bound = joules + sum(rest[0][0] for rest in options[at:]) + least * wait_watts
        if least > most_seconds or bound >= best:
            return
        if at == len(stages):
            best = bound
            return
        for more, pair in options[at]:
            descend([*times, pair], joules + more)

    descend([], 0.0)
    return best


def run(pipeline, goal, options, seed, **more):
    settings = Settings.parse({"total_steps": STEPS, **goal})
    scenario = Scenario(
        sweep=pipeline.sweep(),
        pipeline=pipeline,
        steps=STEPS,
        seed=seed,
        noise=options.noise,
        draw_spread=options.meter_spread,
        times_work=options.timed,
        **more,
    )
    return simulate(scenario, settings, open_intensity(settings))


def pipelines_within_slowdown(pipelines, options, variant):
    print(f"\n{variant}: max_slowdown {SLOWDOWN:.0%}; the median seed, and the worst")
    print(f"{'':24} best static   saved  of best  (worst)  slowdown (worst)")
    savings, kept = [], True
    for pipeline in map(VARIANTS[variant], pipelines):
        seconds, joules = cost(pipeline)
        best = 1 - best_static(pipeline, seconds * (1 + SLOWDOWN)) * pipeline.replicas / joules
        goal = {"max_slowdown": f"{SLOWDOWN:.0%}"}
        runs = [run(pipeline, goal, options, seed) for seed in range(options.seeds)]
        saved = [1 - one.spent.joules / (joules * STEPS) for one in runs]
        slower = [one.seconds / (seconds * STEPS) - 1 for one in runs]
        print(
            f"{pipeline.gpu + ' ' + pipeline.workload:24} {best:11.1%} {median(saved):7.1%}"
            f" {median(saved) / best:8.0%} {min(saved) / best:8.0%}"
            f" {median(slower):9.2%} {max(slower):7.2%}"
        )
        savings.append(median(saved))
        kept &= max(slower) <= SLOWDOWN and median(saved) >= 0.8 * best
    print(f"median saving {median(savings):.1%}")
    return kept and median(savings) >= 0.08


def whole_node(pipelines, options):
    print("\nnode: the saving with the usual host counted; the median seed")
    print(f"{'':24} host W  within 2%  within 20%  20%, steered by the GPUs alone (as it claims)")
    kept = True
    for pipeline in pipelines:
        host = usual_server(pipeline.gpu).job_host_watts(pipeline.gpus)

        def saved(limit, steered_by=host, counted=host, pipeline=pipeline):
            goal, each = {"max_slowdown": limit}, steered_by / pipeline.gpus
            runs = [run(pipeline, goal, options, n, host_watts=each) for n in range(options.seeds)]
            used = median(one.spent.joules + (counted - steered_by) * one.seconds for one in runs)
            seconds, joules = cost(pipeline)
            return 1 - used / (STEPS * (joules + counted * seconds))

        tight, loose = saved("2%"), saved("20%")
        print(
            f"{pipeline.gpu + ' ' + pipeline.workload:24} {host / pipeline.gpus:6.0f} {tight:10.1%}"
            f" {loose:11.1%} {saved('20%', 0):31.1%} {saved('20%', 0, 0):14.1%}"
        )
        kept &= min(tight, loose) > 0
    return kept


def straggler(pipelines, options):
    print("\nstraggler: 8 data-parallel GPUs, each with a first stage's work, one 10% slower")
    print(f"{'max_slowdown 1%':24} the job saved (worst)  further slowdown (worst)")
    kept = True
    for pipeline in pipelines:
        job = replace(pipeline, stages=pipeline.stages[:1], replicas=8)
        seconds, joules = cost(job, factors={3: 1.1})
        goal, slow = {"max_slowdown": "1%"}, (Straggler(3, 1.1),)
        runs = [run(job, goal, options, seed, stragglers=slow) for seed in range(options.seeds)]
        saved = [1 - one.spent.joules / (joules * STEPS) for one in runs]
        slower = [one.seconds / (seconds * STEPS) - 1 for one in runs]
        print(
            f"{job.gpu + ' ' + job.workload:24} {median(saved):13.1%} {min(saved):7.1%}"
            f" {median(slower):17.2%} {max(slower):7.2%}"
        )
        kept &= median(saved) >= 0.05 and max(slower) < 0.01
    return kept


def power_limit(pipelines, options):
    print("\nlimit: 75% of the uncapped draw; throughput against the best single cap under it")
    print(f"{'':24} throughput (worst)  mean draw  peak (worst)")
    kept = True
    for pipeline in pipelines:
        seconds, joules = cost(pipeline)
        limit = 0.75 * joules / seconds
        caps = range(int(pipeline.caps[0]), int(pipeline.caps[-1]))
        steps = (cost(pipeline, [cap] * pipeline.gpus) for cap in caps)
        single = min(seconds for seconds, joules in steps if joules / seconds <= limit)
        goal = {"power_limit": f"{limit} W", "scope": "gpu"}
        runs = [run(pipeline, goal, options, seed) for seed in range(options.seeds)]
        faster = [single * STEPS / one.seconds - 1 for one in runs]
        mean = median(one.spent.joules / one.seconds for one in runs) / limit
        peak = max(one.peak_watts for one in runs) / limit
        print(
            f"{pipeline.gpu + ' ' + pipeline.workload:24} {median(faster):+10.1%}"
            f" {min(faster):+7.1%} {mean:10.1%} {peak:13.1%}"
        )
        kept &= mean <= 1
    return kept


def main():
    parts = {name: lambda *given, v=name: pipelines_within_slowdown(*given, v) for name in VARIANTS}
    parts |= {"straggler": straggler, "limit": power_limit, "node": whole_node}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pipelines", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--noise", type=float, default=0.01, help="of a step's time and energy")
    parser.add_argument("--meter-spread", type=float, default=0.003, help="between the GPUs")
    parser.add_argument("--timed", action="store_true", help="ranks say how long they compute")
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    pipelines = read_pipelines(options.pipelines)
    print(f"Simulation on measured data: {STEPS:,} steps, step noise {options.noise:.2%}")
    missed = [name for name in options.only or parts if not parts[name](pipelines, options)]
    print(f"\nTargets missed in: {', '.join(missed)}" if missed else "\nAll targets met")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
