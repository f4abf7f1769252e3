"""Where the run will end, and whether the user's wishes can all be met."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from greentrain.control.cost import NOTHING, Budget, Cost
from greentrain.control.mixing import Mix, Point, best_mix
from greentrain.control.outlook import Outlook, rate_of
from greentrain.control.types import Forecast, Range

UNSEEN_DRIFT = 0.01  # what a steady workload may still do, such as follow the room's temperature


class Conflict(Struct, frozen=True):
    """What cannot be met with a given set of levels. Amounts are zero where all is well."""

    step: Cost  # of the best mix
    budget: Budget | None  # the one that is shortest
    shortfall: float
    late_seconds: float
    excess: float  # by what share the remaining steps are too dear or too slow


def find_conflict(outlook: Outlook, points: Sequence[Point]) -> Conflict | None:
    mix = best_mix(points, outlook.finishing_limits(), fastest=True)
    step = mix.step
    work = step * outlook.remaining
    late = max(0.0, work.seconds - outlook.remaining_seconds_allowed())
    if not mix.feasible:
        budget = max(outlook.budgets, key=lambda one: _excess(outlook, one, step))
        excess = _excess(outlook, budget, step)
        return Conflict(step, budget, outlook.shortfall(budget, step), late, excess)
    return Conflict(step, None, 0.0, late, late / work.seconds) if late > 0 else None


def _excess(outlook: Outlook, budget: Budget, step: Cost) -> float:
    return outlook.shortfall(budget, step) / max(budget.rate.of(step) * outlook.remaining, 1e-30)


def make_forecast(
    outlook: Outlook, mix: Mix, doubt: float, fits: bool, plain: Cost, saved: Cost
) -> Forecast:
    seen = outlook.seen
    middle = outlook.still_to_spend(mix.step)
    spread = middle * min(0.9, doubt + UNSEEN_DRIFT) + outlook.overhead * 0.25
    if mix.keen != mix.spare:
        # Under pacing, an error in what is limited is made up for, and shows in the other.
        rate = mix.exchange
        if outlook.budgets:
            made_up = Cost(spread.joules * rate.per_joule / max(rate.per_second, 1e-30), 0.0)
        else:
            made_up = Cost(0.0, spread.seconds * rate.per_second / max(rate.per_joule, 1e-30))
        spread += made_up.at_most(spread * 2)
    warming = middle * max(0.0, outlook.warming - UNSEEN_DRIFT)
    ends = (middle - spread).at_least(NOTHING), middle, middle + spread + warming
    ceilings = {one.amount.dimension: one.amount.value for one in outlook.budgets}
    spent: dict[str, Range] = {}
    for dimension in ("joules", "grams", *ceilings):
        so_far, rate = getattr(seen.spent, dimension), rate_of(seen, dimension)
        low, mid, high = (so_far + rate.of(end) for end in ends)
        if mix.keen != mix.spare:
            high = max(mid, min(high, ceilings.get(dimension, high)))
        spent[dimension] = Range(low, mid, high)
    uncontrolled = outlook.still_to_spend(plain) + saved
    run_seconds = seen.spent.node_seconds / (seen.per_second.node_seconds or 1.0)
    return Forecast(
        spent,
        Range(*(seen.time + end.seconds for end in ends)),
        fits,
        seen.spent.joules + uncontrolled.joules,
        run_seconds + uncontrolled.seconds,
    )
