"""What a run asks of its allowance, and when that is what the run must be paced by."""

from __future__ import annotations

import math

from msgspec.structs import replace

from greentrain.control.cost import NOTHING, Budget, Cost, rate_of, read_budgets, read_slices
from greentrain.control.guard.guard import Guard, at_present_draw, remaining_steps
from greentrain.control.guard.phases import PHASE_MARGIN
from greentrain.control.guard.reserve import WORST_CASE
from greentrain.control.types import AllowanceNeed, Goal, Observation
from greentrain.core.energy import Usage
from greentrain.core.units import Amount

STEPS_IN_HAND = 2  # at their worst, so that ranks need not wait for the next slice
FINISH_MARGIN = 0.05  # of the work that is left; what turns out to be spare goes back
MOVE_SHARE = 0.02  # of what is left, by which the run's part must move before the plan follows


class Allowance:
    """The guard keeps a run inside its slice. This decides whether the controller must help.

    While the allowance can pay for the rest of the run, the controller never hears of it. Once it
    cannot, the run's part of it becomes a budget, to be paced and annealed to like any other.
    """

    def __init__(self, guard: Guard) -> None:
        self.need: AllowanceNeed | None = None
        self._guard = guard
        self._budget: dict[str, Amount] = {}  # by dimension, where the allowance binds
        self._unpaced_step = NOTHING  # a run that fits only because it is capped still lacks

    def goal(self, seen: Observation, planned: Cost | None) -> Goal:
        """The goal for the controller. It also brings `need` up to date."""
        if (part := seen.allowance) is None:
            return seen.goal
        step = self._guard.priced_step(seen, planned) or at_present_draw(seen)
        if not self._budget:
            self._unpaced_step = step
        slices, work = read_slices(seen), self._work(seen, step.at_least(self._unpaced_step))
        least = {one.amount.dimension: self._least(seen, one, step) for one in slices}
        rest = {one.amount.dimension: one.rate.of(work or NOTHING) for one in slices}
        to_finish = {name: least[name] + rest[name] * (1 + FINISH_MARGIN) for name in least}
        self.need = AllowanceNeed(Usage(**least), None if work is None else Usage(**to_finish))
        before, self._budget = self._budget, {}
        for one in slices if self._guard.recent.is_sure else ():
            name = one.amount.dimension
            expected, own_rate = getattr(part.expected, name), rate_of(seen, name).of(step)
            # A run with no known end lasts as long as the allowance, and anneals to that.
            binds = seen.goal.anneal if work is None else expected < least[name] + rest[name]
            if binds and own_rate > 0 and one.rate.of(step) > 0:
                left = max(0.0, expected) * own_rate / one.rate.of(step)  # in the run's own scope
                now, was = (
                    replace(one.amount, value=getattr(seen.spent, name) + left),
                    before.get(name),
                )
                is_same = was and 0 <= now.value - was.value <= MOVE_SHARE * left
                self._budget[name] = was if was and is_same else now
        return _narrowed(seen, self._budget, part.budget)

    def _least(self, seen: Observation, budget: Budget, step: Cost) -> float:
        reserve = self._guard.reserve(seen, step)
        steps = step * (STEPS_IN_HAND * WORST_CASE) + self._guard.phases.within(1) * PHASE_MARGIN
        return reserve.to_stop(budget, math.inf) + budget.rate.of(steps)

    def _work(self, seen: Observation, step: Cost) -> Cost | None:
        """What the run has yet to do, as far as its own budgets let it."""
        if not self._guard.recent.is_sure:
            return None
        remaining = remaining_steps(seen)
        work = (
            None if remaining is None else step * remaining + self._guard.phases.within(remaining)
        )
        for own in read_budgets(seen) if seen.goal.stops else ():
            price = own.rate.of(work or step)
            if price > 0 and (work is None or price > own.left):
                work = (work or step) * (max(0.0, own.left) / price)
        return work


def _narrowed(seen: Observation, parts: dict[str, Amount], wholes: tuple[Amount, ...]) -> Goal:
    goal = seen.goal  # a budget that only warns has no say once it is used up
    own = {b.amount.dimension: b.amount for b in read_budgets(seen) if goal.stops or b.left > 0}
    parts = {k: part for k, part in parts.items() if k not in own or part.value < own[k].value}
    if not parts:
        return goal
    binding = tuple(whole for whole in wholes if whole.dimension in parts)
    budget = (own if goal.stops else {}) | parts
    return replace(goal, budget=tuple(budget.values()), allowance=binding, stops=True)
