"""Our figure for a node's host, beside measured nodes: python benchmarks/nodes.py FOLDER

The folder holds runs.csv and traces.csv: whole-node AC power from MLPerf Training v4.0 and v5.0,
measured by Sustainable Metal Cloud (8 H100) and Lenovo (8 B200). No GPU power was recorded with it,
so the host can only be bounded. Exits with 1 if a bound rules out our range.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from greentrain.core.gpus import find_gpu
from greentrain.core.servers import HOST_ERROR, usual_server
from greentrain.core.sweeps import TYPICAL

GPUS = 8
H100_PEAK_WATTS = 8400  # Latif et al., IEEE Access 2025


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def host_range(name):
    watts = usual_server(name).host_watts
    return watts * (1 - HOST_ERROR), watts, watts * (1 + HOST_ERROR)


def show(label, name, node_watts, gpu_watts, more=""):
    """Returns what is left for the host if each GPU draws `gpu_watts`."""
    low, mid, high = host_range(name)
    host = node_watts - GPUS * gpu_watts
    ours = f"{mid:7,.0f} ({low:,.0f} to {high:,.0f})"
    print(f"{label:42} {node_watts:7,.0f} {host:8,.0f} {ours}{more}")
    return host


def under_load(runs):
    print(f"\n{'Under load, in W':42} {'node':>7} {'host >=':>8} {'ours':>7} {'':16} planned node")
    groups = defaultdict(list)
    for run in runs:
        groups[run["gpu"], int(run["nodes"]), run["benchmark"]].append(float(run["node_mean_w"]))
    cases = [(f"{n} x 8 {gpu}, {task}", gpu, median(w)) for (gpu, n, task), w in groups.items()]
    cases.append(("8 H100 at its peak (Latif et al.)", "H100", H100_PEAK_WATTS))
    kept = True
    for label, name, watts in cases:
        gpu, (_, mid, high) = find_gpu(name), host_range(name)
        planned = GPUS * gpu.limit_watts * TYPICAL.top.watts + mid
        kept &= show(label, name, watts, gpu.limit_watts, f" {planned / watts - 1:+9.0%}") <= high
    return kept


def at_rest(samples):
    print(f"\n{'The lowest sample of a trace, in W':42} {'node':>7} {'host <=':>8} {'ours':>7}")
    lowest = defaultdict(lambda: float("inf"))
    for sample in samples:
        lowest[sample["trace"]] = min(lowest[sample["trace"]], float(sample["node_min_w"]))
    kept = True
    for trace, watts in lowest.items():
        name = trace.partition("x")[0]
        kept &= show(trace, name, watts, find_gpu(name).idle_watts) >= host_range(name)[0]
    return kept


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    kept = [under_load(rows(folder / "runs.csv")), at_rest(rows(folder / "traces.csv"))]
    print("\nNo bound rules out our range" if all(kept) else "\nA bound rules out our range")
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
