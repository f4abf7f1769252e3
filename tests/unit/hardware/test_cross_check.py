"""A counter held against power, on a virtual clock."""

from itertools import pairwise

import pytest

from greentrain.hardware.metering.accumulator import Accumulator
from tests.unit.hardware.virtual import SquareWave, follow, ticking

LOADS = {
    "steady": SquareWave(300, 300, 1),
    "ripple": SquareWave(280, 350, 0.41),
    "bursts": SquareWave(60, 400, 1.3, duty=0.3),
    "evaluations": SquareWave(70, 700, 47, duty=0.8),
}
each_load = pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)


def mean_of_a_second(load):
    """As an H100 gives it, ten times a second."""
    return lambda time: load.joules(time // 0.1 * 0.1) - load.joules(time // 0.1 * 0.1 - 1)


def scaled(load, ratio, since=0.0, until=1e9):
    true = ticking(load)
    return lambda time: (
        true(time) + (ratio - 1) * (true(min(max(time, since), until)) - true(since))
    )


def run(seconds, counter, power):
    """The accumulator, the last total, and the status at each second."""
    accumulator, statuses, totals = Accumulator(0.0, 5000.0, 0.1), [], []
    for _, total in follow(accumulator, seconds, counter, power):
        statuses.append(accumulator.check.status)
        totals.append(sum(total.parts))
    assert all(later > earlier for earlier, later in pairwise(totals))
    return accumulator, total, statuses


@each_load
@pytest.mark.parametrize("lags", [False, True])
def test_a_true_counter_is_never_doubted(load, lags):
    power, samples = mean_of_a_second(load) if lags else load.watts, []
    _, total, statuses = run(1800, ticking(load), lambda time: samples.append(time) or power(time))
    assert (set(statuses), total.method) == ({"agrees"}, "counter")
    assert sum(total.parts) == pytest.approx(load.joules(1800), rel=1e-3)
    assert len(samples) < 1800 * 3  # of 16 a second, if it never rested
    assert min(later - earlier for earlier, later in pairwise(samples[:30])) >= 0.05


@pytest.mark.parametrize("period", [8.3, 21.6, 33.3])
def test_nor_is_it_doubted_for_power_that_comes_late(period):
    load = SquareWave(70, 400, period)
    _, _, statuses = run(900, ticking(load), lambda time: mean_of_a_second(load)(time - 0.3))
    assert set(statuses) == {"agrees"}


@each_load
@pytest.mark.parametrize(("ratio", "since"), [(0.57, 0), (0.57, 100), (0.85, 100)])
def test_a_low_counter_gives_way_to_power_since_it_went_wrong(load, ratio, since):
    counter = scaled(load, ratio, since)
    accumulator, total, statuses = run(600, counter, mean_of_a_second(load))
    assert total.method == "integrated"
    assert sum(total.parts) == pytest.approx(load.joules(600), rel=0.01)
    lacking = load.joules(600) - (counter(600) - counter(0))
    assert accumulator.check.disputed_joules == pytest.approx(lacking, rel=0.04)
    assert accumulator.counter_zero_at(600) is None  # or the next agent would believe it
    assert since < statuses.index("low") <= since + (5 if since == 0 else 120)


def test_bursts_that_are_sampled_as_they_come_take_longer_to_judge():
    load = LOADS["bursts"]
    _, total, statuses = run(300, scaled(load, 0.57), load.watts)
    assert statuses.index("low") <= 15
    assert sum(total.parts) == pytest.approx(load.joules(300), rel=0.01)


@each_load
def test_a_high_counter_is_kept_and_the_range_holds_the_power(load):
    counter = scaled(load, 1.5, since=100)
    accumulator, total, statuses = run(600, counter, mean_of_a_second(load))
    assert (statuses[-1], total.method) == ("high", "counter")
    assert sum(total.parts) == pytest.approx(counter(600) - counter(0), rel=1e-3)
    lowest = sum(total.parts) - accumulator.check.disputed_joules
    assert lowest == pytest.approx(load.joules(600), rel=0.02)


@each_load
def test_a_counter_that_recovers_is_believed_again(load):
    _, total, statuses = run(600, scaled(load, 0.57, until=100), mean_of_a_second(load))
    assert (statuses[99], statuses[-1], total.method) == ("low", "agrees", "counter")
    assert sum(total.parts) == pytest.approx(load.joules(600), rel=0.01)


def test_a_low_counter_stays_in_doubt_when_power_fails():
    load = LOADS["steady"]
    _, total, _ = run(100, scaled(load, 0.57), lambda time: 300 if time < 50 else None)
    assert sum(total.parts) == pytest.approx(30_000, rel=0.01)
    assert total.parts.filled == pytest.approx(15_000, rel=0.06)
