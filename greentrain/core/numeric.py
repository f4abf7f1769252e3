"""Small numerical routines, in pure Python so that the agent need not load numpy."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    """Linear between the points and flat beyond them, like `numpy.interp`.

    `xs` must not fall. Where it repeats a value, the last point there counts.
    """
    after = bisect_right(xs, x)
    if after == 0:
        return ys[0]
    if after == len(xs):
        return ys[-1]
    share = (x - xs[after - 1]) / (xs[after] - xs[after - 1])
    return ys[after - 1] + share * (ys[after] - ys[after - 1])


def power_of_two(most: float) -> int:
    """The largest up to `most`, and at least 1."""
    return 1 << max(0, int(most).bit_length() - 1)


def lower_hull(items: Iterable[T], xy: Callable[[T], tuple[float, float]]) -> list[T]:
    """The convex frontier of a trade-off in which less is better in both x and y.

    Along the result x rises and y falls, both strictly. An item is left out if another, or a mix
    of two others, is as good in both. To prefer more of a quantity, negate it in `xy`.
    """
    kept: list[tuple[float, float, T]] = []
    for item in sorted(items, key=xy):
        x, y = xy(item)
        if kept and y >= kept[-1][1]:
            continue
        while len(kept) >= 2:
            (x0, y0, _), (x1, y1, _) = kept[-2:]
            if (y1 - y0) * (x - x0) < (y - y0) * (x1 - x0):  # it lies below the line to this item
                break
            kept.pop()
        kept.append((x, y, item))
    return [item for _, _, item in kept]
