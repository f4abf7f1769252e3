import pytest

from greentrain.agent.measuring.meter_totals import MeterTotals
from greentrain.core.energy import Meter, MeterState
from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import Reading, Snapshot
from tests.unit.ledger.test_ledger import header


def test_a_restarts_gap_is_charged_at_the_highest_power_around_it():
    gpu = Meter("GPU-0", "A100", "gpu", "nvml")
    before = NodeLedger(header(), [gpu], [Reading(time=10, joules=[500.0])])
    totals = MeterTotals()
    totals.inherit(before, 12.0, [])

    for watts in (60, 300, 280, 290, 400):  # the last comes too late to say anything of the gap
        totals.update([(gpu, MeterState("counter", 100.0, watts=watts))])

    assert (totals.energy.gpu_joules, totals.states[0].filled_joules) == (1200, 600)


def test_a_restarts_gap_is_charged_at_the_hosts_power_and_not_at_its_parts_peaks():
    meters = [Meter("cpu", "CPU", "cpu", "rapl"), Meter("rest", "Rest", "node", "estimate")]
    totals = MeterTotals()
    totals.inherit(NodeLedger(header(), meters, [Reading(time=10, joules=[0.0, 0.0])]), 12.0, [])

    for cpu in (100, 400, 50):
        states = [MeterState("estimated", 0.0, watts=watts) for watts in (cpu, 700 - cpu)]
        totals.update(list(zip(meters, states, strict=True)))

    assert totals.energy.host_joules == 2 * 700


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
    totals = MeterTotals()
    totals.inherit(NodeLedger(header(), [gpu], [reading], snapshot=last), now, [(gpu, first)])
    totals.update([(gpu, first)])
    return totals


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
    totals = after_a_restart(BEFORE_THE_GAP, counter_zero_joules)
    assert (totals.energy.gpu_joules, totals.filled_gpu_joules) == (2100, 1500)
