"""The one place that decides a stop.

Ranks hold a *last step* that every budget can pay for even if steps cost twice as much from now on.
Each observation moves it on. Ranks that reach it wait and ask. Only then, with the GPUs' queues
empty and the meters read, is a run stopped for its budget. The time limit goes by the clock.
"""

from __future__ import annotations

import math

from msgspec import Struct

from greentrain.control import messages as wording
from greentrain.control.cost import NOTHING, Budget, Cost
from greentrain.control.estimator.sampling import TICK_SECONDS
from greentrain.control.guard.phases import PHASE_MARGIN, Phases
from greentrain.control.guard.recent_steps import RecentSteps
from greentrain.control.guard.reserve import (
    COMMAND_SAVE_SECONDS,
    LARGEST_SHARE,
    SAVE_DRAW_RATIO,
    SAVE_SECONDS,
    WORST_CASE,
    Reserve,
    writing_seconds,
)
from greentrain.control.outlook import read_budgets
from greentrain.control.types import Notice, Observation, Pause, StopReason
from greentrain.settings import Settings

MAX_STEP = 2**53
# Until a step's cost is sure, ranks may take the first steps, or this many times those done.
FIRST_STEPS, UNPRICED_GROWTH = 3, 4
ORDER_STEPS = 3  # from an order to stop, to the step at which all ranks follow it
FIXED_SECONDS = 10.0  # of steps that verdicts may already have allowed
SIGNAL_SECONDS = 0.5  # from an order to stop, to a command that hears of it
ALARM_SECONDS = 1.0  # before a budget is crossed
# Before the time limit, until a checkpoint is timed: a share of the allocation, within bounds.
TIME_MARGIN_SHARE = 0.02
TIME_MARGIN_SECONDS = (10.0, 600.0)
COMMAND_TIME_MARGIN_SHARE = 0.1  # the most that a command is given unasked


class Allocation(Struct, frozen=True):
    """How this attempt was started."""

    started: float = 0.0
    time_limit: float | None = None  # when the scheduler will end it
    ranks: int = 1
    is_command: bool = False  # of `greentrain run`, which cannot be made to wait at a step
    in_command: bool = False  # a Monitor inside one, whose script is counted until it exits


class Ruling(Struct, frozen=True):
    last_step: int | None = None  # None: no budget sets one
    stop: StopReason | None = None
    reason: str = ""
    seconds_left: float = math.inf  # until a stop, at the present draw


