"""How recorded training losses are smoothed, by the lead and by the report alike.

A running median ignores a lucky batch, and does not lag behind a loss that falls steadily.
"""

from __future__ import annotations

from collections.abc import Sequence

FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 2, 15  # on either side
_POINTS_PER_NEIGHBOUR = 16


def median_at(means: Sequence[float | None], index: int, points: int) -> float | None:
    """`points` is the length of the whole curve. A mean that was not finite is None."""
    reach = min(MOST_NEIGHBOURS, max(FEWEST_NEIGHBOURS, points // _POINTS_PER_NEIGHBOUR))
    reach = min(reach, max(1, index))  # or the first steps would be given a later loss
    around = sorted([x for x in means[max(0, index - reach) : index + reach + 1] if x is not None])
    return around[len(around) // 2] if len(around) > 1 and means[index] is not None else None
