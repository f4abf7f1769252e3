"""The one place that decides a stop.

Ranks hold a *last step* that every budget can pay for even if steps cost twice as much from now on.
Each observation moves it on. Ranks that reach it wait and ask. Only then, with the GPUs' queues
empty and the meters read, is a run stopped for its budget. The time limit goes by the clock.
"""

from __future__ import annotations

import math

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.cost import NOTHING, Budget, Cost, read_budgets, read_slices
from greentrain.control.guard.phases import PHASE_MARGIN, Phases
from greentrain.control.guard.recent_steps import RecentSteps
from greentrain.control.guard.reserve import (
    AT_STOP_SHARE,
    COMMAND_SAVE_SECONDS,
    LARGEST_SHARE,
    SAVE_DRAW_RATIO,
    SAVE_SECONDS,
    WORST_CASE,
    Reserve,
    exit_after,
    writing_seconds,
)
from greentrain.control.types import STOP_REASONS, Observation, Pause, StopReason

MAX_STEP = 2**53
# Until a step's cost is sure, ranks may take the first steps, or this many times those done.
FIRST_STEPS, UNPRICED_GROWTH = 3, 4
ORDER_STEPS = 3  # from an order to stop, to the step at which all ranks follow it
FIXED_SECONDS = 10.0  # of steps that verdicts may already have allowed
SIGNAL_SECONDS = 0.5  # from an order to stop, to a command that hears of it
SAFE_STEPS_ERROR = 1 / 16  # share at which their bisection stops; the next observation moves on
# Before the time limit, until a checkpoint is timed: a share of the allocation, within bounds.
TIME_MARGIN_SHARE = 0.02
TIME_MARGIN_SECONDS = (10.0, 600.0)  # the least and the most
UNTIMED_RATIO = 10  # times its guess: an evaluation that outlasts the limit loses the checkpoint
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
    resume_time: float | None = None


