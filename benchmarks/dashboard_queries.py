"""How long each panel's queries take on a real Prometheus that holds a job of 3,072 GPUs.

    python -m benchmarks.dashboard_queries [--nodes 384] [--hours 6] [--interval 15]

The job's series are those that the exporters give for it, with noise, back-filled by promtool at
the scrape interval. Forty smaller runs stand beside it, and all draw on one allowance.
Exits with 1 if a query takes a second.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from greentrain.control.types import Forecast, Range
from greentrain.core.energy import Energy, Meter, MeterState, Totals
from greentrain.core.units import Amount
from greentrain.ledger.records import BudgetState
from greentrain.settings import Settings
from greentrain_exporters.bundled import NAMES, load_dashboard
from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.exposition import series_name
from greentrain_exporters.metrics.samples import samples_of
from tests.jobs.exporters import servers
from tests.jobs.exporters.boards import View, panels
from tests.jobs.exporters.cluster import allowance
from tests.unit.exporters.snapshots import GPU, job_state, snapshot

GPUS_PER_NODE = 8
BLOCK_SECONDS = 7200
END = 1_790_006_400 - 1  # the last second of one of Prometheus' blocks
OTHER_RUNS = 40
PROJECTS = ("climate", "fusion", "language", "proteins", "vision")
SETTINGS = Settings.parse({"total_steps": 100_000})
_GROWING = (m.RUN_STEPS, m.RUN_TOKENS, m.RUN_PROGRESS, m.BUDGET_USED, m.ALLOWANCE_USED)
_NOISY = (
    "_power_watts",
    "_hertz",
    "_celsius",
    "utilization_ratio",
    "_joules",
    "_second",
    "mfu_ratio",
)


def node_at_end(run: str, index: int, nodes: int, seconds: float, random: np.random.Generator):
    """One GPU in two hundred is hot and slow."""
    name = f"node{index:04d}"
    meters, states = [], []
    for _ in range(GPUS_PER_NODE):
        hot = random.random() < 0.005
        uuid = "GPU-" + "-".join(random.bytes(size).hex() for size in (4, 2, 2, 2, 6))
        meters.append(Meter(uuid, "NVIDIA A100-SXM4-80GB", "gpu", "nvml", devices=1))
        watts = random.normal(205 if hot else 240, 3)
        states.append(
            replace(
                GPU,
                joules=watts * seconds,
                watts=watts,
                clock_hertz=random.normal(0.85e9 if hot else 1.2e9, 3e7),
                temperature_celsius=random.normal(88 if hot else 60, 3),
                throttle_reasons=("software_thermal",) if hot else ("power_cap",),
            )
        )
    meters.append(Meter("host", "Host", "cpu", "rapl"))
    states.append(MeterState("counter", 300 * seconds, watts=300.0))
    built = snapshot(
        name, index == 0, run, run, time=END, meters=tuple(meters), states=tuple(states)
    )
    header = replace(built.header, project=str(random.choice(PROJECTS)))
    return replace(built, header=header, job=built.job and job_at_end(nodes, seconds))


def job_at_end(nodes: int, seconds: float):
    gpus = nodes * GPUS_PER_NODE
    power = Energy(240.0 * gpus, 300.0 * nodes)
    totals = Totals.priced(power.times(seconds), 1.2, 360.0)
    totals += Totals(seconds=seconds, node_seconds=seconds * nodes, gpu_seconds=seconds * gpus)
    spent, end = totals.facility_joules, END + seconds / 1.5
    forecast = Range(1.58 * spent, spent / 0.6, 1.75 * spent)
    return job_state(
        END,
        steps=60_000,
        tokens=1000.0 * gpus * seconds,
        totals=totals,
        nodes=nodes,
        devices=gpus,
        budgets=(BudgetState(Amount("joules", 1.8 * spent), spent),),
        forecast=Forecast({"joules": forecast}, Range(end, end, end), fits=True),
        allowance=allowance(END, 0.6, "5 GWh"),
        it_watts=power.it_joules,
        step_seconds=seconds / 60_000,
        step_joules=spent / 60_000,
        tokens_per_second=1000.0 * gpus,
    )


def all_samples(nodes: int, seconds: float) -> list:
    random = np.random.default_rng(0)
    ends = [node_at_end("large", index, nodes, seconds, random) for index in range(nodes)]
    samples = [sample for end in ends for sample in samples_of(end, SETTINGS)]
    for run in range(OTHER_RUNS):
        end = node_at_end(f"small-{run}", 0, int(random.integers(1, 17)), seconds, random)
        samples += samples_of(end, SETTINGS, ["run"])
    return samples


def history(sample, times: np.ndarray, seconds: float, random: np.random.Generator) -> np.ndarray:
    metric, _, value = sample
    if metric in (m.RUN_UPDATED, m.NODE_UPDATED, m.ALLOWANCE_UPDATED):
        return times
    if metric.is_counter or metric in _GROWING:
        return value * (1 - (END - times) / seconds)
    noisy = metric.live and metric.name.endswith(_NOISY)
    return random.normal(value, 0.005 * value * noisy, len(times))


def back_fill(data: Path, samples: list, seconds: float, interval: float) -> int:
    random = np.random.default_rng(1)
    every = np.arange(END, END - seconds, -interval)[::-1]
    for block in np.unique(every // BLOCK_SECONDS):
        times = every[every // BLOCK_SECONDS == block]
        lines = "".join(f"@ %.10g {when:.0f}\n" for when in times)
        with tempfile.NamedTemporaryFile("w", dir=data.parent) as file:
            for sample in samples:
                values = lines % tuple(history(sample, times, seconds, random).tolist())
                file.write(values.replace("@", series_name(sample.metric, sample.labels)))
            file.write("# EOF\n")
            file.flush()
            servers.promtool("tsdb", "create-blocks-from", "openmetrics", file.name, data)
    return len(every) * len(samples)


def server_cpu_seconds(server: servers.Prometheus) -> float:
    lines = servers.fetch(f"{server.url}/metrics").splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("process_cpu_seconds"))


def time_query(view: View, panel: dict, target: dict, repeats: int) -> tuple[float, float]:
    """The median time to the parsed reply, and the mean CPU time of Prometheus."""
    before, waits = server_cpu_seconds(view.server), []
    for _ in range(repeats):
        started = time.perf_counter()
        view.run(panel, target)
        waits.append(time.perf_counter() - started)
    return statistics.median(waits), (server_cpu_seconds(view.server) - before) / repeats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=384, help="of 8 GPUs each")
    parser.add_argument("--hours", type=float, default=6.0, help="of history, and the range shown")
    parser.add_argument("--interval", type=float, default=15.0, help="seconds between scrapes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the data here, or reuse what is here")
    options = parser.parse_args()
    seconds = options.hours * 3600
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "data").exists():
            samples = all_samples(options.nodes, seconds)
            count = back_fill(folder / "data", samples, seconds, options.interval)
            print(f"{len(samples):,} series, {count:,} samples", flush=True)
        with servers.prometheus(folder) as server:
            view = View(server, END - seconds, END, "large", "node0000")
            print(f"{'dashboard':<10}{'panel':<28}{'slowest query':>14}{'server CPU':>12}")
            worst = 0.0
            for name in NAMES:
                for panel in panels(load_dashboard(name)):
                    timed = [time_query(view, panel, t, options.repeats) for t in panel["targets"]]
                    wait, cpu = map(max, zip(*timed, strict=True))
                    print(
                        f"{name:<10}{panel['title']:<28}{wait:>12.3f} s{cpu:>10.3f} s", flush=True
                    )
                    worst = max(worst, wait)
    print(f"The slowest query took {worst:.3f} s; the target is under 1 s.")
    return int(worst >= 1.0)


if __name__ == "__main__":
    raise SystemExit(main())
