"""Whether the goal is out of reach, and whether that is sure enough to act on."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from greentrain.control.cost import Budget, Cost
from greentrain.control.estimator.estimator import Estimator
from greentrain.control.mixing import Mix, OperatingPoint, best_mix
from greentrain.control.outlook import Outlook

EARLY_SHARE = 0.025  # of the attempt: from here on, the user hears of a conflict without delay
UNMEASURED_DOUBT = 0.1  # as a share of the cost at a level that has not been tried
SPARE_STEPS = 1.5  # a plan keeps about this many in hand beyond what the guard insists on


class Conflict(Struct, frozen=True):
    """What cannot be met with a given set of levels. Amounts are zero where all is well."""

    step: Cost  # of the best mix
    budget: Budget | None  # the one that is shortest
    shortfall: float
    late_seconds: float
    excess: float  # by what share the remaining steps are too dear or too slow


class Assessment(Struct, frozen=True):
    outlook: Outlook
    points: list[OperatingPoint]  # those measured
    doubt: float
    exploring: bool  # a level is being tried for the first time
    measured: Conflict | None
    expected: Conflict | None  # counting on the levels that are still to be tried

    @property
    def is_early(self) -> bool:
        done = self.outlook.seen.mark.step
        return done < EARLY_SHARE * (done + self.outlook.remaining)

    @property
    def is_sure(self) -> bool:
        """That no cap will help; without waiting for every probe, if it is plain that none can."""
        if self.expected is None or (self.exploring and self.is_early):
            return False
        doubt = self.doubt + UNMEASURED_DOUBT * self.exploring
        return self.expected.excess > doubt + SPARE_STEPS / self.outlook.remaining


def assess(outlook: Outlook, estimate: Estimator, mix: Mix, exploring: bool) -> Assessment:
    points, doubt = estimate.points(), outlook.doubt(estimate.curve.error_at(mix.spare.level))
    measured = expected = find_conflict(outlook, points)
    if exploring and measured is not None:
        expected = find_conflict(outlook, estimate.expected_points())
    return Assessment(outlook, points, doubt, exploring, measured, expected)


def find_conflict(outlook: Outlook, points: Sequence[OperatingPoint]) -> Conflict | None:
    mix = best_mix(points, outlook.finishing_limits(), fastest=True)
    work = mix.step * outlook.remaining
    late = max(0.0, work.seconds - outlook.remaining_seconds_allowed())
    if mix.feasible:
        return Conflict(mix.step, None, 0.0, late, late / work.seconds) if late > 0 else None

    def excess(budget: Budget) -> float:
        return outlook.shortfall(budget, mix.step) / max(budget.rate.of(work), 1e-30)

    budget = max(outlook.budgets, key=excess)
    return Conflict(mix.step, budget, outlook.shortfall(budget, mix.step), late, excess(budget))
