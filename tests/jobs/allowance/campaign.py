"""Crowds of real runs on one allowance, held against what their stand-in GPUs truly drew.

    tests/offline python -m tests.jobs.allowance.campaign [--seeds 0-49] [--runs 32]

Each run is a process with a Monitor, an agent and a GPU of its own. They start at random times,
want several times the allowance, and half are killed or stalled. As in a queue of jobs, more are
started afterwards, until one is refused. A run's true energy counts from the start of its Monitor
to the end of its last checkpoint, or to its death.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from greentrain.allowance.status import create, read_status
from greentrain.allowance.types import Terms
from greentrain.core.processes import is_running
from greentrain.core.units import Amount
from tests.jobs.allowance.trainer import IDLE_WATTS, STEP_SECONDS
from tests.jobs.harness.jobs import ENV, busy_gpus, snapshots
from tests.jobs.programs.rank import LOAD_WATTS
from tests.tools import wait_until

SECONDS_PER_RUN = 12.0  # of training, that the allowance holds
ARRIVAL_SECONDS = 4.0
LOWEST_CAP_WATTS = 250.0  # a run that is paced lower would make each seed last much longer
UNRECORDED_JOULES = 3 * LOAD_WATTS  # by which a killed run's ledger may lag on a busy machine
LEAST_USED = 0.95
# A run's work, in equal parts of the allowance, and whether its Monitor is told of it. If many more
# told, their earmarks would keep the later runs from starting at all.
KINDS = [((0.3, 1.5), True)] * 3 + [((0.5, 5.0), False)] * 6 + [((40.0, 50.0), True)]
FAULTS = [(deed, target) for deed in ("kill", "stall") for target in ("both", "rank", "agent")]


@dataclass
class Plan:
    delay: float
    steps: int
    tells_total: bool
    fault: tuple[str, str] | None = None
    fault_after: float = 0.0  # seconds of training
    stall_seconds: float = 0.0


@dataclass
class Outcome:
    ending: str
    joules: float = 0.0
    fault: str | None = None  # that did strike


def plans(seed, runs):
    rng = random.Random(seed)
    faults = [FAULTS[number % len(FAULTS)] for number in range(runs // 2)]
    faults += [None] * (runs - len(faults))
    rng.shuffle(faults)
    return [
        Plan(
            delay=rng.uniform(0, ARRIVAL_SECONDS),
            steps=round(rng.uniform(*work) * SECONDS_PER_RUN / STEP_SECONDS),
            tells_total=tells_total,
            fault=fault,
            fault_after=rng.uniform(0, 0.5 * SECONDS_PER_RUN),
            stall_seconds=rng.uniform(0.5, 5.0),
        )
        for fault, (work, tells_total) in zip(faults, rng.choices(KINDS, k=runs), strict=True)
    ]


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def strike(plan, folder, process, gpus):
    """Returns whether the run was still training."""
    wait_until(lambda: snapshots(folder / "run") or process.poll() is not None, "a ledger", 120)
    with suppress(subprocess.TimeoutExpired):
        process.wait(plan.fault_after)
    if process.poll() is not None or (folder / "end").exists():
        return False
    deed, target = plan.fault
    agent = snapshots(folder / "run")[0].pid
    pids = {"both": [process.pid, agent], "rank": [process.pid], "agent": [agent]}[target]
    if deed == "kill":
        send(pids, signal.SIGKILL)
    else:
        if target != "agent":
            gpus.set_load(0, IDLE_WATTS)
        send(pids, signal.SIGSTOP)
        time.sleep(plan.stall_seconds)
        send(pids, signal.SIGCONT)
    return True


def play(folder, gpus, plan):
    gpus.set_load(0, IDLE_WATTS)
    gpus.configure(0, lowest_cap=LOWEST_CAP_WATTS)
    time.sleep(plan.delay)
    leases = {"GREENTRAIN_LEASE_DIR": str(folder / "leases")}
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.jobs.allowance.trainer", json.dumps(asdict(plan))],
            env={**os.environ, **ENV, **gpus.env, **leases},
            cwd=folder,
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: (folder / "start").exists() or process.poll() is not None, "start", 120)
        struck = plan.fault and strike(plan, folder, process, gpus)
        process.wait(150)
        at_death = gpus.true_joules()[0]
        gpus.set_load(0, 0.0)
    finally:
        process.kill()
    for snapshot in snapshots(folder / "run"):
        wait_until(lambda pid=snapshot.pid: not is_running(pid), "the agent to exit")

    def read(name, otherwise):
        return json.loads((folder / name).read_text()) if (folder / name).exists() else otherwise

    assert process.returncode in (0, -signal.SIGKILL), (folder / "output").read_text()
    ending, at_end = read("end", ("killed", at_death))
    return Outcome(ending, at_end - read("start", at_end), " ".join(plan.fault) if struck else None)


def run_seed(root, seed, runs):
    """The allowance, its books at the end, and each run's outcome."""
    budget, lab = runs * SECONDS_PER_RUN * LOAD_WATTS, root / "lab"
    create(lab, Terms(budget=(Amount("joules", budget),), scope="gpu"))
    outcomes, wave = [], plans(seed, runs)
    while wave:
        folders = {n: root / f"job-{n}" for n in range(len(outcomes), len(outcomes) + len(wave))}
        nodes = [busy_gpus(one, 1, node=n, settable=n % 4 == 0) for n, one in folders.items()]
        with ThreadPoolExecutor(len(wave)) as pool:
            outcomes += pool.map(play, folders.values(), nodes, wave)
        was_held = read_status(lab).silent
        wait_until(lambda: not read_status(lab).reserved.joules, "all slices to come back")
        if not was_held and all(one.ending == "refused" for one in outcomes[-len(wave) :]):
            break
        left = budget - read_status(lab).spent.joules
        count = max(1, int(left / (SECONDS_PER_RUN * LOAD_WATTS)))
        wave = [Plan(delay=0.0, steps=10**9, tells_total=False)] * count
    return budget, read_status(lab), outcomes


