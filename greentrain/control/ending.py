"""The step at which the run is expected to end, for a learning-rate schedule to aim at."""

from __future__ import annotations

import math
from collections.abc import Mapping

from greentrain.control.cost import Budget, Cost
from greentrain.control.guard.guard import MAX_STEP
from greentrain.control.outlook import Outlook

SCHEDULE_SLACK = 0.005  # of the steps to come


def steps_paid_for(budgets: list[Budget], step: Cost) -> float:
    prices = ((max(0.0, budget.left), budget.rate.of(step)) for budget in budgets)
    return min((left / price for left, price in prices if price > 0), default=math.inf)


def expected_end(
    outlook: Outlook, shortfalls: Mapping[Budget, float | None], step: Cost, held: int | None
) -> int | None:
    """It errs on the early side, and stays at `held` through jitter.

    `shortfalls` has the budgets that will cut the run off, with None if its end is unknown.
    """
    now, remaining = outlook.seen.mark.step, outlook.remaining or math.inf
    cuts = (_steps_until_stop(outlook, one, step, lack) for one, lack in shortfalls.items())
    cut = min(cuts, default=math.inf)
    if cut >= remaining:
        return None if remaining == math.inf else now + math.ceil(remaining - 1e-6)
    slack = SCHEDULE_SLACK * cut + outlook.step_noise * math.sqrt(cut)
    if held is not None and now + cut - 2 * slack - 2 <= held <= now + cut:
        return held
    return int(min(MAX_STEP, max(now, now + cut - slack)))


def _steps_until_stop(
    outlook: Outlook, budget: Budget, step: Cost, shortfall: float | None
) -> float:
    rate, reserve = budget.rate, outlook.reserve
    if rate.of(step) <= 0:
        return math.inf
    kept = reserve.to_stop(budget, shortfall) + rate.of(step) / 2
    room = max(0.0, budget.left + rate.of(outlook.begun) - kept)
    most = room / rate.of(step)
    overhead = rate.of(reserve.phases.within(most))
    return most * room / (room + overhead) if overhead else most
