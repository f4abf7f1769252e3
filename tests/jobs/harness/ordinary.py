"""Seeded ordinary jobs on real processes: python -m tests.jobs.harness.ordinary [FIRST] END."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tests.jobs.harness.jobs import Job, busy_gpus
from tests.jobs.programs.ordinary_rank import IDLE_WATTS
from tests.jobs.programs.rank import LOAD_WATTS
from tests.simulated.ordinary import EVAL_DRAW, SAVE_DRAW, judge, ordinary_job, summarise

AT_ONCE = 4


def ranks_of(job):
    return 1 if job.shards[0] == job.shards[1] else 2


def needed_joules(job):
    """With nothing changed. A stall counts in full, though a queue may hide it."""
    joules = 0.0
    for batches in job.shards[: ranks_of(job)]:
        for number in range(1, job.steps + 1):
            seconds, watts = job.step_seconds * job.size(number), LOAD_WATTS
            busy = seconds * watts
            for every, more, draw in (
                (job.eval_every, job.eval_seconds, EVAL_DRAW),
                (job.save_every, job.save_seconds, SAVE_DRAW),
            ):
                if every and number % every == 0 and number < job.steps:
                    seconds, busy = seconds + more, busy + more * draw * watts
            has_data = (number - 1) % job.shards[0] < batches
            joules += busy if has_data else seconds * IDLE_WATTS
            joules += job.wait_seconds(number) * IDLE_WATTS
        joules += job.save_seconds * SAVE_DRAW * LOAD_WATTS
    return joules


def start(start_job, folder, job, **settings):
    """The process, its GPUs and the budget."""
    gpus = busy_gpus(folder, ranks_of(job), settable=job.can_cap)
    for index in range(ranks_of(job)):
        gpus.set_load(index, IDLE_WATTS)
    budget = job.budget_ratio * needed_joules(job)
    given = {"budget": f"{budget} J", "total_steps": job.steps if job.tells_total else None}
    settings = {name: value for name, value in (given | settings).items() if value is not None}
    program = ("tests.jobs.programs.ordinary_rank", {"job": asdict(job)})
    process = start_job(ranks=ranks_of(job), gpus=gpus, program=program, scope="gpu", **settings)
    return process, gpus, budget


def judged(job, process, budget):
    """The judgement, and the share of the budget that the GPUs really used."""
    results = process.succeed()
    assert len({(result["steps"], result["stopped"]) for result in results}) == 1, results
    steps, used = results[0]["steps"], max(result["joules"] for result in results) / budget
    told = any(
        "about to be crossed" in text and joules <= budget
        for text, joules in results[0]["warnings"]
    )
    stalled_after = [stall["step"] for stall in process.report()["stalls"]]
    return judge(job, steps, used, told, stalled_after), used


def run_seed(seed):
    job = ordinary_job(seed, seconds=(12, 30), steps=(150, 1000))
    with tempfile.TemporaryDirectory(prefix="greentrain-ordinary-") as name:
        folder = Path(name)
        leases = {"GREENTRAIN_LEASE_DIR": str(folder / "leases")}
        start_job = partial(Job, folder / "job", rank_env=dict.fromkeys(range(2), leases))
        process, _, budget = start(start_job, folder, job)
        return seed, *judged(job, process, budget)


if __name__ == "__main__":
    with ThreadPoolExecutor(AT_ONCE) as pool:
        sys.exit(summarise(pool.map(run_seed, range(*map(int, sys.argv[1:])))) > 0)
