"""Where the run will end: in each budget's unit, in time, and in steps."""

from __future__ import annotations

import math
from collections.abc import Mapping

from msgspec.structs import replace

from greentrain.control import messages
from greentrain.control.conflicts import UNMEASURED_DOUBT, assess
from greentrain.control.cost import NOTHING, Budget, Cost, rate_of
from greentrain.control.estimator.estimator import Estimator
from greentrain.control.estimator.savings import uncontrolled
from greentrain.control.guard.guard import MAX_STEP, Guard
from greentrain.control.mixing import Mix, best_mix, only
from greentrain.control.outlook import Outlook, Timetable
from greentrain.control.policy import Round, State
from greentrain.control.types import Forecast, Notice, Range

UNSEEN_DRIFT = 0.01  # share by which a steady workload may still move, as with the room's heat
OVERHEAD_DOUBT = 0.25  # share by which phases and stalls may differ from those seen so far
MOST_SPREAD = 0.9  # of the remaining cost, so that a range's low end stays above zero
SCHEDULE_SLACK = 0.005  # of the steps to come: how early a learning-rate schedule is made to end
CUT_ERROR = 0.001  # of the steps to come, at which the bisection for the last one stops


class Forecasting:
    """Keeps the forecast and the expected last step, and says when the goal is out of reach."""

    def __init__(self) -> None:
        self.forecast: Forecast | None = None
        self.affordable_steps: int | None = None
        self.is_cut_off = False  # by a budget, at that step
        self.is_sure = False  # that it will be, whatever caps may do
        self._announcer = messages.Announcer()

    def update(self, state: State, round: Round, may_help: bool, guard: Guard) -> list[Notice]:
        """`may_help` says that a policy has more to try before the goal is given up."""
        estimate, outlook, mix = state.estimate, round.outlook, round.mix
        found = assess(outlook, estimate, mix, state.choice.is_new)
        doubt = found.doubt
        if found.exploring and not mix.feasible:
            mix = best_mix(estimate.expected_points(), mix.limits, fastest=bool(outlook.budgets))
            doubt += UNMEASURED_DOUBT
        short = outlook.budgets if found.expected and found.expected.budget else []
        forecast = _forecast(outlook, estimate, mix, doubt, is_cut_off=bool(short))
        shortfalls = {budget: outlook.shortfall(budget, mix.step) for budget in short}
        self._expect_end(outlook, shortfalls, mix.step)
        self.is_sure = found.is_sure and bool(estimate.curve.windows)
        notices = []
        if found.measured is None:
            if not guard.recent.is_in_dip:
                notices += self._announcer.withdraw(found)
            if not (state.choice.probe_steps and found.is_early):
                notices += messages.too_slow(found, estimate, mix.step)
        elif estimate.curve.windows and not may_help:
            seen = outlook.seen
            end_step = seen.steps_done - seen.mark.step + (self.affordable_steps or 0)
            notices += self._announcer.announce(found, end_step)
        self.forecast = _as_scheduled(forecast, state.timetable)
        return notices

    def without_work(self, outlook: Outlook, estimate: Estimator) -> list[Notice]:
        """For a run that has no total, or has reached it."""
        seen, step = outlook.seen, estimate.step
        has_total = estimate.remaining_steps(seen) is not None
        if not has_total or seen.steps_done > (seen.goal.total_steps or math.inf):
            self._expect_end(outlook, dict.fromkeys(outlook.budgets), step)
        self.forecast, self.is_sure = None, bool(estimate.curve.windows)
        if has_total:
            self.forecast = _forecast(outlook, estimate, only(estimate.level, step), 0.0, False)
        elif seen.goal.is_paced and seen.newest_step:  # before a step, a Trainer may bring a total
            return [messages.NO_TOTAL if seen.goal.total_tokens is None else messages.NO_TOKENS]
        return []

    def _expect_end(
        self, outlook: Outlook, shortfalls: Mapping[Budget, float | None], step: Cost
    ) -> None:
        """A learning-rate schedule aims at it, so it errs early and holds still through jitter.

        `shortfalls` has the budgets that will cut the run off, with None if its end is unknown.
        """
        now, remaining = outlook.seen.mark.step, outlook.remaining or math.inf
        cuts = (_steps_until_stop(outlook, one, step, lack) for one, lack in shortfalls.items())
        cut, held = min(cuts, default=math.inf), self.affordable_steps
        self.is_cut_off = cut < remaining
        if not self.is_cut_off:
            is_endless = remaining == math.inf
            self.affordable_steps = None if is_endless else now + math.ceil(remaining - 1e-6)
            return
        slack = SCHEDULE_SLACK * cut + outlook.step_noise * math.sqrt(cut)
        if held is None or not now + cut - 2 * slack - 2 <= held <= now + cut:
            self.affordable_steps = int(min(MAX_STEP, max(now, now + cut - slack)))