class Guard:
    """Rules on each observation: how far the ranks may go, and whether they must stop."""

    def __init__(self, allocation: Allocation) -> None:
        self.phases = Phases()
        self.recent = RecentSteps()
        self.allocation = allocation
        self._start_up = NOTHING  # of a command, up to its first step

    def observe(self, seen: Observation) -> None:
        if not seen.newest_step and (self.allocation.is_command or self.allocation.in_command):
            since = seen.time - self.allocation.started - self._start_up.seconds
            # An agent that has just taken over knows no present draw, but what was spent so far.
            draw = at_present_draw(seen) if seen.watts else _so_far(seen)
            self._start_up += draw.lasting(since)
        self.recent.observe(seen)
        self.phases.observe(seen, self.recent.step or NOTHING)

    def reserve(self, seen: Observation, step: Cost) -> Reserve:
        is_command = self.allocation.is_command
        least = COMMAND_SAVE_SECONDS if is_command else SAVE_SECONDS
        save_seconds = least + SAVE_DRAW_RATIO * writing_seconds(seen.parameters)
        return Reserve(
            step=step,
            phases=self.phases,
            lag_seconds=seen.lag_seconds + SIGNAL_SECONDS * is_command,
            stall=self.recent.longest_stall,
            save_seconds=save_seconds,
            exit_seconds=save_seconds * self.allocation.in_command,
            # A command that takes no steps is all start-up, and must not be stopped for that.
            slow_exit=exit_after(self._start_up, step) if seen.newest_step else NOTHING,
            grace_seconds=seen.grace_seconds,
        )

    def rule(self, seen: Observation, planned: Cost | None, pause: Pause | None) -> Ruling:
        """`planned` is the dearest step that the controller's orders may lead to."""
        remaining, budgets = remaining_steps(seen), read_budgets(seen) if seen.goal.stops else []
        rulings = [self._for_budget(seen, one, planned, remaining) for one in budgets]
        rulings += [self._for_slice(seen, one, planned, remaining) for one in read_slices(seen)]
        if seen.goal.stopped_by and (remaining is None or remaining > seen.queued_steps):
            rulings.append(Ruling(None, "request", f"{seen.goal.stopped_by} asked for it", 0.0))
        rulings.append(self._for_time_limit(seen, remaining))
        if pause:
            rulings.append(Ruling(stop="pause", reason=pause.reason, resume_time=pause.resume_time))
        first = next((ruling for ruling in rulings if ruling.stop), Ruling())
        limits = (ruling.last_step for ruling in rulings if ruling.last_step is not None)
        seconds_left = min(ruling.seconds_left for ruling in rulings)
        return replace(first, last_step=min(limits, default=None), seconds_left=seconds_left)

    def priced_step(self, seen: Observation, planned: Cost | None = None) -> Cost | None:
        step = self.recent.step or planned
        if self.allocation.is_command:  # it may take no steps, or do dearer things between them
            return at_present_draw(seen, step.seconds if step else 0.0)
        return step

    def has_room_at_stop(self, seen: Observation) -> bool:
        """For the phases that a stop sets off. They must not cost the checkpoint, or a budget."""
        reserve = self.reserve(seen, self.recent.step or at_present_draw(seen))
        for budget in (read_budgets(seen) if seen.goal.stops else []) + read_slices(seen):
            checkpoint = reserve.checkpoint(budget) or reserve.to_finish(budget) / 2
            if budget.left < reserve.at_stop(budget) + checkpoint:
                return False
        end = self.allocation.time_limit
        if end is None or end <= self.allocation.started:
            return True
        needed, margin = self.phases.at_stop.seconds, self._time_margin(seen, end)
        if self.phases.is_at_stop_measured:
            return end - seen.time > needed + margin / 2
        return end - seen.time > UNTIMED_RATIO * (needed + margin)

    def _for_budget(
        self, seen: Observation, budget: Budget, planned: Cost | None, remaining: float | None
    ) -> Ruling:
        step, is_command = self.priced_step(seen, planned), self.allocation.is_command
        reserve, done = self.reserve(seen, step or at_present_draw(seen)), seen.finished_step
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
            reason = f"what is left of the budget of {budget.amount} is kept for a last checkpoint"
            reason = reason if budget.left > 0 else f"the budget of {budget.amount} is used up"
            return Ruling(last_step, "budget", reason, 0.0)
        return Ruling(last_step, seconds_left=seconds_left)

    def _for_slice(
        self, seen: Observation, budget: Budget, planned: Cost | None, remaining: float | None
    ) -> Ruling:
        """At the end of a slice, ranks wait for the next. They stop only if none is to come."""
        ruling = self._for_budget(seen, budget, planned, remaining)
        if ruling.stop and seen.allowance and seen.allowance.end:
            return replace(ruling, stop="allowance", reason=seen.allowance.end)
        return replace(ruling, stop=None, reason="")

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
        while high - low > int(SAFE_STEPS_ERROR * low):
            middle = (low + high + 1) // 2
            cost = worst * middle + budget.rate.of(self.phases.within(middle)) * PHASE_MARGIN
            low, high = (middle, high) if cost <= room else (low, middle - 1)
        return max(1, low)

    def _for_time_limit(self, seen: Observation, remaining: float | None) -> Ruling:
        end = self.allocation.time_limit
        if end is None or end <= self.allocation.started:  # an old variable, or extended since
            return Ruling()
        step, steps = self.recent.step or NOTHING, seen.queued_steps + ORDER_STEPS
        # Verdicts grow short as the limit nears, but a phase can bring it near all at once.
        fixed = steps + (FIXED_SECONDS / step.seconds if step.seconds else 0.0)
        ahead = step * steps + self.phases.within(min(fixed, remaining or math.inf))
        most = AT_STOP_SHARE * (end - self.allocation.started)
        if self.phases.is_at_stop_measured and self.phases.at_stop.seconds < most:
            ahead += self.phases.at_stop * PHASE_MARGIN
        seconds_left = end - self._time_margin(seen, end) - ahead.seconds - seen.time
        if seconds_left > 0 or (remaining is not None and remaining <= seen.queued_steps):
            return Ruling(seconds_left=max(0.0, seconds_left))
        return Ruling(None, "time_limit", STOP_REASONS["time_limit"], 0.0)

    def _time_margin(self, seen: Observation, end: float) -> float:
        shortest, longest = TIME_MARGIN_SECONDS
        allocated = end - self.allocation.started
        if seen.grace_seconds is not None:
            return seen.grace_seconds
        if self.phases.checkpoint is not None:
            return shortest + 2 * self.phases.checkpoint.seconds
        guess = min(longest, max(shortest, TIME_MARGIN_SHARE * allocated))
        if self.allocation.is_command:
            guess = min(max(guess, COMMAND_SAVE_SECONDS), COMMAND_TIME_MARGIN_SHARE * allocated)
        return max(guess, min(LARGEST_SHARE * allocated, writing_seconds(seen.parameters)))


def remaining_steps(seen: Observation) -> float | None:
    """After those that the GPUs have done. None without a total, or once it is passed."""
    steps = seen.steps_to_total(seen.mark.tokens / max(1, seen.mark.step))
    remaining = -math.inf if steps is None else steps - (seen.finished_step - seen.mark.step)
    return math.ceil(remaining - 1e-9) if remaining > -1 else None


def at_present_draw(seen: Observation, seconds: float = 0.0) -> Cost:
    """Stands in for a step. A reserve is reckoned by its draw, so it lasts a moment at least."""
    return Cost(1.0, seen.watts).lasting(max(seconds, 1e-6))


def _so_far(seen: Observation) -> Cost:
    """The whole run, over all attempts."""
    return Cost(seen.spent.node_seconds / max(1, seen.per_second.node_seconds), seen.spent.joules)
