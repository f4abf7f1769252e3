"""What the controller is told of the hours ahead."""

import pytest

from greentrain.carbon.prediction import Forecaster
from tests.simulated.grids import BEGIN, DAY, HOUR, START, grid, sunny


def expected(source, now):
    return [rate * 3.6e6 for rate in Forecaster(source).at(now).per_joule["grams"]]


def test_the_forecast_follows_the_past_and_never_reads_the_future():
    rigged = grid(lambda time: sunny(time) if time <= START else 1.0)

    assert expected(rigged, START) == expected(grid(), START)
    assert expected(rigged, START) == pytest.approx([sunny(START + HOUR * n) for n in range(168)])


def test_a_published_forecast_is_used_for_two_days_and_needs_no_past():
    source = grid(lambda time: 100.0, lambda time: 100.0 + (time - START) / HOUR, begin=START)

    grams = expected(source, START)

    assert grams[:48] == pytest.approx(range(100, 148))
    assert max(grams) < 160
    assert Forecaster(grid(begin=START)).at(START + HOUR) is None


def test_a_clean_weekend_is_expected_again():
    def weekly(time):  # START is a Monday
        return sunny(time) + 100 * ((time - START) // DAY % 7 < 5)

    grams = expected(grid(weekly, begin=BEGIN - 28 * DAY), START + 2 * DAY)

    friday, sunday, tuesday = (grams[24 * day] for day in (2, 4, 6))
    assert sunday < min(friday, tuesday) - 70


def test_a_windy_day_fades_and_leaves_the_daily_shape_alone():
    windy = grid(
        lambda time: sunny(time) + 100 * (time < START - 30 * HOUR), begin=BEGIN - 21 * DAY
    )

    above = [value - sunny(START + HOUR * n) for n, value in enumerate(expected(windy, START))]

    assert above[0] == pytest.approx(0) and 20 < above[24] < above[72] < 100
    assert max(above[72:96]) - min(above[72:96]) < 30


def test_in_a_gap_the_last_value_is_not_taken_for_the_present_one():
    source = grid()
    stale = type(source)([one for one in source.points if one.time <= START], source.kind)

    assert expected(stale, START + 12 * HOUR)[0] == pytest.approx(sunny(START + 12 * HOUR))
    assert Forecaster(stale).at(START + 2 * DAY) is None
