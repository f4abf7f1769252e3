"""The work that is left, set against the budgets, the deadline and the limit on the slowdown."""

from __future__ import annotations

import math

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.cost import NOTHING, TIME, Budget, Cost, StepLimit, read_budgets
from greentrain.control.estimator.estimator import Estimator
from greentrain.control.guard.guard import Guard
from greentrain.control.guard.phases import PHASE_MARGIN
from greentrain.control.guard.reserve import Reserve
from greentrain.control.mixing import Mix, best_mix
from greentrain.control.types import Observation

# A plan aims this far under a limit, as a share of what is still to come. The margin shrinks as
# the run goes on and is spent then, so it costs next to nothing.
BUDGET_MARGIN = 0.003
DEADLINE_MARGIN = 0.01
DEADLINE_DOUBT_RATIO = 1.5  # no guard can win back lost time, so its doubt counts for more
DEADLINE_SPARE = (2, 0.2)  # steps and seconds, for orders to act and for the run to close
MOST_DOUBT = 0.05  # as a share of a step: with more, the first noisy window would set the pace
# A cold GPU's steps grow dearer as it warms: by up to this share, most of it within this time.
WARMING_SHARE, WARMING_SECONDS = 0.04, 200.0
FINAL_STEPS, FINAL_SECONDS = 18, 0.6  # at the end of a run, in which no dearer level is begun


class Timetable(Struct, frozen=True):
    """When the remaining work will run, where the hour makes a difference."""

    per_joule: dict[str, float]  # what its joules will cost on average, by dimension
    dimension: str = ""  # that it is scheduled for, if it is
    end_time: float = 0.0
    doubt: float = 0.0  # in that dimension, since the grid's forecast may be wrong
    has_pauses: bool = False


class Outlook(Struct, frozen=True, kw_only=True):
    """Turns the goal into limits on what an average step may cost from now on."""

    seen: Observation  # with the rates at which the remaining work is priced
    remaining: float  # steps after the mark; none if there is no telling
    begun: Cost  # the part of them that is already in `seen.spent`
    overhead: Cost  # phases and stalls among them
    budgets: list[Budget]
    reserve: Reserve
    step_noise: float  # the relative standard deviation of one step

    @property
    def warming(self) -> float:
        """By what share the remaining steps may yet grow dearer, on average."""
        ahead = max(1e-9, self.remaining * self.reserve.step.seconds / WARMING_SECONDS)
        to_come = WARMING_SHARE * math.exp(-self.seen.mark.seconds / WARMING_SECONDS)
        return to_come * (1 + math.expm1(-ahead) / ahead)

    def under(self, timetable: Timetable | None) -> Outlook:
        if timetable is None:
            return self
        seen = replace(self.seen, per_joule=replace(self.seen.per_joule, **timetable.per_joule))
        return replace(self, seen=seen, budgets=read_budgets(seen))

    def best_mix(self, estimate: Estimator, level: float) -> Mix:
        """Under a budget, the fastest mix that fits. Otherwise the most frugal that is in time."""
        points, curve = estimate.points(), estimate.curve
        doubt = min(MOST_DOUBT, self.doubt(curve.error_at(level)))
        if self.budgets:
            if self.remaining < FINAL_STEPS + FINAL_SECONDS / self.reserve.step.seconds:
                # A dearer step makes the guard keep more back, with no time left to save it.
                most = curve.cost_at(level).joules
                points = [point for point in points if point.step.joules <= most] or points
            return best_mix(points, self.pacing_limits(doubt), fastest=True)
        limits = self.deadline_limits(doubt)
        if (ratio := self.seen.goal.paced_slowdown) is not None:
            limits.append(estimate.slowdown_limit(ratio, self.remaining))
            points = list(map(estimate.at_worst, points))
        return best_mix(points, limits, fastest=False)

    def still_to_spend(self, step: Cost) -> Cost:
        return (step * self.remaining - self.begun).at_least(NOTHING) + self.overhead

    def doubt(self, step_error: float) -> float:
        """Two standard errors of the cost of the remaining steps, as a share of it."""
        return 2 * math.hypot(step_error, self.step_noise / math.sqrt(max(1, self.remaining)))

    def pacing_limits(self, doubt: float) -> list[StepLimit]:
        steps = self.remaining * (1 + BUDGET_MARGIN + doubt)
        return [self._limit(one, self.reserve.to_plan(one), steps) for one in self.budgets]

    def finishing_limits(self) -> list[StepLimit]:
        """With no margin: what decides whether the work fits at all."""
        steps = max(self.remaining, 1e-9)
        return [self._limit(one, self.reserve.to_finish(one), steps) for one in self.budgets]

    def deadline_limits(self, doubt: float) -> list[StepLimit]:
        if self.seen.goal.deadline is None:
            return []
        spare_steps, spare_seconds = DEADLINE_SPARE
        steps = self.remaining * (1 + DEADLINE_MARGIN + DEADLINE_DOUBT_RATIO * doubt) + spare_steps
        return [StepLimit(TIME, (self.remaining_seconds_allowed() - spare_seconds) / steps)]

    def remaining_seconds_allowed(self) -> float:
        """What the deadline leaves for the remaining steps."""
        if (deadline := self.seen.goal.deadline) is None:
            return math.inf
        checkpoint = self.reserve.phases.checkpoint or NOTHING
        others = self.overhead + checkpoint * PHASE_MARGIN - self.begun
        return deadline - self.seen.time - others.seconds

    def shortfall(self, budget: Budget, step: Cost) -> float:
        """How much larger the budget would have to be. Negative if there is some to spare."""
        room = self._room(budget, self.reserve.to_finish(budget))
        return budget.rate.of(step) * self.remaining - room

    def _limit(self, budget: Budget, kept_back: float, steps: float) -> StepLimit:
        return StepLimit(budget.rate, self._room(budget, kept_back) / steps)

    def _room(self, budget: Budget, kept_back: float) -> float:
        return budget.left + budget.rate.of(self.begun - self.overhead) - kept_back


def look_ahead(seen: Observation, estimate: Estimator, guard: Guard, step: Cost | None) -> Outlook:
    """`step` is the dearest that the run may take."""
    sampler, step = estimate.sampler, step or NOTHING
    remaining = estimate.remaining_steps(seen) or 0.0
    seen = estimate.at_usual_rates(seen, (remaining or math.inf) * estimate.step.seconds)
    begun_steps = max(0, seen.newest_step - seen.mark.step) + 1
    return Outlook(
        seen=seen,
        remaining=remaining,
        begun=sampler.since_mark.at_most(step * begun_steps),  # any more is a stall
        overhead=estimate.phases.within(remaining) if remaining else NOTHING,
        budgets=read_budgets(seen),
        reserve=guard.reserve(seen, step),
        step_noise=sampler.noise.step_ratio,
    )
