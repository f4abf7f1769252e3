"""Moving work into clean or cheap hours: the level for this hour, and whether to pause."""

from __future__ import annotations

import math
from typing import NamedTuple

from greentrain.control.cost import Cost
from greentrain.control.estimator.estimator import Estimator
from greentrain.control.outlook import MOST_DOUBT, Outlook, Timetable
from greentrain.control.policies.clean_hours.pauses import PauseSearch
from greentrain.control.policies.clean_hours.schedule import (
    Schedule,
    Slot,
    Speed,
    best_schedule,
    slots_of,
    speeds_of,
)
from greentrain.control.policy import Choice, Policy, Proposal, State
from greentrain.control.types import Goal, Pause
from greentrain.core.energy import RatesAhead
from greentrain.core.formatting import format_duration, format_number, format_time
from greentrain.core.units import HOUR, JOULES_PER_KWH

REPLANS = 40  # at least, in the time that is left
HELD_SHARE = 1 / 15  # of that time: the longest that a level may stay in force unchecked
REPLAN_DRIFT = 0.01  # share of a step's time; a larger change calls for a new schedule
SPARE_STEPS = 4  # before the deadline, for orders to act
PAUSE_MARGIN = 0.02  # of the remaining work, over the deadline's usual margin
# A budget is planned as if the hours ahead were this much dearer; less in the last of them.
FORECAST_MARGIN, FORECAST_SURE_SECONDS = 0.1, 6 * HOUR
WITHIN_REACH = 0.25  # of a budget: if it is short by no more, the grid may yet make it fit
LONGEST_PAUSE_SECONDS = 24 * HOUR  # nothing sees the grid change meanwhile
PAUSED_STRETCH = 3.0  # with no deadline, pauses may make the remaining run this many times as long


class _Problem(NamedTuple):
    outlook: Outlook
    ahead: RatesAhead
    speeds: list[Speed]
    doubt: float
    may_leave: bool  # whether this attempt has measured enough to pause on

    @property
    def goal(self) -> Goal:
        return self.outlook.seen.goal

    @property
    def fastest(self) -> float:
        return self.outlook.remaining / self.speeds[-1].steps_per_second

    @property
    def safe_seconds(self) -> float:
        """What the deadline leaves, less its margin."""
        limits = self.outlook.deadline_limits(self.doubt)
        return min((one.per_step * self.outlook.remaining for one in limits), default=math.inf)


