"""Time and energy together, and the limits on them. Every limit is linear in the two."""

from __future__ import annotations

import math

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.types import Observation
from greentrain.core.units import Amount


class Cost(Struct, frozen=True):
    seconds: float = 0.0
    joules: float = 0.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, self.joules + other.joules)

    def __sub__(self, other: Cost) -> Cost:
        return Cost(self.seconds - other.seconds, self.joules - other.joules)

    def __mul__(self, factor: float) -> Cost:
        return Cost(self.seconds * factor, self.joules * factor)

    @property
    def watts(self) -> float:
        return self.joules / self.seconds if self.seconds > 0 else 0.0

    def lasting(self, seconds: float) -> Cost:
        """The same draw for another length of time."""
        return Cost(seconds, self.watts * seconds)

    def scaled(self, now: Cost, then: Cost) -> Cost:
        """Changed in time and in energy as another cost has changed."""
        seconds, joules = self.seconds * now.seconds, self.joules * now.joules
        return Cost(seconds / then.seconds, joules / then.joules)

    def at_least(self, other: Cost) -> Cost:
        return Cost(max(self.seconds, other.seconds), max(self.joules, other.joules))

    def at_most(self, other: Cost) -> Cost:
        return Cost(min(self.seconds, other.seconds), min(self.joules, other.joules))


NOTHING = Cost()


class Rate(Struct, frozen=True):
    """What a second and a joule count for in some unit."""

    per_second: float
    per_joule: float

    def of(self, cost: Cost) -> float:
        return self.per_second * cost.seconds + self.per_joule * cost.joules


TIME = Rate(1.0, 0.0)
ENERGY = Rate(0.0, 1.0)


class StepLimit(Struct, frozen=True):
    """The most that an average step may cost from now on."""

    rate: Rate
    per_step: float

    def allows(self, step: Cost) -> bool:
        return self.rate.of(step) <= self.per_step


class Budget(Struct, frozen=True):
    """One budget as it stands now."""

    amount: Amount
    rate: Rate
    left: float
    given_reserve: float | None
    whole: float  # the amount, or that of the allowance which it is a part of


def read_budgets(seen: Observation) -> list[Budget]:
    return [
        Budget(
            amount,
            rate_of(seen, amount.dimension),
            amount.value - getattr(seen.spent, amount.dimension),
            _value_in(seen.goal.reserve, amount.dimension),
            _value_in(seen.goal.allowance, amount.dimension) or amount.value,
        )
        for amount in seen.goal.budget
    ]


def read_slices(seen: Observation) -> list[Budget]:
    """The run's part of its allowance, of which only the slice in hand counts as left."""
    if (part := seen.allowance) is None:
        return []
    budgets = []
    for whole in part.budget:
        name = whole.dimension
        amount = replace(whole, value=getattr(part.spent, name) + getattr(part.expected, name))
        rate = Rate(getattr(part.per_second, name), getattr(part.per_joule, name))
        reserve = _value_in(seen.goal.reserve, name)
        budgets.append(Budget(amount, rate, getattr(part.held, name), reserve, whole.value))
    return budgets


def _value_in(amounts: tuple[Amount, ...], dimension: str) -> float | None:
    return next((one.value for one in amounts if one.dimension == dimension), None)


def rate_of(seen: Observation, dimension: str) -> Rate:
    return Rate(getattr(seen.per_second, dimension), getattr(seen.per_joule, dimension))


def steps_paid_for(budgets: list[Budget], step: Cost) -> float:
    prices = ((max(0.0, budget.left), budget.rate.of(step)) for budget in budgets)
    return min((left / price for left, price in prices if price > 0), default=math.inf)
