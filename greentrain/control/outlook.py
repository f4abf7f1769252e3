"""The work that is left, set against the budgets and the deadline."""

from __future__ import annotations

import math

from msgspec import Struct

from greentrain.control.cost import NOTHING, TIME, Budget, Cost, Limit, Rate
from greentrain.control.guard.phases import PHASE_MARGIN
from greentrain.control.guard.reserve import Reserve
from greentrain.control.types import Observation
from greentrain.settings import Settings

# A plan aims this far under a limit, as a share of what is still to come. The margin melts as the
# run goes on and is spent then, so it costs next to nothing.
BUDGET_MARGIN = 0.003
DEADLINE_MARGIN = 0.01
# A cold GPU's steps grow dearer as it warms: by up to this share, most of it within this time.
WARMING_SHARE, WARMING_SECONDS = 0.04, 200.0


def read_budgets(settings: Settings, seen: Observation) -> list[Budget]:
    reserves = {reserve.dimension: reserve.value for reserve in settings.reserve}
    return [
        Budget(
            amount,
            rate_of(seen, amount.dimension),
            amount.value - getattr(seen.spent, amount.dimension),
            reserves.get(amount.dimension),
        )
        for amount in settings.budget
    ]


def rate_of(seen: Observation, dimension: str) -> Rate:
    return Rate(getattr(seen.per_second, dimension), getattr(seen.per_joule, dimension))


def remaining_steps(settings: Settings, seen: Observation, step_tokens: float) -> float | None:
    """Steps after the mark, by whichever total comes first. None if there is no telling."""
    counts = []
    if settings.total_steps is not None:
        counts.append(float(settings.total_steps - seen.steps_done))
    if settings.total_tokens is not None and step_tokens > 0:
        counts.append((settings.total_tokens - seen.tokens_done) / step_tokens)
    return max(0.0, min(counts)) if counts else None


class Outlook(Struct, frozen=True, kw_only=True):
    seen: Observation
    remaining: float  # steps after the mark
    begun: Cost  # the part of them that is already in `seen.spent`
    overhead: Cost  # phases and stalls among them
    budgets: list[Budget]
    deadline: float | None
    reserve: Reserve
    step_noise: float  # the relative standard deviation of one step

    @property
    def warming(self) -> float:
        """By what share the remaining steps may yet grow dearer, on average."""
        ahead = max(1e-9, self.remaining * self.reserve.step.seconds / WARMING_SECONDS)
        to_come = WARMING_SHARE * math.exp(-self.seen.mark.seconds / WARMING_SECONDS)
        return to_come * (1 + math.expm1(-ahead) / ahead)

    def still_to_spend(self, step: Cost) -> Cost:
        return (step * self.remaining - self.begun).at_least(NOTHING) + self.overhead

    def doubt(self, step_error: float) -> float:
        """Two standard errors of the cost of the remaining steps, as a share of it."""
        return 2 * math.hypot(step_error, self.step_noise / math.sqrt(max(1, self.remaining)))

    def pacing_limits(self, doubt: float) -> list[Limit]:
        steps = self.remaining * (1 + BUDGET_MARGIN + doubt)
        return [
            Limit(budget.rate, self._room(budget, self.reserve.to_plan(budget)) / steps)
            for budget in self.budgets
        ]

    def finishing_limits(self) -> list[Limit]:
        """With no margin: what decides whether the work fits at all."""
        steps = max(self.remaining, 1e-9)
        return [
            Limit(budget.rate, self._room(budget, self.reserve.to_finish(budget)) / steps)
            for budget in self.budgets
        ]

    def deadline_limits(self, doubt: float) -> list[Limit]:
        if self.deadline is None:
            return []
        steps = self.remaining * (1 + DEADLINE_MARGIN + 1.5 * doubt) + 2
        return [Limit(TIME, (self.remaining_seconds_allowed() - 0.2) / steps)]

    def remaining_seconds_allowed(self) -> float:
        """What the deadline leaves for the remaining steps."""
        if self.deadline is None:
            return math.inf
        checkpoint = self.reserve.phases.checkpoint or NOTHING
        others = self.overhead + checkpoint * PHASE_MARGIN - self.begun
        return self.deadline - self.seen.time - others.seconds

    def shortfall(self, budget: Budget, step: Cost) -> float:
        """How much larger the budget would have to be. Negative if there is some to spare."""
        room = self._room(budget, self.reserve.to_finish(budget))
        return budget.rate.of(step) * self.remaining - room

    def _room(self, budget: Budget, kept_back: float) -> float:
        return budget.left + budget.rate.of(self.begun - self.overhead) - kept_back
