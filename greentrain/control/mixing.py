"""The best mix of operating points under linear limits.

Any mix worth having lies on the lower convex hull of (seconds, joules), between the fastest point
and the most frugal. A cap below the most efficient one is off that hull, so it is never chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.cost import ENERGY, TIME, Cost, Rate, StepLimit
from greentrain.core.numeric import lower_hull

COMPROMISE_STEPS = 16  # mixes of two points that are compared, where no mix meets all limits


class OperatingPoint(Struct, frozen=True):
    level: float
    step: Cost


class Mix(Struct, frozen=True):
    """Two neighbours on the hull. `spare` leaves more room under the limits than `tight`."""

    tight: OperatingPoint
    spare: OperatingPoint
    spare_share: float
    exchange: Rate  # a point that scores lower by this rate would improve the mix
    feasible: bool
    limits: Sequence[StepLimit]

    @property
    def load(self) -> float:
        """A step's cost as a share of the tightest limit."""
        return max((_load(limit, self.step) for limit in self.limits), default=0.0)

    @property
    def step(self) -> Cost:
        return self.tight.step * (1 - self.spare_share) + self.spare.step * self.spare_share

    @property
    def main(self) -> OperatingPoint:
        """The one that has most of the steps."""
        return self.spare if self.spare_share >= 1 / 2 else self.tight


def only(level: float, step: Cost) -> Mix:
    return best_mix([OperatingPoint(level, step)], [], fastest=True)


def _exchange(first: Cost, second: Cost) -> Rate:
    """The rate by which both cost the same."""
    return Rate(abs(first.joules - second.joules), abs(first.seconds - second.seconds))


def best_mix(points: Sequence[OperatingPoint], limits: Sequence[StepLimit], fastest: bool) -> Mix:
    """The fastest, or most frugal, mix inside the limits; failing that, the nearest."""
    hull = lower_hull(points, lambda one: (one.step.seconds, one.step.joules))
    path = hull if fastest else hull[::-1]
    if all(limit.allows(path[0].step) for limit in limits):
        return Mix(path[0], path[0], 1.0, TIME if fastest else ENERGY, True, limits)
    for tight, spare in pairwise(path):
        share = _least_share(tight.step, spare.step, limits)
        if share is not None:
            return Mix(tight, spare, share, _exchange(tight.step, spare.step), True, limits)
    candidates = [Mix(point, point, 1.0, TIME, False, limits) for point in path]
    if len(limits) > 1:  # they may pull opposite ways, and be nearest to met between two points
        shares = [n / COMPROMISE_STEPS for n in range(1, COMPROMISE_STEPS)]
        candidates += [
            Mix(*edge, s, TIME, False, limits) for edge in pairwise(path) for s in shares
        ]
    nearest = min(candidates, key=lambda mix: mix.load)
    tightest = max(limits, key=lambda limit: _load(limit, nearest.step))
    is_between = nearest.tight != nearest.spare
    exchange = _exchange(nearest.tight.step, nearest.spare.step) if is_between else tightest.rate
    return replace(nearest, exchange=exchange)


def _load(limit: StepLimit, step: Cost) -> float:
    return limit.rate.of(step) / max(limit.per_step, 1e-30)


def _least_share(tight: Cost, spare: Cost, limits: Sequence[StepLimit]) -> float | None:
    low, high = 0.0, 1.0
    for limit in limits:
        at_tight = limit.rate.of(tight) - limit.per_step
        at_spare = limit.rate.of(spare) - limit.per_step
        if at_tight > 0 and at_spare > 0:
            return None
        if at_tight > 0:
            low = max(low, at_tight / (at_tight - at_spare))
        elif at_spare > 0:
            high = min(high, at_tight / (at_tight - at_spare))
    return low if low <= high else None
