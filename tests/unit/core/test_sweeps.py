from statistics import median

import pytest
from pytest import approx

from greentrain.core.sweeps import PUBLISHED, TYPICAL, slowdown_range


@pytest.mark.parametrize("percent", range(50, 101, 5))
def test_the_typical_curve_is_the_median_of_the_published_ones(percent):
    level = percent / 100
    points = [(sweep.at(level * sweep.top.cap_watts), sweep.top) for sweep in PUBLISHED]
    assert TYPICAL.slowdown(level) == approx(median(p.step_seconds for p, _ in points), rel=0.02)
    shares = (point.watts / top.cap_watts for point, top in points)
    assert TYPICAL.at(level).watts == approx(median(shares), abs=0.03)


def test_a_lower_cap_is_never_faster():
    curve = [slowdown_range(percent / 100) for percent in range(100, 24, -1)]
    assert curve[0] == (1, 1, 1)
    assert all(low <= mid <= high for low, mid, high in curve)
    for side in zip(*curve, strict=True):
        assert list(side) == sorted(side)


def test_a_cap_below_the_measured_ones_does_not_look_like_a_saving():
    def joules(level):
        return TYPICAL.at(level).step_seconds * TYPICAL.at(level).watts

    assert joules(0.25) > joules(0.4) > joules(1) > joules(0.5) > joules(0.6)


def test_scaling_moves_the_watts_and_keeps_the_times():
    assert TYPICAL.scaled(700).at(560) == approx((560, 1.06, 526.4))
