"""The time and memory that `greentrain compare` takes over a lab's year of runs.

    python -m benchmarks.groups.compare [--runs 10000] [--keep FOLDER] [--from-ledgers]

The ledgers are at the agent's cadence, with losses, and take about 5 GB. Runs last from 2 minutes
to 12 hours on nodes of 8 GPUs. One in ten was killed, and so left no summary. Some were resumed,
span two nodes, shared their GPUs with another run, or are copies. With --keep, the runs stay in
FOLDER and are used again next time. --from-ledgers also times a comparison that uses no summary.
Each but "table again" begins with an empty cache.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from msgspec.structs import replace

from benchmarks.report_ledgers import PUE, START, Run, write_run
from greentrain.ledger import layout, records
from greentrain.ledger.lines import decode_line, encode_line
from greentrain.report.build import load_ended_run

NODES = 16
MINUTES = (2, 5, 15, 30, 60, 120, 240, 720)
WEIGHTS = (15, 15, 20, 20, 15, 8, 5, 2)
USERS = tuple(f"user{number}" for number in range(6))
PROJECTS = ("pretraining", "ablations", "fine-tuning")


@dataclass(frozen=True)
class Job:
    number: int
    shape: Run
    start: float
    node: int
    is_killed: bool
    is_extra: bool = False  # it records what another run on its GPUs has recorded


def schedule(count: int) -> list[Job]:
    rng, free, jobs = random.Random(0), [START] * NODES, []
    while len(jobs) < count:
        days = rng.choices(MINUTES, WEIGHTS)[0] / 1440
        shape = Run(1 + (rng.random() < 0.05), days, attempts=1 + (rng.random() < 0.05))
        node = min(range(NODES), key=free.__getitem__)
        start = free[node] + rng.expovariate(1 / 40_000)
        free[node] = start + days * 86400 + (shape.attempts - 1) * 6 * 3600
        jobs.append(Job(len(jobs), shape, start, node, rng.random() < 0.1))
        if rng.random() < 0.01:
            jobs.append(Job(len(jobs), shape, start, node, jobs[-1].is_killed, is_extra=True))
    return jobs[:count]


@cache
def template(shape: Run) -> list[list[records.Record]]:
    """The records of each ledger, in the order of the attempts."""
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch), shape, distinct_nodes=shape.nodes)
        paths = sorted(Path(scratch).glob("*/*.jsonl"))
        return [list(map(decode_line, path.read_bytes().splitlines())) for path in paths]


def losses(header: records.Header, end: records.Snapshot, rng: random.Random) -> Iterator:
    """One for each of the first 256 steps, and then for every 1/128 of the steps so far."""
    done, steps, floor = 0, end.reading.executed_steps, rng.uniform(1.8, 2.6)
    while done < steps:
        span = min(steps - done, 1 if done < 256 else done // 128)
        done += span
        step, when = end.reading.step - steps + done, header.time
        when += (end.time - header.time) * done / steps
        mean = floor + 8 / math.sqrt(1 + step) + rng.gauss(0, 0.03)
        yield records.Loss(time=when, step=step, step_time=when, steps=span, mean=mean, count=span)


def write_job(root: Path, job: Job) -> float:
    """Returns the facility joules that it adds to the total."""
    rng, joules = random.Random(job.number), 0.0
    user, project = rng.choice(USERS), rng.choice(PROJECTS)
    tags = {"sweep": f"s{job.number // 500}", "lr": rng.choice(("1e-4", "3e-4", "1e-3"))}
    name, shift = f"trial-{job.number}", job.start - START
    run_dir = root / user / tags["sweep"] / name
    for header, *body, end in template(job.shape):
        place = f"{job.node}-{header.node}"
        header = replace(header, run_id=f"{job.number:012x}", name=name, project=project, user=user)
        header = replace(header, time=header.time + shift, run_started=job.start, tags=tags)
        meters = tuple(replace(meter, id=f"{meter.id}-{place}") for meter in end.meters)
        body = [replace(record, time=record.time + shift) for record in body[len(meters) :]]
        now = end.time + shift
        end = replace(end, time=now, header=header, meters=meters, machine=place)
        end = replace(end, reading=replace(end.reading, time=now))
        end = replace(end, job=end.job and replace(end.job, time=now))
        body += [records.MeterAdded(time=header.time, meter=meter) for meter in meters]
        body += losses(header, end, rng) if header.lead else ()
        body.sort(key=lambda record: record.time)
        if job.is_killed:
            end = replace(end, status="running")
        path = layout.node_file(run_dir, header.attempt, header.node, layout.LEDGER_SUFFIX)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(map(encode_line, [header, *body, *[end] * (not job.is_killed)])))
        path.with_suffix(layout.LATEST_SUFFIX).write_bytes(encode_line(end))
        joules += PUE * sum(end.reading.joules) * (not job.is_extra)
    if not job.is_killed:
        load_ended_run(run_dir)  # as its agent does
    if job.number % 100 == 99:
        shutil.copytree(run_dir, root / "backup" / name)
    return joules


def write_lab(root: Path, count: int) -> float:
    with multiprocessing.Pool() as pool:
        return sum(pool.starmap(write_job, [(root, job) for job in schedule(count)], 50))


def measure(label: str, cache: Path, *arguments: object) -> None:
    """Memory is the peak of all processes' resident sets together, so shared pages count twice."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    began, before, peak = time.monotonic(), psutil.Process().cpu_times(), 0
    command = [sys.executable, "-m", "greentrain", "compare", *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    cpu = sum(psutil.Process().cpu_times()[2:4]) - sum(before[2:4])
    print(f"  {label}: {time.monotonic() - began:.1f} s, {cpu:.1f} s of CPU, {peak / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="write the runs here, and leave them")
    parser.add_argument("--from-ledgers", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, out = (options.keep or Path(scratch)) / f"{options.runs} runs", Path(scratch)
        truth = root / "true_joules.txt"
        if not truth.exists():
            truth.write_text(repr(write_lab(root, options.runs)))
        size = sum(path.stat().st_size for path in root.rglob("*.jsonl"))
        print(f"{options.runs:,} runs, {size / 1e9:.2f} GB of ledgers")
        measure("table", out / "cache", root)
        measure("table again", out / "cache", root)
        measure("page by user", out / "page", root, "--by", "user", "-o", out / "page.html")
        print(f"  the page has {(out / 'page.html').stat().st_size / 1e6:.2f} MB")
        measure("JSON by tag", out / "json", root, "--by", "tag:sweep", "-o", out / "all.json")
        measure("one month", out / "month", root, "--since", "2024-03", "--until", "2024-03")
        total = json.loads((out / "all.json").read_text())["total"]["facility_joules"]
        print(f"  energy: {total / float(truth.read_text()) - 1:+.1e} from the truth")
        if options.from_ledgers:
            measure("priced again, from the ledgers", out / "priced", root, "--pue", "1.1")


if __name__ == "__main__":
    main()
