"""Moving work into clean or cheap hours: the level for this hour, and whether to pause."""

from __future__ import annotations

import math
from collections.abc import Collection
from datetime import datetime, timezone
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.control.cost import Cost
from greentrain.control.estimator.curve import Curve
from greentrain.control.mixing import Point
from greentrain.control.outlook import Outlook
from greentrain.control.policies.clean_hours.pauses import Paused, Pauser
from greentrain.control.policies.clean_hours.schedule import (
    Gear,
    Schedule,
    Slot,
    best_schedule,
    gears_of,
    slots_of,
)
from greentrain.control.policies.pacing import Pacer, Slowdown, cautious
from greentrain.control.types import Forecast, Observation, Pause, Range
from greentrain.core.energy import RatesAhead
from greentrain.core.formatting import format_duration, format_number
from greentrain.core.units import HOUR, JOULES_PER_KWH
from greentrain.settings import Settings

REPLANS = 40  # at least, in the time that is left
HELD_SHARE = 1 / 15  # of that time: the longest that a level may stay in force unchecked
REPLAN_DRIFT = 0.01  # of a step's time
SPARE_STEPS = 4
PAUSE_MARGIN = 0.02  # of the remaining work, over the deadline's usual margin
# A budget is planned as if the hours ahead were this much dearer; less in the last of them.
FORECAST_MARGIN, FORECAST_SURE_SECONDS = 0.1, 6 * HOUR
WITHIN_REACH = 0.25  # of a budget: if it is short by no more, the grid may yet make it fit
LONGEST_PAUSE_SECONDS = 24 * HOUR  # nothing sees the grid change meanwhile
PAUSED_STRETCH = 3.0  # with no deadline, pauses may make the remaining run this many times as long


class _Problem(NamedTuple):
    outlook: Outlook
    ahead: RatesAhead
    gears: list[Gear]
    doubt: float
    may_leave: bool  # whether this attempt has measured enough to pause on

    @property
    def fastest(self) -> float:
        return self.outlook.remaining / self.gears[-1].speed

    @property
    def safe_seconds(self) -> float:
        """What the deadline leaves, less its margin."""
        limits = self.outlook.deadline_limits(self.doubt)
        return min((one.per_step * self.outlook.remaining for one in limits), default=math.inf)


