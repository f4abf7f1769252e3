"""The agreement protocol over a real store, for as many verdicts as a long job has."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore

from greentrain.training.agreement import verdicts
from tests.unit.training.test_agreement import join, lead_update

BUDGET = {"last_step": 10**6}  # without one, verdicts would grow longer than a step


def test_ten_thousand_verdicts_down_a_pipeline_with_changing_orders(monkeypatch):
    server = TCPStore("127.0.0.1", 0, is_master=True)
    monkeypatch.setattr(verdicts, "LATE_VERDICT_SECONDS", 60)  # a busy machine is not a lost store
    ranks = [
        join(TCPStore("127.0.0.1", server.port), rank, lead_update(**BUDGET)) for rank in range(3)
    ]
    # A stage may run up to eight steps ahead of the next, and never ahead of the one before it.
    may_run = [threading.Semaphore(8), threading.Semaphore(0), threading.Semaphore(0)]
    key_counts = []

    def stage(rank):
        (relay, follower), generator, seen = ranks[rank], random.Random(rank), []
        follower.advance(0)
        for step in range(1, 10_001):
            assert may_run[rank].acquire(timeout=60)
            if generator.random() < 0.05:
                time.sleep(generator.random() / 500)
            if rank == 0:
                slowest = min(other.newest.index for other, _ in ranks)
                relay.carry(lead_update(slowest, precision=str(generator.random()), **BUDGET))
            follower.advance(step)
            seen.append(follower.verdict)
            may_run[(rank + 1) % 3].release()
            if rank == 0 and step % 1000 == 0:
                key_counts.append(server.num_keys())
        return seen

    with ThreadPoolExecutor(3) as pool:
        first, second, third = pool.map(stage, range(3))
    for relay, _ in ranks:
        relay.close(10)

    assert first == second == third
    assert first[-1].index == 10_000
    assert len({verdict.precision for verdict in first}) > 1000
    assert max(key_counts) < 50