class Guard:
    def __init__(self, settings: Settings, allocation: Allocation) -> None:
        self.phases = Phases()
        self.recent = RecentSteps()
        self._settings = settings
        self._allocation = allocation

    def observe(self, seen: Observation) -> None:
        self.recent.observe(seen)
        self.phases.observe(seen, self.recent.step or NOTHING)

    def reserve(self, seen: Observation, step: Cost) -> Reserve:
        is_command = self._allocation.is_command
        least = COMMAND_SAVE_SECONDS if is_command else SAVE_SECONDS
        save_seconds = least + SAVE_DRAW_RATIO * writing_seconds(seen.parameters)
        return Reserve(
            step=step,
            phases=self.phases,
            lag_seconds=seen.lag_seconds + SIGNAL_SECONDS * is_command,
            stall=self.recent.longest_stall,
            save_seconds=save_seconds,
            exit_seconds=save_seconds * self._allocation.in_command,
            grace_seconds=seen.grace_seconds,
        )

    def rule(self, seen: Observation, planned: Cost | None, pause: Pause | None) -> Ruling:
        """`planned` is the dearest step that the controller's orders may lead to."""
        remaining = self._remaining_steps(seen)
        rulings = [self._for_budget(seen, one, planned, remaining) for one in self._budgets(seen)]
        rulings.append(self._for_time_limit(seen, remaining))
        if pause:
            rulings.append(Ruling(stop="pause", reason=pause.reason))
        first = next((ruling for ruling in rulings if ruling.stop), Ruling())
        limits = (ruling.last_step for ruling in rulings if ruling.last_step is not None)
        seconds_left = min(ruling.seconds_left for ruling in rulings)
        return Ruling(min(limits, default=None), first.stop, first.reason, seconds_left)

    def warnings(self, seen: Observation, observe_seconds: float) -> list[Notice]:
        """For what no stop can prevent: a phase or a checkpoint that outlasts the reserve."""
        step, notices = self.recent.step or _at_present_draw(seen), []
        reserve = self.reserve(seen, step)
        # `greentrain run` knows better what a command is doing, and tells the user itself.
        for budget in () if self._allocation.is_command else self._budgets(seen):
            if budget.left < 0:
                notices.append(wording.spent_notice(budget))
            soon = budget.rate.of(step.lasting(ALARM_SECONDS + 2 * observe_seconds))
            # In a phase, half of a small reserve can go between two observations.
            unseen = step.lasting(2 * (observe_seconds + TICK_SECONDS) if seen.phase else 0.0)
            low = max(reserve.to_finish(budget) / 2, budget.rate.of(unseen))
            if 0 <= budget.left < min(soon, low):
                notices.append(wording.crossing_notice(budget, seen.phase))
            if seen.parameters and reserve.checkpoint(budget) is None:
                save = budget.rate.of(
                    step.lasting(SAVE_DRAW_RATIO * writing_seconds(seen.parameters))
                )
                if save > LARGEST_SHARE * budget.amount.value:
                    notices.append(wording.dear_checkpoint_notice(budget, save))
        return notices

    def _budgets(self, seen: Observation) -> list[Budget]:
        return read_budgets(self._settings, seen) if self._settings.on_exhausted == "stop" else []

    def _remaining_steps(self, seen: Observation) -> float | None:
        """After those that the GPUs have done. None without a total, or once it is passed."""
        settings, mark, counts = self._settings, seen.mark, []
        if settings.total_steps is not None:
            counts.append(float(settings.total_steps - seen.steps_done))
        if settings.total_tokens is not None and mark.tokens > 0:
            counts.append((settings.total_tokens - seen.tokens_done) * mark.step / mark.tokens)
        remaining = min(counts, default=-math.inf) - (seen.finished_step - mark.step)
        return math.ceil(remaining) if remaining > -1 else None

    def _for_budget(
        self, seen: Observation, budget: Budget, planned: Cost | None, remaining: float | None
    ) -> Ruling:
        step, is_command = self.recent.step or planned, self._allocation.is_command
        if is_command:  # it may take no steps, or do dearer things between them
            step = _at_present_draw(seen, step.seconds if step else 0.0)
        reserve, done = self.reserve(seen, step or _at_present_draw(seen)), seen.finished_step
        shortfall = None if remaining is None else self._shortfall(budget, reserve, remaining)
        room = budget.left - reserve.to_stop(budget, shortfall)
        fits = bool(remaining) and shortfall is not None and shortfall < 0
        can_step = fits or room > budget.rate.of(reserve.step + self.phases.within(1))
        draw = budget.rate.of(reserve.step.lasting(1.0))
        seconds_left = max(0.0, room) / draw if draw > 0 else math.inf
        if is_command:
            last_step, stops = None, not can_step
        elif not can_step:
            last_step, stops = done, seen.is_waiting
        else:
            # Start-up and compilation make the first steps dear, so they only hold the ranks back.
            dearest = step.at_least(planned or NOTHING) if step else self.recent.latest
            dearest = dearest.at_least(self.recent.high)
            most = MAX_STEP if self.recent.is_sure else max(FIRST_STEPS, UNPRICED_GROWTH * done)
            last_step, stops = min(most, done + self._safe_steps(budget, room, dearest)), False
        if stops:
            return Ruling(last_step, "budget", wording.stop_reason(budget), 0.0)
        return Ruling(last_step, seconds_left=seconds_left)

    def _shortfall(self, budget: Budget, reserve: Reserve, remaining: float) -> float:
        """What the budget lacks for all the work that is left."""
        sure = self.phases.within(remaining, surely=True)
        kept = reserve.to_finish(budget, self.phases.within(remaining) - sure)
        return budget.rate.of(reserve.step * remaining + sure) + kept - budget.left

    def _safe_steps(self, budget: Budget, room: float, step: Cost) -> int:
        """How many `room` pays for in the worst case, with the phases among them. At least one."""
        worst = budget.rate.of(step) * WORST_CASE
        high = int(min(MAX_STEP, room / worst)) if worst > 0 else MAX_STEP
        low = high if self.phases.within(high) == NOTHING else 0
        while high - low > low // 16:
            middle = (low + high + 1) // 2
            cost = worst * middle + budget.rate.of(self.phases.within(middle)) * PHASE_MARGIN
            low, high = (middle, high) if cost <= room else (low, middle - 1)
        return max(1, low)

    def _for_time_limit(self, seen: Observation, remaining: float | None) -> Ruling:
        end = self._allocation.time_limit
        if end is None or end <= self._allocation.started:  # an old variable, or extended since
            return Ruling()
        step, steps = self.recent.step or NOTHING, seen.queued_steps + ORDER_STEPS
        # Verdicts grow short as the limit nears, but a phase can bring it near all at once.
        fixed = steps + (FIXED_SECONDS / step.seconds if step.seconds else 0.0)
        ahead = step * steps + self.phases.within(min(fixed, remaining or math.inf))
        seconds_left = end - self._time_margin(seen, end) - ahead.seconds - seen.time
        if seconds_left > 0 or (remaining is not None and remaining <= seen.queued_steps):
            return Ruling(seconds_left=max(0.0, seconds_left))
        return Ruling(None, "time_limit", wording.STOP_REASONS["time_limit"], 0.0)

    def _time_margin(self, seen: Observation, end: float) -> float:
        shortest, longest = TIME_MARGIN_SECONDS
        allocated = end - self._allocation.started
        if seen.grace_seconds is not None:
            return seen.grace_seconds
        if self.phases.checkpoint is not None:
            return shortest + 2 * self.phases.checkpoint.seconds
        guess = min(longest, max(shortest, TIME_MARGIN_SHARE * allocated))
        if self._allocation.is_command:
            guess = min(max(guess, COMMAND_SAVE_SECONDS), COMMAND_TIME_MARGIN_SHARE * allocated)
        return max(guess, min(LARGEST_SHARE * allocated, writing_seconds(seen.parameters)))


def _at_present_draw(seen: Observation, seconds: float = 0.0) -> Cost:
    """Stands in for a step. A reserve is reckoned by its draw, so it lasts a moment at least."""
    return Cost(1.0, seen.watts).lasting(max(seconds, 1e-3))
