"""From ranks' samples to the ledger's records, through real rings and on a made-up clock."""

import math
import os
import sys
from types import SimpleNamespace

import pytest
from pytest import approx

from greentrain.agent.ipc.marks import create_ring
from greentrain.agent.ipc.protocol import Loaded, NodeReport
from greentrain.agent.lead.loss_log import LossLog
from greentrain.agent.measuring.mark_reader import MarkReader
from greentrain.agent.measuring.node_losses import NodeLosses
from greentrain.ledger.loss_smoothing import median_at
from greentrain.training import losses
from greentrain.training.counters import Counters
from tests.unit.ledger.test_ledger import header


class Rank:
    def __init__(self):
        descriptor, ring = create_ring()
        self.marks, self.counters = MarkReader(os.dup(descriptor)), Counters()
        os.close(descriptor)
        self.counters.reset(ring)
        self.sampler = losses.LossSampler(self.counters)

    def reach(self, step, loss):
        self.counters.steps = step
        if loss is not None and step >= self.counters.next_loss:
            self.sampler.take(loss, held_out=False)


class Job:
    def __init__(self, monkeypatch, *ranks_by_node):
        self.now, self.records, self.header = 0.0, [], header(lead=True)
        monkeypatch.setattr(losses, "monotonic", lambda: self.now)
        self.log = LossLog(self.header, self.records.append, None)
        self.nodes = [
            (NodeLosses(0.0, -math.inf), SimpleNamespace(all=[Rank() for _ in range(count)]))
            for count in ranks_by_node
        ]
        self.ranks = [rank for _, ranks in self.nodes for rank in ranks.all]

    def tick(self, final=False, heard=True):
        time = self.header.time + self.now
        for index, (node, ranks) in enumerate(self.nodes):
            node.read(ranks, self.now, final)
            if heard or not index:
                report = NodeReport(node=str(index), losses=node.recent)
                self.log.hear(report, self.header.time, time)
        self.log.finish(time) if final else self.log.write_due(time, len(self.nodes))

    def train(self, steps, seconds, loss_of, ticks_every=1):
        for step in steps:
            self.now += seconds
            for index, rank in enumerate(self.ranks):
                rank.reach(step, loss_of(index, step))
            if step % ticks_every == 0:
                self.tick(heard=step // ticks_every % 5 == 0)


def test_the_mean_is_over_ranks_that_have_a_loss_though_most_reports_are_missed(monkeypatch):
    job = Job(monkeypatch, 2, 2, 2)
    offsets = {2: 0.0, 4: 3.0, 5: 6.0}  # no rank of the lead's node, and one of the next
    job.train(
        range(1, 61), 1.0, lambda rank, step: offsets[rank] + step if rank in offsets else None
    )
    assert job.log.training == approx(63, abs=2)
    job.tick(final=True)
    assert [(r.step, r.mean, r.count) for r in job.records] == [(n, n + 3, 3) for n in range(1, 61)]
    assert job.records[9].step_time == job.header.time + 10


def test_a_resumed_runs_last_loss_is_smoothed_as_the_report_does_it(monkeypatch):
    job = Job(monkeypatch, 1)
    job.log.adopt(Loaded(200))
    job.train(range(1, 41), 1.0, lambda _, step: -200.0 - step)
    job.tick(final=True)
    whole = [-float(step) for step in range(1, 241)]
    assert job.log.training == median_at(whole, 239, 240) == -232


def test_values_that_are_not_finite_are_counted_and_spoil_no_other(monkeypatch):
    job = Job(monkeypatch, 2)
    values = {1: (1.0, math.nan), 2: (math.inf, -1e300), 3: (2.0, 4.0)}
    job.train(values, 1.0, lambda rank, step: values[step][rank])
    job.tick(final=True)
    assert [(r.mean, r.not_finite) for r in job.records] == [(1, 1), (None, 2), (3, 0)]
    assert job.log.not_finite == 3


def test_quick_steps_are_sampled_and_the_records_leave_no_gap(monkeypatch):
    job = Job(monkeypatch, 1)
    job.train(range(1, 50_001), 0.001, lambda rank, step: float(step), ticks_every=1000)
    job.tick(final=True)
    assert [record.step for record in job.records[:256]] == list(range(1, 257))
    assert sum(record.count for record in job.records) < 2500
    assert len(job.records) < 1300
    assert all(record.mean == approx(record.step, rel=0.01) for record in job.records)
    assert job.records[-1].step > 49_800


def test_a_day_late_in_a_long_run_takes_a_record_every_five_minutes(monkeypatch):
    job = Job(monkeypatch, 1)
    job.now, first = 299 * 86400.0, 299 * 8640
    job.train(range(first + 1, first + 8641), 10.0, lambda rank, step: 2.0)
    assert len(job.records) == approx(288, rel=0.1)  # a window closes at the tick after its time
    assert sum(record.count for record in job.records) > 8600  # of every step
    assert len(job.nodes[0][0].recent) <= 2


def test_a_checkpoint_loaded_in_mid_run_renumbers_only_the_steps_after_it(monkeypatch):
    job = Job(monkeypatch, 1, 1)
    job.train(range(1, 6), 0.1, lambda rank, step: 1.0)
    job.log.adopt(Loaded(steps=2, at_step=5))
    job.train(range(6, 9), 0.1, lambda rank, step: 1.0)
    job.tick(final=True)
    assert [record.step for record in job.records] == [1, 2, 3, 4, 5, 3, 4, 5]


class OnGpu:
    """A tensor whose value cannot be read, only copied."""

    device = SimpleNamespace(type="fake", index=0)

    def __init__(self, value):
        self.to = lambda place, non_blocking: value if non_blocking else pytest.fail("it waited")
        self.detach = self.float = self.mean = lambda: self
        self.numel = lambda: 1


def test_a_loss_on_a_gpu_is_never_waited_for_nor_touched_during_a_capture(monkeypatch):
    gpu = SimpleNamespace(reached=0, queued=0, capturing=False)

    class Event:
        def record(self, stream):
            assert not gpu.capturing
            self.place = gpu.queued = gpu.queued + 1

        def query(self):
            assert not gpu.capturing
            return self.place <= gpu.reached

    backend = SimpleNamespace(Event=Event, current_stream=id, current_device=int)
    backend.is_current_stream_capturing = lambda: gpu.capturing
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(fake=backend))
    rank = Rank()
    for step in range(1, 6):
        gpu.capturing = step == 4
        rank.reach(step, OnGpu(step / 2))
    assert (rank.marks.read_losses(), rank.sampler.newest) == ([], None)
    gpu.reached = 2
    rank.sampler.pass_on()
    assert [(row.step, row.value) for row in rank.marks.read_losses()] == [(1, 0.5), (2, 1.0)]
    gpu.reached = 4
    rank.sampler.pass_on()
    assert [row.step for row in rank.marks.read_losses()] == [3, 5]