def _steps_until_stop(
    outlook: Outlook, budget: Budget, step: Cost, shortfall: float | None
) -> float:
    rate, reserve = budget.rate, outlook.reserve
    if rate.of(step) <= 0:
        return math.inf
    kept = reserve.to_stop(budget, shortfall) + rate.of(step) / 2
    room = max(0.0, budget.left + rate.of(outlook.begun) - kept)
    low, high = 0.0, min(MAX_STEP, room / rate.of(step))
    if reserve.phases.within(high) == NOTHING:
        return high
    # A phase is paid for whole, so the run may end at the step before one.
    while high - low > max(1 / 4, CUT_ERROR * low):
        middle = (low + high) / 2
        is_paid = rate.of(step * middle + reserve.phases.within(middle)) <= room
        low, high = (middle, high) if is_paid else (low, middle)
    return low


def _forecast(
    outlook: Outlook, estimate: Estimator, mix: Mix, doubt: float, is_cut_off: bool
) -> Forecast:
    seen, is_mixed = outlook.seen, mix.tight != mix.spare
    middle = outlook.still_to_spend(mix.step)
    spread = middle * min(MOST_SPREAD, doubt + UNSEEN_DRIFT) + outlook.overhead * OVERHEAD_DOUBT
    if is_mixed:
        # Pacing makes up for an error in what is limited, and the error shows in the other.
        rate = mix.exchange
        if outlook.budgets:
            made_up = Cost(spread.joules * rate.per_joule / max(rate.per_second, 1e-30), 0.0)
        else:
            made_up = Cost(0.0, spread.seconds * rate.per_second / max(rate.per_joule, 1e-30))
        spread += made_up.at_most(spread * 2)
    warming = middle * max(0.0, outlook.warming - UNSEEN_DRIFT)
    ends = (middle - spread).at_least(NOTHING), middle, middle + spread + warming
    amounts = {one.amount.dimension: one.amount.value for one in outlook.budgets}
    spent: dict[str, Range] = {}
    for dimension in ("joules", "grams", *amounts):
        so_far, rate = getattr(seen.spent, dimension), rate_of(seen, dimension)
        low, mid, high = (so_far + rate.of(end) for end in ends)
        if is_mixed:
            high = max(mid, min(high, amounts.get(dimension, high)))
        spent[dimension] = Range(low, mid, high)
    plain_step = uncontrolled(estimate.curve, estimate.plain, mix.tight.level)
    plain = outlook.still_to_spend(plain_step) + estimate.saved
    run_seconds = seen.spent.node_seconds / (seen.per_second.node_seconds or 1.0)
    return Forecast(
        spent,
        Range(*(seen.time + end.seconds for end in ends)),
        not is_cut_off and all(budget.left >= 0 for budget in outlook.budgets),
        seen.spent.joules + plain.joules,
        run_seconds + plain.seconds,
    )


def _as_scheduled(forecast: Forecast, timetable: Timetable | None) -> Forecast:
    """With the timetable's pauses, and its doubt about the grid."""
    if timetable is None or timetable.dimension not in forecast.spent:
        return forecast
    end, total = forecast.end_time, forecast.spent[timetable.dimension]
    later = timetable.end_time - end.mid
    wider = Range(total.low - timetable.doubt, total.mid, total.high + timetable.doubt)
    return replace(
        forecast,
        spent=forecast.spent | {timetable.dimension: wider},
        end_time=Range(end.low + min(0.0, later), end.mid + later, end.high + max(0.0, later)),
    )