class CleanHours(Policy):
    """Schedules the remaining steps by the hour, and proposes this hour's level, or a pause."""

    def __init__(self) -> None:
        self._dimension = ""
        self._made_for: tuple[object, ...] = ()
        self._made = self._until = -math.inf
        self._step_seconds = 0.0
        self._schedule: Schedule | None = None
        self._choice: Choice | None = None  # None: the hour makes no difference
        self._pause: Pause | None = None

    def review(self, state: State, outlook: Outlook, has_learned: bool) -> Proposal | None:
        """Whether a budget will do depends on the hours that are chosen, so they come first."""
        now, ahead = outlook.seen.time, outlook.seen.ahead
        if ahead is None or not outlook.remaining:
            self._schedule = self._choice = None
            return None
        if not state.choice.is_trial and not self._pause:
            self._update(state, outlook, ahead)
        seconds = outlook.remaining * state.estimate.step.seconds
        rates = {name: _mean_rate(slots_of(ahead, name, now, seconds)) for name in ahead.per_joule}
        if (schedule := self._schedule) is None:
            return Proposal(timetable=Timetable(rates), pause=self._pause)
        if schedule.joules > 0 and self._dimension in rates:
            rates[self._dimension] = schedule.price / schedule.joules
        end = max(now, self._made + schedule.seconds)
        doubt = 2 * _margin(schedule.seconds) * schedule.price
        timetable = Timetable(rates, self._dimension, end, doubt, schedule.paused_seconds > 0)
        return Proposal(timetable=timetable, pause=self._pause)

    def propose(self, state: State) -> Proposal | None:
        choice = self._choice
        is_usable = state.round and choice and choice.level in state.estimate.curve.levels
        return Proposal(choice=choice) if is_usable else None

    def _update(self, state: State, outlook: Outlook, ahead: RatesAhead) -> None:
        seen, estimate, curve = outlook.seen, state.estimate, state.estimate.curve
        # A cap that is still being tried may make a pause needless.
        may_leave = seen.goal.pause and curve.windows >= 2 and not state.choice.probe_steps
        basis = (ahead, seen.goal, curve, len(curve.measured), len(estimate.refused), may_leave)
        step_seconds = curve.cost(0).seconds
        is_alike = math.isclose(step_seconds, self._step_seconds, rel_tol=REPLAN_DRIFT)
        if basis == self._made_for and is_alike and seen.time < self._until:
            return
        self._made_for, self._made, self._step_seconds = basis, seen.time, step_seconds
        self._until = seen.time + outlook.remaining * step_seconds / REPLANS
        self._schedule = self._choice = None
        self._dimension = _dimension_to_save(seen.goal, ahead)
        if not self._dimension:
            return
        # Down to one level below the lowest measured: a dear hour is the time to try that.
        points = estimate.expected_points()[: curve.measured[-1] + 2]
        points = [point for point in points if point.level not in estimate.refused]
        if seen.goal.paced_slowdown is not None:
            points = list(map(estimate.at_worst, points))
        doubt = min(MOST_DOUBT, outlook.doubt(curve.error(0)))
        problem = _Problem(outlook, ahead, speeds_of(points), doubt, may_leave)
        if outlook.budgets:
            self._plan_for_budget(problem)
        else:
            self._plan_for_time(problem, estimate)

    def _plan_for_budget(self, problem: _Problem) -> None:
        """If another budget would be broken, the slowest speeds are given up, one by one."""
        outlook, steps = problem.outlook, problem.outlook.remaining
        limits = dict(zip(outlook.budgets, outlook.pacing_limits(problem.doubt), strict=True))
        budget = next(one for one in limits if one.amount.dimension == self._dimension)
        room = limits.pop(budget).per_step * steps
        for slowest in range(len(problem.speeds)):
            faster = problem._replace(speeds=problem.speeds[slowest:])
            plan = self._within(faster, room, WITHIN_REACH * budget.amount.value)
            if plan is None or (slowest and plan.price > room):
                return
            held = Cost(plan.seconds - plan.paused_seconds, plan.joules)
            if all(limit.rate.of(held) <= limit.per_step * steps for limit in limits.values()):
                self._follow(problem, plan, plan.slower, f"the budget of {budget.amount}")
                return

    def _within(self, problem: _Problem, room: float, reach: float) -> Schedule | None:
        """The earliest end that fits. It pauses only if caps cannot make the work fit."""
        steps, aim = problem.outlook.remaining, room / (1 + _margin(problem.fastest))
        slots = self._slots(problem, steps / problem.speeds[0].steps_per_second)
        schedule = best_schedule(problem.speeds, slots, steps, aim)
        if problem.goal.pause and (schedule is None or schedule.price > room):
            seconds = problem.safe_seconds
            if seconds == math.inf:  # even the last steps may wait for the next clean hours
                seconds = PAUSED_STRETCH * problem.fastest + LONGEST_PAUSE_SECONDS
            paused = self._pauses(problem).best(self._slots(problem, seconds), aim)
            if paused and paused.price <= room + reach:
                return paused
        return schedule

    def _plan_for_time(self, problem: _Problem, estimate: Estimator) -> None:
        """The cheapest that is in time.

        It aims at the deadline itself, since a margin that is only spent in the last hours buys
        little. The margin is kept another way: full speed could always still win it back.
        """
        outlook, speeds, steps = problem.outlook, problem.speeds, problem.outlook.remaining
        seconds = outlook.remaining_seconds_allowed() - SPARE_STEPS / speeds[0].steps_per_second
        spare, goal = problem.safe_seconds - problem.fastest, "the deadline"
        held_seconds = problem.fastest * HELD_SHARE
        if (slowdown := problem.goal.paced_slowdown) is not None:
            allowed = estimate.slowdown_limit(slowdown, steps).per_step * steps
            goal = goal if seconds < allowed else "the limit on the slowdown"
            # Time is lost only once it is earned, so a run that is cut short keeps the limit too.
            earned = allowed - problem.fastest - slowdown * (problem.fastest - held_seconds)
            seconds, spare = min(seconds, allowed), min(spare, earned)
        slots = self._slots(problem, seconds)
        if problem.goal.pause and slowdown is None:
            plan = self._pauses(problem).best(slots)
        else:
            plan = best_schedule(speeds, slots, steps)
        if plan is not None:
            safe = speeds[-1].steps_per_second * (1 - spare / held_seconds)
            least = max(plan.faster.steps_per_second, safe)
            speed = next((one for one in speeds if one.steps_per_second >= least), speeds[-1])
            self._follow(problem, plan, speed, goal)

    def _slots(self, problem: _Problem, seconds: float) -> list[Slot]:
        """None at all if they are alike."""
        slots = slots_of(problem.ahead, self._dimension, problem.outlook.seen.time, seconds)
        return slots if seconds > 0 and len({slot.rate for slot in slots}) > 1 else []

    def _pauses(self, problem: _Problem) -> PauseSearch:
        restart = problem.goal.restart_time
        # What comes after a pause is less sure than the next steps are: a queue, or another node.
        longest = problem.safe_seconds - problem.fastest * (1 + PAUSE_MARGIN) - 2 * restart
        return PauseSearch(problem.speeds, problem.outlook.remaining, restart, longest)

    def _follow(self, problem: _Problem, plan: Schedule, speed: Speed, goal: str) -> None:
        self._schedule = plan
        rate = self._rate(problem, plan.slots[0].rate)
        now = problem.outlook.seen.time
        slots = slots_of(problem.ahead, self._dimension, now, plan.seconds)
        mean = self._rate(problem, _mean_rate(slots))
        reason = f"{rate} now, against {mean} expected over the rest of the run, within {goal}"
        self._choice = Choice(speed.level, reason) if speed.level else None
        if problem.may_leave and (seconds := min(plan.wait_seconds, LONGEST_PAUSE_SECONDS)):
            waited = _mean_rate(slots_of(problem.ahead, self._dimension, now, seconds))
            resume = format_time(round(now + seconds))
            chosen = self._rate(problem, plan.price / plan.joules)
            self._pause = Pause(
                now + seconds,
                f"{self._rate(problem, waited)} expected until {resume}, "
                f"against {chosen} in the hours chosen; "
                f"waiting {format_duration(seconds)} repays a restart and keeps {goal}",
            )

    def _rate(self, problem: _Problem, per_joule: float) -> str:
        unit = problem.goal.currency if self._dimension == "cost" else "g"
        return f"{format_number(per_joule * JOULES_PER_KWH)} {unit}/kWh"


def _dimension_to_save(goal: Goal, ahead: RatesAhead) -> str:
    """Empty if no rate that matters is known to change."""
    wanted = [amount.dimension for amount in goal.budget] or ["grams", "cost"] * goal.is_paced
    return next((name for name in wanted if name in ahead.per_joule), "")


def _mean_rate(slots: list[Slot]) -> float:
    return sum(slot.rate * slot.seconds for slot in slots) / sum(slot.seconds for slot in slots)


def _margin(seconds: float) -> float:
    return FORECAST_MARGIN * min(1.0, seconds / FORECAST_SURE_SECONDS)
