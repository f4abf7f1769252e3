"""How close the meters come to a known truth, and what reading them costs.

    python -m benchmarks.hardware [--seconds 20] [--sweeps sweeps.csv]

The GPUs are the tests' stand-in libraries under the vendors' real Python packages, so this measures
greentrain's arithmetic and overhead, and says nothing about a real sensor's accuracy or latency.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from greentrain.hardware.metering.sampler import INTEGRATING_SECONDS
from greentrain.hardware.simulated_gpu import MODELS
from tests.jobs.hardware.metering.test_machines import CASES, metered
from tests.jobs.hardware.remote import BUDGET, Remote, rank
from tests.standins import machines
from tests.unit.hardware.virtual import SquareWave, final_joules, simulate, ticking

READ_SECONDS = 0.5
COUNTER_TICK_SECONDS = 0.1


@contextmanager
def opened(builder, ranks, prepare=None, **given):
    """The machine, its hardware, and the CPU seconds that opening it took."""
    with tempfile.TemporaryDirectory() as folder:
        sysfs = builder(Path(folder))
        if prepare:
            prepare(sysfs.node)
        hardware = Remote(sysfs, {"GREENTRAIN_LEASE_DIR": folder}, ())
        try:
            hardware.ask("__class__")  # returns once Python has started
            began = cpu_seconds(hardware)
            hardware.ask("open", given, ranks, {})
            yield sysfs, hardware, cpu_seconds(hardware) - began
        finally:
            hardware.kill()
            sysfs.close()


def cpu_seconds(hardware):
    return sum(psutil.Process(hardware.process.pid).cpu_times()[:2])


def watch(hardware, truth, seconds, scope):
    """The total's relative error, and the part of a core that the hardware's threads took."""
    meters = hardware.meters

    def reading():
        return metered(meters, hardware.read()).in_scope(scope, 1), truth(), cpu_seconds(hardware)

    first, began = reading(), time.monotonic()
    while time.monotonic() - began < seconds:
        time.sleep(READ_SECONDS)
        last = reading()
    measured, true, cpu = (b - a for a, b in zip(first, last, strict=True))
    return measured / true - 1, cpu / (time.monotonic() - began)


def machine_case(name, seconds):
    builder, ranks, shares, host_watts, _ = CASES[name]
    with opened(builder, ranks) as (sysfs, hardware, _):

        def truth():
            joules = sysfs.node.true_joules()
            return host_watts * sysfs.host_seconds() + sum(joules[i] * s for i, s in shares.items())

        print(f"  {name:32} {watch(hardware, truth, seconds, 'it')[0]:+.3%}")


def vendor_case(vendor, gpus, counter, seconds):
    def prepare(node):
        node.configure(None, has_counter=counter, tick=COUNTER_TICK_SECONDS * (vendor == "nvidia"))
        for index in range(gpus):
            node.set_bursts(index, 80, 330, 0.9 + 0.11 * index)

    def builder(folder):
        return machines.plain(folder, vendor, gpus)

    with opened(builder, [rank()], prepare, **BUDGET) as (sysfs, hardware, start_seconds):
        time.sleep(3)  # the counter is checked against quick samples of power at first
        error, core = watch(hardware, lambda: sum(sysfs.node.true_joules()), seconds, "gpu")
        method = "counter" if counter else "no counter"
        print(
            f"  {gpus} {vendor:6} GPUs, {method:10}  error {error:+.2%}, {core:.2%} of a core, "
            f"{start_seconds:.2f} CPU s to open"
        )


def virtual_cases():
    load = SquareWave(60, 400, 1.3, duty=0.3)
    counter = ticking(load)
    totals = simulate(60, counter, load.watts, read_seconds=0.02)
    series = {
        "the counter itself": [counter(time) for time, _ in totals],
        "greentrain": [sum(total.parts) for _, total in totals],
    }
    print("20 ms steps that read zero under a 100 ms counter")
    for name, joules in series.items():
        print(f"  {name:20} {statistics.fmean(b <= a for a, b in pairwise(joules)):.0%}")
    print("Worst error of 20 phases, over ten virtual minutes of a load with the sampling period")
    loads = [SquareWave(100, 400, INTEGRATING_SECONDS, (n + 0.5) / 20) for n in range(20)]
    for name, jitter in (("fixed period", False), ("greentrain", True)):
        errors = (
            final_joules(simulate(600, None, load.watts, 5, seed, jitter)) / load.joules(600) - 1
            for seed, load in enumerate(loads)
        )
        print(f"  {name:20} {max(map(abs, errors)):.1%}")


def simulated_fit(path):
    """Against the median over the workloads that draw three quarters of the highest cap."""
    sweeps = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            point = float(row["step_seconds"]), float(row["power_w"])
            sweeps[row["gpu"], row["workload"]][float(row["power_limit_w"])] = point
    print("Largest gap between a simulated GPU and the sweeps that it was fitted to")
    for key, gpu in (("v100", "v100"), ("a40", "a40"), ("a100", "a100-pipeline")):
        own = [s for (name, _), s in sweeps.items() if name == gpu and s[max(s)][1] > 0.75 * max(s)]
        top = max(own[0])
        gaps = []
        for cap in {cap for sweep in own for cap in sweep}:
            seconds = statistics.median(s[cap][0] / s[top][0] for s in own if cap in s)
            watts = statistics.median(s[cap][1] for s in own if cap in s)
            ours = MODELS[key].sweep
            slowdown = ours.slowdown(cap) / ours.slowdown(top)
            gaps.append((abs(slowdown / seconds - 1), abs(ours.at(cap).watts / watts - 1)))
        time_gap, power_gap = map(max, zip(*gaps, strict=True))
        print(f"  {key:5} step time {time_gap:.1%}, power {power_gap:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--sweeps", type=Path, help="measured cap sweeps, as `simulate` takes them")
    parser.add_argument("--skip-machines", action="store_true")
    arguments = parser.parse_args()
    virtual_cases()
    if arguments.sweeps:
        simulated_fit(arguments.sweeps)
    print(f"Bursts of about a second, read every {READ_SECONDS} s, on {os.cpu_count()} cores")
    for case in (("nvidia", 4, 1), ("nvidia", 4, 0), ("amd", 4, 1), ("amd", 4, 0), ("intel", 6, 1)):
        vendor_case(*case, arguments.seconds)
    vendor_case("nvidia", 8, 1, arguments.seconds)
    if not arguments.skip_machines:
        print("Error of the whole total on stand-in machines")
        for name in CASES:
            machine_case(name, arguments.seconds / 4)


if __name__ == "__main__":
    main()
