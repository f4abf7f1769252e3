import math
import os

import pytest

from greentrain.agent.ipc.marks import MARK, SLOTS, Mark, create_ring
from greentrain.agent.ipc.protocol import NodeMark, NodeReport
from greentrain.agent.lead.job_totals import JobTotals
from greentrain.agent.measuring.mark_reader import MarkReader
from greentrain.agent.measuring.meter_totals import MeterTotals
from greentrain.agent.measuring.timeline import Timeline
from greentrain.core.energy import Energy, Meter, MeterState
from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import Reading, Snapshot
from tests.unit.ledger.test_ledger import header


def ticking(seconds):
    """300 W on a counter that moves every 100 ms."""
    return Energy(300 * math.floor(seconds * 10 + 1e-9) / 10)


def test_no_step_reads_zero_on_a_slow_counter():
    timeline, step_joules = Timeline(0.0, 0.0, Energy(0.0), {}), {}
    for step in range(1, 501):
        now = step * 0.02
        timeline.add(now, ticking(now), [Mark(step, now - 0.005)])
        if timeline.step_energy:
            step_joules[timeline.mark.step] = timeline.step_energy.gpu_joules

    assert len(step_joules) == 100
    assert list(step_joules.values()) == pytest.approx([6.0] * 100)


def test_phases_and_training_add_up_to_the_total():
    marks = [
        Mark(1, 1.0),
        Mark(1, 1.25, 0, b"eval"),
        Mark(1, 3.0, 0, b"checkpoint"),
        Mark(1, 3.5, 0, b"eval"),
        Mark(1, 4.0),
        Mark(2, 5.0),
    ]
    timeline = Timeline(0.0, 0.0, Energy(0.0, 0.0), {})
    for now in (0.7, 1.4, 2.1, 4.2, 5.0):
        timeline.add(now, Energy(100 * now, 10 * now), marks)
        marks = []

    evaluation, checkpoint = timeline.phases["eval"], timeline.phases["checkpoint"]
    assert (evaluation.seconds, evaluation.energy.gpu_joules) == pytest.approx((2.25, 225))
    assert (checkpoint.count, checkpoint.energy.host_joules) == pytest.approx((1, 5))
    assert (timeline.mark.seconds, timeline.mark.energy.gpu_joules) == pytest.approx((2.25, 225))


def test_a_phase_in_which_steps_end_is_training():
    timeline = Timeline(0.0, 0.0, Energy(0.0), {})
    timeline.add(2.0, Energy(200.0), [Mark(0, 0.5, 0, b"pretrain"), Mark(1, 2.0, 0, b"pretrain")])

    assert (timeline.mark.energy.gpu_joules, timeline.overheads) == (200, {})
    assert timeline.phases["pretrain"].energy.gpu_joules == 150


def test_a_phase_in_every_step_is_a_part_of_it():
    timeline = Timeline(0.0, 0.0, Energy(0.0), {})
    for step in range(1, 6):
        marks = [Mark(step - 1, step - 1, 0, b"forward"), Mark(step - 1, step), Mark(step, step)]
        timeline.add(step, Energy(100.0 * step), marks)

    assert (timeline.step_seconds, timeline.overheads) == (1, {})
    assert timeline.phases["forward"].energy.gpu_joules == 500


def test_the_ring_gives_the_newest_marks_when_it_is_lapped():
    descriptor, ring = create_ring()
    reader = MarkReader(os.dup(descriptor))
    os.close(descriptor)

    def write(first, last):
        for n in range(first, last + 1):
            MARK.pack_into(ring, n % SLOTS * MARK.size, n, n, 0.0, 2.0 * n, b"", n)

    write(1, 3)
    assert [mark.step for mark in reader.read(0.0)] == [1, 2, 3]
    assert reader.read(0.0) == []
    write(4, 5 * SLOTS)
    assert reader.read(0.0)[-1] == Mark(5 * SLOTS, 0.0, 10.0 * SLOTS, b"")


def report(node, seconds, watts, status="running"):
    energy = Energy(watts * seconds)
    mark = NodeMark(int(seconds * 10), 0.0, seconds, energy)
    return NodeReport(node=node, status=status, seconds=seconds, energy=energy, mark=mark)


