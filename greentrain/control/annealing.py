"""When the learning rate's cooldown begins, and how it follows the forecast to the run's end.

Only a budget's stop gets one. After a time limit, a pause or a signal the run goes on.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from greentrain.control.forecast import Forecasting
from greentrain.control.guard.guard import ORDER_STEPS, Guard
from greentrain.control.outlook import Outlook
from greentrain.control.types import Cooldown, Notice, Observation

COOLDOWN_SHARE = 0.2  # of the steps that the budget pays for; see benchmarks/training/anneal.py
# Times the steps that are cut off, the longest cooldown. So only a forecast that is far off could
# begin one in a run that fits, and a schedule that has all but ended is left nearly as it is.
SHORTFALL_RATIO = 2.0
WAIT_SHARE = 0.3  # of the steps left, for which a cooldown must stay due before it begins
HOPEFUL_SHARE = 0.5  # of its length, while a policy may yet make the run fit
FIRM_SHARE = 0.05  # of the steps left: nothing nearer is changed, since ranks may be on their way
ORDER_SECONDS = 10.0  # the longest that an order takes to reach the ranks
COMMAND_FIRM_SECONDS = 0.5  # more, for a command, whose ranks follow no verdicts
SAVE_SHARE = 0.5  # of the steps left, the most that the checkpoint before a cooldown may cost
FRESH_SHARE = 0.35  # of the steps done: such a checkpoint is saved again only if it is older
LEAST_SCALE = 0.01  # at the end; a few more steps may turn out to be affordable
RISE_GAP = 0.25  # by which the scale must be too low for the steps left, before it rises again
RISE_SHARE = 0.1  # of the steps left or done, whichever are fewer, in which it rises
CALL_OFF_SCALE = 0.5  # above it, a run that turns out to fit goes back to its own schedule

NO_TOTAL = Notice(
    "anneal_no_total",
    "Without total_steps, the run is taken to go on until its budget ends, and is annealed to "
    "that end. If it may finish sooner, set total_steps.",
)


class Annealing:
    """Owns the cooldown. Its steps count over all attempts."""

    def __init__(self, guard: Guard, remembered: Cooldown) -> None:
        self.cooldown = remembered
        self._guard = guard
        self._due_since: int | None = None

    def observe(self, seen: Observation) -> None:
        """A new attempt, or a checkpoint that is loaded, goes on with a cooldown that it is in."""
        counted = (self._guard.allocation.started, seen.steps_done - seen.mark.step)
        if counted != (self.cooldown.attempt_time, self.cooldown.offset):
            kept = (seen.cooldown or self.cooldown).up_to(counted[1] + seen.newest_step)
            self.cooldown = replace(kept, attempt_time=counted[0], offset=counted[1])
            self._due_since = None
        has_begun = self.cooldown.scale_at(seen.steps_done) < 1
        self._guard.phases.extra_checkpoint_step = None if has_begun else self.cooldown.save_step
        if self.cooldown.knots and seen.mark.step and not seen.goal.anneal:
            self.cooldown = replace(self.cooldown, knots=())

    def ordered(self, seen: Observation) -> Cooldown | None:
        return self.cooldown if seen.goal.anneal or self.cooldown.starts else None

    def plan(self, outlook: Outlook, forecasting: Forecasting, may_help: bool) -> list[Notice]:
        seen, offset = outlook.seen, self.cooldown.offset
        is_done = not outlook.remaining and forecasting.forecast is not None
        if is_done or not (seen.goal.anneal and seen.newest_step):
            return []
        now = offset + seen.newest_step
        total = math.ceil(seen.steps_done + outlook.remaining) if outlook.remaining else math.inf
        end = total
        if seen.goal.stops and forecasting.is_cut_off and forecasting.affordable_steps is not None:
            end = min(total, offset + forecasting.affordable_steps)
        firm = self._firm_step(outlook, now, end)
        if self.cooldown.scale_at(firm) < 1:
            return self._follow(seen, firm, end, fits=end == total)
        length = 0.0
        if end < total and forecasting.is_sure:
            length = min(COOLDOWN_SHARE * end, SHORTFALL_RATIO * (total - end))
        self._prepare(outlook, firm, end, length * (HOPEFUL_SHARE if may_help else 1))
        return [NO_TOTAL] if end < total == math.inf else []

    def _firm_step(self, outlook: Outlook, now: int, end: float) -> int:
        """The last step whose scale must stay as it was ordered."""
        ordered = self.cooldown.knots[-1][0] if self.cooldown.knots else math.inf
        per_second = 1 / outlook.reserve.step.seconds
        left = min(end, ordered) - now
        steps = FIRM_SHARE * left if 0 < left < math.inf else 0.0
        if self.cooldown.scale_at(now) < 1:  # orders come less often if the end has moved far off
            steps = max(steps, min(FIRM_SHARE * (end - now), ORDER_SECONDS * per_second))
        if self._guard.allocation.is_command:
            steps += 1 + COMMAND_FIRM_SECONDS * per_second
        return now + int(steps)

    def _prepare(self, outlook: Outlook, firm: int, end: float, length: float) -> None:
        """Before a cooldown: order it and its checkpoint once it is due, or take them back."""
        was, seen = self.cooldown, outlook.seen
        now = was.offset + seen.newest_step
        save_step = was.save_step if was.save_step is not None and was.save_step <= firm else None
        has_saved = save_step is not None and save_step > now - FRESH_SHARE * now
        saving = 0.0 if has_saved else _checkpoint_steps(outlook)
        if saving > SAVE_SHARE * (end - now):
            saving = 0.0
        starts = tuple(start for start in was.starts if start < firm)
        if not length or (end - now - saving) * (1 - WAIT_SHARE) > length:
            self._due_since = None
            knots = tuple(knot for knot in was.knots if was.scale_at(now) < 1 and knot[0] <= firm)
            self.cooldown = replace(was, knots=knots, starts=starts, save_step=save_step)
            return
        since = self._due_since = now if self._due_since is None else self._due_since
        last = end - saving
        start = int(max(firm, last - length, since + WAIT_SHARE * (last - since)))
        if saving:
            save_step = max(firm, (since + start) // 2)
        if save_step is not None:
            # Once its cost is known, the run may fit after all. Ranks must hear of that in time.
            lag = firm - now + seen.queued_steps + ORDER_STEPS
            start = max(start, save_step + int(min(lag, WAIT_SHARE * max(0, end - save_step))))
        self.cooldown = replace(was, starts=(*starts, start), save_step=save_step)
        self._continue(seen, firm, (start, 1.0), (max(int(end), start + 1), LEAST_SCALE))

    def _follow(self, seen: Observation, firm: int, end: float, fits: bool) -> list[Notice]:
        """In a cooldown: aim at the end as it is now. If that is far off, rise again first."""
        scale, left = self.cooldown.scale_at(firm), end - firm
        is_rising = self.cooldown.scale_at(firm + 1) > scale
        ramp = 1 + int(RISE_SHARE * max(0, min(left, firm)))
        if end == math.inf or (fits and (scale > CALL_OFF_SCALE or is_rising)):
            suited = math.inf
        else:
            suited = (left - ramp) / (COOLDOWN_SHARE * max(1, end))
        if suited > scale + RISE_GAP * (not is_rising):
            if not (is_rising or self._guard.recent.is_in_dip):
                down = [(int(end), LEAST_SCALE)] if suited < 1 else []
                self._continue(seen, firm, (firm + ramp, min(1.0, suited)), *down)
                return [_rises_again(firm, self.cooldown)]
        elif (last := (max(int(end), firm + 1), LEAST_SCALE)) != self.cooldown.knots[-1]:
            self._continue(seen, firm, last)
        return []

    def _continue(self, seen: Observation, firm: int, *ahead: tuple[int, float]) -> None:
        """Keep the line up to `firm`. Of the knots that are long past, only the first stays."""
        was = self.cooldown
        kept = [knot for knot in was.knots if knot[0] < firm]
        passed = sum(step < seen.steps_done for step, _ in kept)
        del kept[1 : max(1, passed - 2)]
        if (scale := was.scale_at(firm)) < 1:
            kept.append((firm, scale))
        elif was.scale_at(seen.steps_done) == 1:
            kept = []
        self.cooldown = replace(was, knots=(*kept, *ahead))


def _rises_again(step: int, cooldown: Cooldown) -> Notice:
    start = max(cooldown.starts, default=0)
    text = (
        f"The budget now pays for more steps than the cooldown that began after step {start} was "
        f"laid out for, so the learning rate rises again from step {step}."
    )
    return Notice(f"anneal_rises:{start}", text)


def _checkpoint_steps(outlook: Outlook) -> float:
    """What a checkpoint costs, in steps: one at least."""
    reserve = outlook.reserve
    priced = (one for one in outlook.budgets if one.rate.of(reserve.step) > 0)
    return max([1.0, *(reserve.one_save(one) / one.rate.of(reserve.step) for one in priced)])