class Shifter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._dimension = ""
        self._made_for: tuple[object, ...] = ()
        self._made = self._until = -math.inf
        self._step_seconds = 0.0
        self._schedule: Schedule | None = None
        self.level: float | None = None  # None: the hour makes no difference to the plan
        self.reason = ""
        self.pause: Pause | None = None  # once ordered, it stands

    @property
    def counts_on_pauses(self) -> bool:
        return self._schedule is not None and self._schedule.paused_seconds > 0

    def at_planned_rates(self, seen: Observation, seconds_ahead: float) -> Observation:
        """With what a joule of the remaining work is expected to cost on average."""
        if seen.ahead is None or not 0 < seconds_ahead < math.inf:
            return seen
        rates = {
            name: _mean_rate(slots_of(seen.ahead, name, seen.time, seconds_ahead))
            for name in seen.ahead.per_joule
        }
        if self._schedule and self._schedule.joules > 0 and self._dimension in rates:
            rates[self._dimension] = self._schedule.price / self._schedule.joules
        return replace(seen, per_joule=replace(seen.per_joule, **rates))

    def amend(self, forecast: Forecast, now: float) -> Forecast:
        """The end as scheduled, pauses included, and ranges that allow for the grid's whims."""
        if self._schedule is None or self._dimension not in forecast.spent:
            return forecast
        end, total = forecast.end_time, forecast.spent[self._dimension]
        later = max(now, self._made + self._schedule.seconds) - end.mid
        doubt = _margin(self._schedule.seconds) * 2 * self._schedule.price
        spent = {self._dimension: Range(total.low - doubt, total.mid, total.high + doubt)}
        return replace(
            forecast,
            spent=forecast.spent | spent,
            end_time=Range(end.low + min(0.0, later), end.mid + later, end.high + max(0.0, later)),
        )

    def update(
        self, outlook: Outlook, curve: Curve, pacer: Pacer, slowdown: Slowdown | None
    ) -> None:
        seen = outlook.seen
        # A cap that is still being tried may make a pause needless.
        may_leave = self._settings.pause and curve.windows >= 2 and pacer.probe is None
        basis = (seen.ahead, curve, len(curve.measured), len(pacer.barred), may_leave)
        step_seconds = curve.cost(0).seconds
        is_alike = math.isclose(step_seconds, self._step_seconds, rel_tol=REPLAN_DRIFT)
        if self.pause or (basis == self._made_for and is_alike and seen.time < self._until):
            return
        self._made_for, self._made, self._step_seconds = basis, seen.time, step_seconds
        self._until = seen.time + outlook.remaining * step_seconds / REPLANS
        self.forget()
        self._dimension = _goal(outlook, slowdown)
        if seen.ahead is None or not self._dimension or not curve.measured:
            return
        points = _points(curve, pacer.barred)
        if slowdown is not None:
            points = [cautious(point, curve) for point in points]
        doubt = min(0.05, outlook.doubt(curve.error(0)))
        problem = _Problem(outlook, seen.ahead, gears_of(points), doubt, may_leave)
        if outlook.budgets:
            self._plan_for_budget(problem)
        else:
            self._plan_for_time(problem, curve, slowdown)

    def forget(self) -> None:
        self._schedule = self.level = None

    def _plan_for_budget(self, problem: _Problem) -> None:
        """If another budget would be broken, the slowest gears are given up, one by one."""
        outlook, steps = problem.outlook, problem.outlook.remaining
        limits = dict(zip(outlook.budgets, outlook.pacing_limits(problem.doubt), strict=True))
        budget = next(one for one in limits if one.amount.dimension == self._dimension)
        room = limits.pop(budget).per_step * steps
        for slowest in range(len(problem.gears)):
            faster = problem._replace(gears=problem.gears[slowest:])
            plan = self._within(faster, room, WITHIN_REACH * budget.amount.value)
            if plan is None or (slowest and plan.schedule.price > room):
                return
            held = Cost(plan.schedule.seconds - plan.schedule.paused_seconds, plan.schedule.joules)
            if all(limit.rate.of(held) <= limit.per_step * steps for limit in limits.values()):
                self._follow(problem, plan, plan.schedule.slower, f"the budget of {budget.amount}")
                return

    def _within(self, problem: _Problem, room: float, reach: float) -> Paused | None:
        """The earliest end that fits. It pauses only if caps cannot make the work fit."""
        steps, aim = problem.outlook.remaining, room / (1 + _margin(problem.fastest))
        slots = self._slots(problem, steps / problem.gears[0].speed)
        schedule = best_schedule(problem.gears, slots, steps, aim)
        if self._settings.pause and (schedule is None or schedule.price > room):
            seconds = problem.safe_seconds
            if seconds == math.inf:  # even the last steps may wait for the next clean hours
                seconds = PAUSED_STRETCH * problem.fastest + LONGEST_PAUSE_SECONDS
            paused = self._pauser(problem).best(self._slots(problem, seconds), aim)
            if paused and paused.schedule.price <= room + reach:
                return paused
        return schedule and Paused(schedule, slots)

    def _plan_for_time(self, problem: _Problem, curve: Curve, slowdown: Slowdown | None) -> None:
        """The cheapest that is in time.

        It aims at the deadline itself, since a margin that is only spent in the last hours buys
        little. The margin is kept another way: full speed could always still win it back.
        """
        outlook, gears, steps = problem.outlook, problem.gears, problem.outlook.remaining
        seconds = outlook.remaining_seconds_allowed() - SPARE_STEPS / gears[0].speed
        spare, goal = problem.safe_seconds - problem.fastest, "the deadline"
        held_seconds = problem.fastest * HELD_SHARE
        if slowdown is not None:
            allowed = slowdown.limit(curve, steps, outlook.step_noise).per_step * steps
            goal = goal if seconds < allowed else "the limit on the slowdown"
            # Time is lost only once it is earned, so a run that is cut short keeps the limit too.
            earned = allowed - problem.fastest - slowdown.ratio * (problem.fastest - held_seconds)
            seconds, spare = min(seconds, allowed), min(spare, earned)
        slots, plan = self._slots(problem, seconds), None
        if self._settings.pause and slowdown is None:
            plan = self._pauser(problem).best(slots)
        elif schedule := best_schedule(gears, slots, steps):
            plan = Paused(schedule, slots)
        if plan is not None:
            least = max(plan.schedule.faster.speed, gears[-1].speed * (1 - spare / held_seconds))
            gear = next((one for one in gears if one.speed >= least), gears[-1])
            self._follow(problem, plan, gear, goal)

    def _slots(self, problem: _Problem, seconds: float) -> list[Slot]:
        """None at all if they are alike."""
        slots = slots_of(problem.ahead, self._dimension, problem.outlook.seen.time, seconds)
        return slots if seconds > 0 and len({slot.rate for slot in slots}) > 1 else []

    def _pauser(self, problem: _Problem) -> Pauser:
        restart = self._settings.restart_time
        # What comes after a pause is less sure than the next steps are: a queue, or another node.
        longest = problem.safe_seconds - problem.fastest * (1 + PAUSE_MARGIN) - 2 * restart
        return Pauser(problem.gears, problem.outlook.remaining, restart, longest)

    def _follow(self, problem: _Problem, plan: Paused, gear: Gear, goal: str) -> None:
        self._schedule, self.level = plan.schedule, gear.level
        rate = self._rate(plan.slots[0].rate)
        now = problem.outlook.seen.time
        slots = slots_of(problem.ahead, self._dimension, now, plan.schedule.seconds)
        mean = self._rate(_mean_rate(slots))
        self.reason = f"{rate} now, against {mean} expected over the rest of the run, within {goal}"
        if problem.may_leave and (seconds := min(plan.wait_seconds, LONGEST_PAUSE_SECONDS)):
            waited = _mean_rate(slots_of(problem.ahead, self._dimension, now, seconds))
            resume = datetime.fromtimestamp(round(now + seconds), timezone.utc)
            self.pause = Pause(
                now + seconds,
                f"{self._rate(waited)} expected until {resume:%Y-%m-%d %H:%M} UTC, against "
                f"{self._rate(plan.schedule.price / plan.schedule.joules)} in the hours chosen; "
                f"waiting {format_duration(seconds)} repays a restart and keeps {goal}",
            )

    def _rate(self, per_joule: float) -> str:
        price = self._settings.price
        unit = price.currency if price and self._dimension == "cost" else "g"
        return f"{format_number(per_joule * JOULES_PER_KWH, 3)} {unit}/kWh"


def _goal(outlook: Outlook, slowdown: Slowdown | None) -> str:
    """The dimension to save in, if its rate is known to change."""
    changing = outlook.seen.ahead.per_joule if outlook.seen.ahead else {}
    wanted = [budget.amount.dimension for budget in outlook.budgets]
    if not wanted and (outlook.deadline is not None or slowdown is not None):
        wanted = ["grams", "cost"]
    return next((name for name in wanted if name in changing), "")


def _points(curve: Curve, barred: Collection[float]) -> list[Point]:
    """Down to one level below the lowest measured: a dear hour is the time to try that."""
    return [
        Point(level, curve.cost(index))
        for index, level in enumerate(curve.levels[: curve.measured[-1] + 2])
        if level not in barred
    ]


def _mean_rate(slots: list[Slot]) -> float:
    return sum(slot.rate * slot.seconds for slot in slots) / sum(slot.seconds for slot in slots)


def _margin(seconds: float) -> float:
    return FORECAST_MARGIN * min(1.0, seconds / FORECAST_SURE_SECONDS)