def test_nodes_are_added_at_a_step_that_all_have_reached():
    tally = JobTotals()
    tally.update(report("a", 3.0, 100), 1003.0)
    tally.update(report("b", 2.0, 200), 1002.0)

    assert (tally.mark().step, tally.mark().energy.gpu_joules) == (20, pytest.approx(600))


def test_a_silent_node_is_charged_and_not_twice_when_it_returns():
    tally = JobTotals()
    for seconds in (1.0, 2.0, 3.0):
        tally.update(report("b", seconds, 200), 1000 + seconds)
    tally.update(report("b", 3.0, 200), 1019.0)  # the store still holds its last report

    tally.charge_the_silent(1020.0, patience_seconds=5)
    assert tally.tracks["b"].silent and tally.energy.gpu_joules == pytest.approx(4000)

    tally.update(report("b", 21.0, 200, "completed"), 1021.0)
    tally.charge_the_silent(1100.0, patience_seconds=5)
    assert not tally.tracks["b"].silent and tally.energy.gpu_joules == pytest.approx(4200)


def test_a_restarts_gap_is_charged_at_the_highest_power_around_it():
    gpu = Meter("GPU-0", "A100", "gpu", "nvml")
    before = NodeLedger(header(), [gpu], [Reading(time=10, joules=[500.0])])
    book = MeterTotals(before, 12.0, {})

    for watts in (60, 300, 280, 290, 400):  # the last comes too late to say anything of the gap
        book.update([gpu], [MeterState("counter", 100.0, watts=watts)])

    assert (book.energy.gpu_joules, book.states[0].filled_joules) == (1200, 600)


def test_a_restarts_gap_is_charged_at_the_hosts_power_and_not_at_its_parts_peaks():
    meters = [Meter("cpu", "CPU", "cpu", "rapl"), Meter("rest", "Rest", "node", "estimate")]
    book = MeterTotals(
        NodeLedger(header(), meters, [Reading(time=10, joules=[0.0, 0.0])]), 12.0, {}
    )

    for cpu in (100, 400, 50):
        book.update(meters, [MeterState("estimated", 0.0, watts=w) for w in (cpu, 700 - cpu)])

    assert book.energy.host_joules == 2 * 700


def after_a_restart(before, counter_zero_joules, now=15.0):
    """Of an agent that has read 100 J, and whose predecessor read `before` 5 s earlier."""
    gpu = Meter("GPU-0", "A100", "gpu", "nvml")
    reading = Reading(time=now - 5, joules=[before.joules])
    last = Snapshot(
        time=reading.time,
        header=header(),
        status="running",
        pid=1,
        meters=(gpu,),
        states=(before,),
        reading=reading,
    )
    first = MeterState("counter", 100.0, watts=60.0, counter_zero_joules=counter_zero_joules)
    book = MeterTotals(NodeLedger(header(), [gpu], [reading], snapshot=last), now, {gpu.id: first})
    book.update([gpu], [first])
    return book


BEFORE_THE_GAP = MeterState("counter", 500.0, watts=300.0, counter_zero_joules=9000.0)


def test_a_gpus_counter_covers_the_gaps_of_two_restarts():
    first = after_a_restart(BEFORE_THE_GAP, 9800.0)
    second = after_a_restart(first.states[0], 10_150.0, now=30.0)

    assert (first.energy.gpu_joules, first.filled_gpu_joules) == (900, 0)
    assert (second.energy.gpu_joules, second.filled_gpu_joules) == (1250, 0)


@pytest.mark.parametrize(
    "counter_zero_joules", [None, 20.0, 9500.0, 90_000.0], ids=["gone", "reset", "stuck", "leapt"]
)
def test_a_counter_that_makes_no_sense_after_a_restart_leaves_the_estimate(counter_zero_joules):
    book = after_a_restart(BEFORE_THE_GAP, counter_zero_joules)
    assert (book.energy.gpu_joules, book.filled_gpu_joules) == (2100, 1500)
