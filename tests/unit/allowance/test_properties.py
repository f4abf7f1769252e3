"""Seeded crowds of runs, with stale caches, skewed clocks, stalls, kills and a month's turn."""

import os
import random

import pytest

from greentrain.allowance.log import Log
from greentrain.allowance.status import read_status
from greentrain.allowance.terms import read_terms
from greentrain.core.units import DAY
from tests.unit.allowance.cluster import Cluster
from tests.unit.allowance.made_up import FEBRUARY, allowance

SEEDS = range(3 * int(os.environ.get("FUZZ_ROUNDS", "1")))
BUDGET = 150_000.0
SLOW_NETWORK = {"overtaking": 0.1, "cached listing": 0.5, "retransmission": 0.1}
TROUBLE = {
    **SLOW_NETWORK,
    "stall": 0.004,
    "kill": 0.0004,
    "outage": 0.0005,
    "replaced agent": 0.05,
    "private ledger": 0.6,
}


def crowd(monkeypatch, tmp_path, seed, chances, per_month=False, runs=16, skew=300.0):
    """They want about twice the budget, and arrive around the start of February."""
    rng = random.Random(seed)
    folder = allowance(tmp_path / "lab", f"{BUDGET:.0f} J", per_month=per_month)
    skews = {f"node-{number}": rng.uniform(-skew, skew) for number in range(3)}
    cluster = Cluster(monkeypatch, folder, seed, FEBRUARY - 600, skews, chances)
    for _ in range(runs):
        cluster.add(
            start=rng.uniform(0, 1200),
            work=rng.uniform(0.5, 3.5 + 2 * per_month) * BUDGET / runs,
            watts=rng.uniform(50, 400),
            machine=rng.choice(list(skews)),
            tells_work=rng.random() < 0.7,
        )
    for machine in skews if "kill" in chances else ():  # these run into their time limits
        seconds = rng.uniform(10, 100)
        cluster.add(start=0, work=2 * BUDGET, watts=50, machine=machine, seconds=seconds)
    return cluster


def books_of(cluster):
    return Log(cluster.folder, read_terms(cluster.folder)[0]).books


def with_all_ledgers(cluster):
    """As the allowance stands once the private ones can be read."""
    for run_dir in list(cluster.folder.parent.glob("private/*")):
        run_dir.rename(cluster.folder.parent / run_dir.name)
    return read_status(cluster.folder, lambda: cluster.now)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_more_is_ever_handed_out_than_there_is(monkeypatch, tmp_path, seed):
    cluster = crowd(monkeypatch, tmp_path, seed, TROUBLE)

    def check():
        granted = sum(run.spent if run.outcome else run.limit for run in cluster.runs)
        assert granted <= BUDGET + 1e-3

    cluster.check = check
    cluster.play()
    cluster.chances = SLOW_NETWORK
    for _ in range(2):  # they take all that has come back
        cluster.add(start=2 * DAY, work=BUDGET, watts=400, machine="node-0")
    cluster.play()

    assert cluster.problems == set()
    events = ("stall", "stale miss", "retransmission", "private ledger", "time limit")
    assert all(cluster.counts[event] for event in events)
    status = read_status(cluster.folder, lambda: cluster.now)
    truth, spent = sum(cluster.truth.values()), status.spent.joules
    assert (status.silent, status.reserved.joules) == ((), 0)
    assert 0.5 * BUDGET < truth <= spent + 1e-3 <= BUDGET + 2e-3
    assert spent - status.estimated.joules <= truth + 1e-3
    claims = books_of(cluster).claims
    for run in cluster.runs:
        if claim := claims.get(run.name):
            assert claim.spent[0] - 1e-6 <= run.spent <= claim.limit[0] + 1e-6
    assert spent == pytest.approx(sum(claim.limit[0] for claim in claims.values()))

    status = with_all_ledgers(cluster)
    unrecorded = sum(run.watts for run in cluster.runs if run.outcome == "killed")
    assert status.spent.joules - status.estimated.joules == pytest.approx(truth)
    assert status.estimated.joules <= unrecorded + 1e-3


@pytest.mark.parametrize("seed", SEEDS)
def test_each_month_keeps_its_own_budget_whatever_the_clocks_say(monkeypatch, tmp_path, seed):
    cluster = crowd(monkeypatch, tmp_path, seed, TROUBLE, per_month=True)

    cluster.play()

    books = books_of(cluster)
    booked = {month: books.total(month)[0] for month in books.spent}
    assert sorted(booked) == ["2027-01", "2027-02"]
    assert max(booked.values()) <= BUDGET + 1e-3
    charged = (c.spent if c.status == "running" else c.limit for c in books.claims.values())
    assert sum(booked.values()) == pytest.approx(sum(row[0] for row in charged))
    # What a stalled run spent between two renewals is split by time, so a part can be misdated.
    assert max(cluster.truth.values()) <= 1.05 * BUDGET


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crowd_uses_nearly_all_and_the_earliest_finish(monkeypatch, tmp_path, seed):
    cluster = crowd(monkeypatch, tmp_path, seed, SLOW_NETWORK, skew=20.0, runs=0)
    cluster.patience = 3
    for number in range(12):
        cluster.add(start=20 * number, work=BUDGET / 4.5, watts=100, machine=f"node-{number % 3}")
    cluster.add(start=0, work=2 * BUDGET, watts=100, machine="node-0")

    cluster.play()

    assert 0.95 * BUDGET <= sum(cluster.truth.values()) <= BUDGET + 1e-3
    assert [run.outcome for run in cluster.runs[:3]] == ["completed"] * 3
    assert read_status(cluster.folder).spent.joules == pytest.approx(sum(cluster.truth.values()))