def broken_promises(budget, status, outcomes):
    drawn = sum(one.joules for one in outcomes)
    killed = sum(one.ending == "killed" for one in outcomes)
    checks = {
        "overspent": drawn > budget,
        "underused": drawn < LEAST_USED * budget,
        "the books lack energy": status.spent.joules < drawn - killed * UNRECORDED_JOULES,
        "problems were reported": status.problems,
    }
    return [name for name, is_broken in checks.items() if is_broken]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", default="0-49", help="such as 7 or 0-49")
    parser.add_argument("--runs", type=int, default=32)
    parser.add_argument("--keep", type=Path, help="a folder in which each seed's files stay")
    given = parser.parse_args()
    first, _, last = given.seeds.partition("-")
    shares, failures = [], 0
    for seed in range(int(first), int(last or first) + 1):
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="greentrain-allowance-") as name:
            root = given.keep.absolute() / str(seed) if given.keep else Path(name)
            budget, status, outcomes = run_seed(root, seed, given.runs)
        shares.append(sum(one.joules for one in outcomes) / budget)
        broken = broken_promises(budget, status, outcomes)
        failures += bool(broken)
        endings = sorted(one.ending for one in outcomes)
        print(
            f"seed {seed}: drew {shares[-1]:.2%}, booked {status.spent.joules / budget:.2%},",
            *(f"{endings.count(ending)} {ending}," for ending in dict.fromkeys(endings)),
            f"{sum(one.fault is not None for one in outcomes)} faults,",
            f"{time.monotonic() - began:.0f} s: {', '.join(broken) or 'ok'}",
            flush=True,
        )
    print(f"{failures} of {len(shares)} failed; they drew {min(shares):.2%} to {max(shares):.2%}")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
