"""Reasons and notices, as a person reads them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import datetime, timezone

from greentrain.control.cost import TIME, Budget, Cost, Limit
from greentrain.control.forecast import Conflict
from greentrain.control.mixing import Mix, Point, best_mix
from greentrain.control.outlook import Outlook
from greentrain.control.types import Notice, StopReason
from greentrain.core.energy import Lever
from greentrain.core.formatting import format_duration, format_number
from greentrain.settings import Settings

ADVICE_MARGIN = 0.01  # on top of the doubt, so that the figure we name really would do

# The guard has more to say of a budget and of a pause, unless its agent was restarted meanwhile.
STOP_REASONS: dict[StopReason, str] = {
    "budget": "another step could cross the budget",
    "time_limit": "the scheduler's time limit is near, and a checkpoint must fit before it",
    "pause": "a better hour is near",
    "no_answer": "no further step was known to be affordable, and the lead did not answer",
}
NO_TOTAL = Notice(
    "cannot_pace",
    "Without total_steps or total_tokens there is no telling how much work is left, so caps and "
    "precision stay as they are. A budget is kept by stopping in time.",
    warning=False,
)
NO_TOKENS = Notice(
    "no_tokens",
    "total_tokens is set but step() is given no tokens, so the run cannot be paced. "
    "Pass tokens=, or set total_steps.",
)


def name_level(lever: Lever | None, level: float) -> str:
    if lever is None:
        return "full speed"
    if lever.kind == "clock":
        return f"{lever.found * level / 1e6:.0f} MHz"
    return f"{lever.found * level:.0f} W"


def name_goal(settings: Settings) -> str:
    if settings.budget:
        return "the budget of " + " and ".join(map(str, settings.budget))
    goals = ["the deadline"] if settings.deadline is not None else []
    if settings.max_slowdown is not None:
        goals.append(f"a slowdown of {_percent(settings.max_slowdown)}")
    return " and ".join(goals)


def probe_reason(lever: Lever | None, level: float, is_new: bool) -> str:
    return f"measuring what a step costs at {name_level(lever, level)}{'' if is_new else ' again'}"


def mix_reason(settings: Settings, lever: Lever | None, mix: Mix, level: float) -> str:
    name, goal = name_level(lever, level), name_goal(settings)
    if not mix.feasible:
        return f"{name} comes closest to {goal}"
    best = "the fastest way" if settings.budget else "the most frugal way"
    is_spare = level == mix.spare.level
    share = mix.spare_share if is_spare else 1 - mix.spare_share
    if share >= 0.95:
        return f"{name} is {best} to stay within {goal}"
    other = name_level(lever, (mix.keen if is_spare else mix.spare).level)
    return (
        f"{name} for {share:.0%} of the remaining steps, and {other} for the rest, "
        f"is {best} to stay within {goal}"
    )


def precision_reason(conflict: Conflict, lever: Lever | None) -> str:
    means = "even at the best cap" if lever else "with no way to cap"
    if conflict.budget is not None:
        over = conflict.budget.amount.format(conflict.shortfall)
        return f"{means}, the run would be {over} over its budget of {conflict.budget.amount}"
    return f"{means}, the run would miss its deadline by {format_duration(conflict.late_seconds)}"


def stop_reason(budget: Budget) -> str:
    if budget.left <= 0:
        return f"the budget of {budget.amount} is used up"
    return f"what is left of the budget of {budget.amount} is kept for a last checkpoint"


def spent_notice(budget: Budget) -> Notice:
    text = (
        f"The budget of {budget.amount} is spent. Training stops at the next step that all ranks "
        "can agree on, provided that the loop looks at should_stop."
    )
    return Notice(f"budget_exhausted:{budget.amount.dimension}", text)


def crossing_notice(budget: Budget, phase: str | None) -> Notice:
    doing = f"the phase {phase!r}" if phase else "what the job does between its steps"
    text = (
        f"The budget of {budget.amount} is about to be crossed, unless {doing} ends now. It has "
        "taken most of the reserve. Next time, set reserve or announce it with expect_phase."
    )
    return Notice(f"budget_crossing:{budget.amount.dimension}", text)


def dear_checkpoint_notice(budget: Budget, guess: float) -> Notice:
    text = (
        f"A full checkpoint of this model may take {budget.amount.format(guess)}, which is more "
        f"than is kept back from the budget of {budget.amount} on a guess. If yours is that "
        "large, set reserve."
    )
    return Notice("checkpoint_dear", text)


def budget_notice(
    settings: Settings, outlook: Outlook, conflict: Conflict, doubt: float, end_step: int | None
) -> str:
    """`end_step` is None while caps are still being tried."""
    amount = conflict.budget.amount if conflict.budget else ""
    means = "even at the best cap" if outlook.seen.lever else "and nothing can be capped here"
    start = f"The run will not fit its budget of {amount}, {means}"
    needed = _budgets_for(outlook, conflict.step, doubt)
    if end_step is None:
        return f"{start}. A budget of {needed} would do; caps that need less are still being tried."
    return (
        f"{start}: it will {_ending(settings, outlook, end_step)}. A budget of {needed} would do."
    )


def closer_notice(
    settings: Settings, outlook: Outlook, conflict: Conflict, doubt: float, end_step: int
) -> str:
    return (
        f"At the best cap, the run will {_ending(settings, outlook, end_step)}. "
        f"A budget of {_budgets_for(outlook, conflict.step, doubt)} would do."
    )


def _ending(settings: Settings, outlook: Outlook, end_step: int) -> str:
    total = round(outlook.seen.steps_done + outlook.remaining)
    outcome = "stop" if settings.on_exhausted == "stop" else "use up its budget"
    return f"{outcome} near step {end_step} of {total}"


def tight_notice(budget: Budget) -> Notice:
    text = f"The budget of {budget.amount} is very tight: the run may stop just short of its end."
    return Notice("budget_tight", text)


def deadline_notice(
    settings: Settings, outlook: Outlook, conflict: Conflict, doubt: float, points: Sequence[Point]
) -> str:
    work_seconds = conflict.step.seconds * outlook.remaining
    extra = conflict.late_seconds + (doubt + 2 * ADVICE_MARGIN) * work_seconds
    if settings.deadline is not None and settings.deadline.relative:
        enough = format_duration(settings.deadline.seconds + extra)
    else:
        moment = datetime.fromtimestamp((outlook.deadline or 0.0) + extra + 60, timezone.utc)
        enough = f"{moment:%Y-%m-%d %H:%M} UTC"
    late = format_duration(conflict.late_seconds)
    seconds = outlook.remaining_seconds_allowed() / outlook.remaining
    in_time = best_mix(points, [Limit(TIME, seconds / (1 + doubt))], fastest=False)
    if not outlook.budgets or not in_time.feasible:
        return f"The run will miss its deadline by about {late}. A deadline of {enough} would do."
    return (
        f"To keep its budget, which outranks the deadline, the run will end about {late} late. "
        f"A deadline of {enough} would do, "
        f"or a budget of {_budgets_for(outlook, in_time.step, doubt)}."
    )


def slowdown_notice(
    outlook: Outlook, limit: float, slowdown: float, within: Cost, doubt: float
) -> Notice:
    """`within` is the most frugal step that would keep the limit."""
    text = (
        f"To keep its budget, which outranks max_slowdown={_percent(limit)}, the run will take "
        f"about {_percent(slowdown)} longer. "
        f"A budget of {_budgets_for(outlook, within, doubt)} would keep both."
    )
    return Notice("slowdown_exceeded", text)


def barred_notice(lever: Lever | None, level: float) -> Notice:
    text = f"{name_level(lever, level)} was asked for but did not take effect, so it is not used."
    return Notice("level_refused", text)


def _budgets_for(outlook: Outlook, step: Cost, doubt: float) -> str:
    """What each budget that is too small would have to be, to pay for all steps at this cost."""
    dearer = step * (1 + math.hypot(doubt, outlook.warming) + ADVICE_MARGIN)
    shortfalls = [(budget.amount, outlook.shortfall(budget, dearer)) for budget in outlook.budgets]
    short = [pair for pair in shortfalls if pair[1] > 0] or [(shortfalls[0][0], 0.0)]
    return " and ".join(amount.format(amount.value + more) for amount, more in short)


def _percent(ratio: float) -> str:
    return f"{format_number(100 * ratio, 2)}%"
