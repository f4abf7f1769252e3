"""`greentrain simulate --gpu` against measured sweeps.

    python benchmarks/training/simulated_caps.py SWEEPS.csv

Each workload gives its uncapped step time and draw, and every lower cap is predicted. The published
curves are medians of the busy workloads of these same sweeps. So the last column, which takes the
curve of another card, is the one to trust for a GPU that was never measured.
"""

import argparse
from pathlib import Path
from statistics import median, quantiles

from greentrain.core.gpus import GPUS
from greentrain.core.sweeps import PUBLISHED, Sweep, busy_sweep
from greentrain.simulation.job import job_on, with_lower_caps
from greentrain.simulation.sweep import read_sweeps

CARDS = {"v100": "v100-pcie", "a40": "a40", "a100": "a100-80gb-pcie"}
BUSY = 0.8  # of the highest cap


def errors(pairs):
    """Of a step's time and energy, at each measured cap that the prediction covers."""
    times, energies = [], []
    for true, predicted in pairs:
        for point in true.points[:-1]:
            if point.cap_watts >= predicted.points[0].cap_watts:
                guess = predicted.at(point.cap_watts)
                ratio = guess.step_seconds / point.step_seconds
                times.append(abs(ratio - 1))
                energies.append(abs(ratio * guess.watts / point.watts - 1))
    return " and ".join(
        f"{median(x):.1%} ({quantiles(x, n=10)[-1]:.1%})" for x in (times, energies)
    )


def by_other_cards(true, gpu):
    for curve in PUBLISHED:
        if curve is not busy_sweep(gpu):
            busy = curve.scaled(gpu.limit_watts / curve.top.cap_watts)
            lowest = max(gpu.lowest_cap_watts, busy.points[0].cap_watts)
            yield true, Sweep("", "", 1, with_lower_caps([true.top], busy, lowest))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path)
    sweeps = read_sweeps(parser.parse_args().sweeps)
    print("Error of a step's time and energy: the median, and the 90th percentile")
    print("| GPU | Workloads | Name alone | With --gpu-watts | With it, by another card's curve |")
    for name, card in CARDS.items():
        gpu, own = GPUS[card], [one for one in sweeps if one.gpu.split("-")[0] == name]
        for kind in ("busy", "light"):
            part = [s for s in own if (s.top.watts >= BUSY * s.top.cap_watts) == (kind == "busy")]
            if part:
                columns = (
                    ((s, job_on(gpu, 1, s.top.step_seconds, None).sweep) for s in part),
                    ((s, job_on(gpu, 1, s.top.step_seconds, s.top.watts).sweep) for s in part),
                    (pair for s in part for pair in by_other_cards(s, gpu)),
                )
                print(f"| {card} | {len(part)} {kind} | {' | '.join(map(errors, columns))} |")


if __name__ == "__main__":
    main()
