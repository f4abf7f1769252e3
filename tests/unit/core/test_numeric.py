from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from greentrain.core.numeric import interpolate, lower_hull

POINTS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=12)


@given(POINTS, st.floats(-5, 25))
def test_interpolation_agrees_with_numpy(points, x):
    xs, ys = zip(*sorted(dict(points).items()), strict=True)
    assert interpolate(x, xs, ys) == pytest.approx(np.interp(x, xs, ys))


def test_the_last_point_counts_where_x_repeats():
    assert [interpolate(x, (0, 1, 1, 2), (0, 2, 4, 6)) for x in (0.5, 1, 1.5)] == [1, 4, 5]


@given(POINTS)
def test_the_hull_is_convex_and_no_point_lies_below_it(points):
    hull = lower_hull(points, lambda point: point)
    slopes = [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in pairwise(hull)]
    assert all(steep < flat for steep, flat in pairwise([*slopes, 0]))
    xs, ys = zip(*hull, strict=True)
    assert hull[0] == min(points)
    assert all(y >= interpolate(x, xs, ys) - 1e-9 for x, y in points)
