"""What published sweeps say a power cap does to a transformer's training. It serves estimates only.

A level is the cap over the GPU's default limit.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

LOWEST_LEVEL = 0.4  # the sweeps end here
OFFERED_LEVELS = (0.9, 0.8, 0.7)
# Computing draws this share of the default limit, or of a lower cap (as the A100 in the sweeps).
_BUSY_SHARE, _CAPPED_SHARE = 0.92, 0.94
# Step time by level: medians of the transformers in the sweeps of Zeus (NSDI 2023) and Perseus
# (SOSP 2024), on a V100, an A40 and a 300 W A100.
_SLOWDOWNS = (
    ((0.4, 1.88), (0.5, 1.43), (0.6, 1.18), (0.7, 1.11), (0.8, 1.06), (0.9, 1.02), (1.0, 1.0)),
    ((0.42, 2.47), (0.5, 1.64), (0.58, 1.22), (0.67, 1.08), (0.75, 1.03), (0.92, 1.0)),
    ((0.58, 1.72), (0.67, 1.4), (0.75, 1.18), (0.83, 1.08), (0.92, 1.03), (1.0, 1.0)),
)


def slowdowns(level: float) -> list[float]:
    """The best, the middle and the worst of the three GPUs that were measured."""
    return sorted(interpolate(curve, level) for curve in _SLOWDOWNS)


def drawn_share(level: float) -> float:
    """Of the default limit, while the GPU computes."""
    return min(_BUSY_SHARE, _CAPPED_SHARE * level)


def interpolate(points: Sequence[tuple[float, float]], x: float) -> float:
    """Linear between `points`, which are sorted, and flat beyond them."""
    index = bisect_left(points, x, key=lambda point: point[0])
    if index in (0, len(points)):
        return points[min(index, len(points) - 1)][1]
    (x0, y0), (x1, y1) = points[index - 1], points[index]
    return y0 + (y1 - y0) * (x - x0) / (x1 - x0)
