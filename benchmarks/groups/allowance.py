"""What a reservation and `greentrain allowance show` take in a busy allowance with a long past.

    python -m benchmarks.groups.allowance [--live 1000] [--finished 0 10000 100000] [--in FOLDER]

Finished runs are booked by the real code in memory, over a year, and each gets its file. The live
runs then reserve through the folder, as if on other nodes. Renewals are timed alone, and then from
several processes at once, at the pace that the allowance asks for and at four times that. With
--in, the allowance is made in FOLDER, such as one on your shared file system.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from greentrain.allowance import account, files, layout
from greentrain.allowance.account import Account
from greentrain.allowance.books import Books
from greentrain.allowance.log import SEGMENT_ENTRIES, prepare_segment
from greentrain.allowance.records import Claim, vector
from greentrain.allowance.run_index import add_run
from greentrain.allowance.status import create, read_status
from greentrain.allowance.types import Holder, Need, Terms
from greentrain.core.energy import Usage
from greentrain.core.units import DAY
from greentrain.settings.goal import parse_budgets

TERMS = Terms(budget=parse_budgets("100 GWh; 1e8 GPU-hours"))
PROCESSES = 8
BUSY_SECONDS = 15.0


def usage(seconds: float) -> Usage:
    """Of a node of 8 GPUs."""
    return Usage(3141.59 * seconds, 0.3141 * seconds, seconds, 8 * seconds, 1.047e-4 * seconds)


def holder(number: int) -> Holder:
    user, name = f"user{number % 40}", f"sweep-{number // 100}-trial-{number % 100}"
    return Holder(
        id=f"{number:032x}",
        run_id=f"20270101-120000-{number:08x}",
        name=name,
        user=user,
        project=f"project{number % 120}",
        run_dir=f"/scratch/{user}/greentrain-runs/{name}",
    )


def renew(one: Account, seconds: float) -> tuple[float, float, float]:
    """Its time, its CPU time, and the time until the next."""
    need = Need(spent=usage(seconds), per_second=usage(1), least=usage(9), to_finish=usage(36_000))
    began, cpu = time.perf_counter(), time.process_time()
    given = one.renew(need)
    assert not given.is_last and not given.problems, given
    return time.perf_counter() - began, time.process_time() - cpu, given.renew_seconds


def add_past(folder: Path, runs: int) -> None:
    books, now = Books(segment=0), time.time()
    with patch("os.fsync"):
        for number in range(runs):
            spent, ended = vector(usage(3600)), now - 365 * DAY * (1 - number / runs)
            who = holder(10**6 + number)
            claim = Claim(
                holder=who, version=9, time=ended, spent=spent, limit=spent, status="completed"
            )
            books.apply(claim, TERMS)
            add_run(folder, who.run_dir)
            if number % SEGMENT_ENTRIES == 0:
                books.trim(ended)
    log = folder / layout.LOG
    files.remove(layout.segment(folder, 0))
    files.rename(prepare_segment(log, books, log.stat()), layout.segment(folder, 0))


def at_once(accounts: list[Account], per_second: float, seconds: float) -> list[float]:
    """Renewals at random times, from several processes."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work(part: int) -> None:
        rng, times, due = random.Random(part), [], time.monotonic()
        end = due + BUSY_SECONDS
        for one in accounts[part::PROCESSES]:
            if (due := due + rng.expovariate(per_second / PROCESSES)) > end:
                break
            time.sleep(max(0.0, due - time.monotonic()))
            times.append(renew(one, seconds)[0])
        results.put(times)

    workers = [context.Process(target=work, args=(part,)) for part in range(PROCESSES)]
    for worker in workers:
        worker.start()
    times = [one for _ in workers for one in results.get()]
    for worker in workers:
        worker.join()
    return times


def show(folder: Path) -> tuple[float, float]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, before = time.perf_counter(), cpu()
    command = [sys.executable, "-m", "greentrain", "allowance", "show", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, cpu() - before


def spread(times: list[float]) -> str:
    high = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return f"{1e3 * statistics.median(times):.0f} ms, {1e3 * high:.0f} ms"


def measure(folder: Path, live: int, finished: int) -> str:
    create(folder, TERMS)
    add_past(folder, finished)
    with patch.object(account, "machine_id", lambda: "another node"):
        accounts = [Account(folder, holder(number)) for number in range(live)]
    for one in accounts:
        renew(one, 0)
    alone, cpu, pauses = zip(*(renew(one, 100) for one in accounts), strict=True)
    pace = live / statistics.median(pauses)
    asked, hurried = at_once(accounts, pace, 200), at_once(accounts[::-1], 4 * pace, 300)
    shown = [statistics.median(row) for row in zip(*(show(folder) for _ in range(3)), strict=True)]
    status = read_status(folder)
    assert len(status.live) + len(status.silent) == live
    assert status.spent.node_seconds >= finished * 3600 + live * 100
    size = max(path.stat().st_size for path in folder.glob(f"{layout.LOG}/*/{layout.BOOKS}"))
    return (
        f"| {finished:,} | {spread(list(alone))} (CPU {spread(list(cpu))}) "
        f"| {spread(asked)} ({pace:.0f}/s) | {spread(hurried)} "
        f"| {shown[0]:.2f} s (CPU {shown[1]:.2f} s) | {size / 1e3:.0f} kB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--live", type=int, default=1000)
    parser.add_argument("--finished", type=int, nargs="+", default=[0, 10_000, 100_000])
    parser.add_argument("--in", dest="within", type=Path)
    given = parser.parse_args()
    print(f"{given.live:,} live runs. Reservations are a median and a 99th percentile.\n")
    print("| Finished runs | Alone | At the pace asked for | At four times that | `show` | Books |")
    print("|---|---|---|---|---|---|")
    for finished in given.finished:
        with tempfile.TemporaryDirectory(dir=given.within) as name:
            print(measure(Path(name) / "lab", given.live, finished), flush=True)


if __name__ == "__main__":
    main()
