import math
import os

import pytest

from greentrain.agent.ipc.marks import MARK, SLOTS, Mark, create_ring
from greentrain.agent.measuring.mark_reader import MarkReader
from greentrain.agent.measuring.timeline import Timeline
from greentrain.control.types import PhaseCost, StepMark
from greentrain.core.energy import Energy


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
    assert (timeline.mark.seconds, timeline.mark.joules) == pytest.approx((2.25, 225))


def test_a_phase_in_which_steps_end_is_training():
    timeline = Timeline(0.0, 0.0, Energy(0.0), {})
    timeline.add(2.0, Energy(200.0), [Mark(0, 0.5, 0, b"pretrain"), Mark(1, 2.0, 0, b"pretrain")])

    assert (timeline.mark.joules, timeline.overheads) == (200, {})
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
            MARK.pack_into(ring, n % SLOTS * MARK.size, n, n, 0.0, 2.0 * n, 0.5 * n, b"", n)

    write(1, 3)
    assert [mark.step for mark in reader.read(0.0)] == [1, 2, 3]
    assert reader.read(0.0) == []
    write(4, 5 * SLOTS)
    assert reader.read(0.0)[-1] == Mark(5 * SLOTS, 0.0, 10.0 * SLOTS, b"", 2.5 * SLOTS)


def test_the_controller_is_told_only_the_joules_in_scope():
    timeline = Timeline(0.0, 0.0, Energy(0.0, 0.0), {}, "facility", pue=1.5)
    timeline.add(4.0, Energy(400.0, 40.0), [Mark(1, 3.0, 7), Mark(1, 3.0, 7, b"eval")])

    assert timeline.mark == StepMark(1, 7, 3.0, 1.5 * 330)
    assert timeline.overheads == {"eval": PhaseCost(1, 1.0, 1.5 * 110)}
    assert timeline.overhead_phase == "eval"
