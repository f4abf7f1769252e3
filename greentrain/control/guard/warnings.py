"""What the user must hear about a budget, whatever the controller decides."""

from __future__ import annotations

from collections.abc import Iterator

from greentrain.control.cost import Budget, read_budgets, read_slices
from greentrain.control.guard.guard import Guard, at_present_draw
from greentrain.control.guard.reserve import (
    LARGEST_SHARE,
    SAVE_DRAW_RATIO,
    Reserve,
    writing_seconds,
)
from greentrain.control.timing import TICK_SECONDS
from greentrain.control.types import CHECKPOINT_PHASE, Notice, Observation

ALARM_SECONDS = 1.0  # of warning, before a budget is crossed


def warnings(seen: Observation, guard: Guard, observe_seconds: float) -> Iterator[Notice]:
    goal = seen.goal
    for budget in read_budgets(seen):
        amount, dimension = budget.amount, budget.amount.dimension
        if not goal.stops and budget.left <= 0:
            text = f"The budget of {amount} is used up. The run goes on, as on_exhausted is 'warn'."
            yield Notice(f"budget_exhausted:{dimension}", text)
        # `greentrain run` knows better what a command is doing, and tells the user itself.
        if goal.stops and not guard.allocation.is_command:
            yield from _beyond_a_stop(seen, guard, budget, observe_seconds)
        counts_gpus_only = dimension == "gpu_seconds" or (
            goal.scope == "gpu" and dimension in ("joules", "grams")
        )
        is_unspent = getattr(seen.spent, dimension) == 0
        if counts_gpus_only and is_unspent and seen.mark.step > 2 and seen.mark.seconds > 2:
            yield Notice(
                "budget-unmeasured",
                f"The budget of {amount} counts GPUs only, and none is measured, so it will never "
                "be reached. Set scope to 'it', or run `greentrain doctor`.",
            )
    if seen.allowance and seen.allowance.end and any(one.left < 0 for one in read_slices(seen)):
        yield Notice(
            "allowance_crossed",
            "The run has spent more than its allowance gave it. Training stops at the next step "
            "that all ranks can agree on, provided that the loop looks at should_stop.",
        )
    if goal.is_paced and goal.total_steps and seen.steps_done > goal.total_steps:
        yield Notice(
            "past-total",
            f"The run has passed its total_steps of {goal.total_steps:,}, which counts all "
            "attempts, so it can no longer be paced. To start afresh, use a new run_dir.",
        )


def _beyond_a_stop(
    seen: Observation, guard: Guard, budget: Budget, observe_seconds: float
) -> Iterator[Notice]:
    """What no stop can prevent: a phase or a checkpoint that outlasts the reserve."""
    amount, step = budget.amount, guard.recent.step or at_present_draw(seen)
    reserve, draw = guard.reserve(seen, step), budget.rate.of(step.lasting(1.0))
    if budget.left < 0:
        yield Notice(
            f"budget_exhausted:{amount.dimension}",
            f"The budget of {amount} is spent. Training stops at the next step that all ranks "
            "can agree on, provided that the loop looks at should_stop.",
        )
    elif budget.left < _alarm_level(seen, reserve, budget, observe_seconds):
        doing = f"the phase {seen.phase!r}" if seen.phase else "what the job does between its steps"
        yield Notice(
            f"budget_crossing:{amount.dimension}",
            f"The budget of {amount} is about to be crossed, unless {doing} ends now. It has "
            "taken most of the reserve. Next time, set reserve or call expect_phase.",
        )
    save = draw * SAVE_DRAW_RATIO * writing_seconds(seen.parameters)
    if save > LARGEST_SHARE * amount.value and reserve.checkpoint(budget) is None:
        yield Notice(
            "checkpoint_dear",
            f"A full checkpoint of this model may take {amount.format(save)}, which is more than "
            f"is kept back from the budget of {amount} on a guess. If yours is that large, set "
            "reserve.",
        )


def _alarm_level(
    seen: Observation, reserve: Reserve, budget: Budget, observe_seconds: float
) -> float:
    """With less than this left, the budget is about to be crossed."""
    draw, kept = budget.rate.of(reserve.step.lasting(1.0)), reserve.to_finish(budget)
    save = reserve.phases.checkpoint
    has_saved = not seen.phase and reserve.phases.has_just_saved
    if save and save.seconds and (has_saved or seen.phase == CHECKPOINT_PHASE):
        # The checkpoint is meant to use its part of the reserve, and draws less than training.
        kept -= reserve.checkpoint(budget) or 0.0
        draw = max(SAVE_DRAW_RATIO * draw, budget.rate.of(save.lasting(1.0)))
    # In a phase, half of a small reserve can go between two observations.
    unseen = draw * 2 * (observe_seconds + TICK_SECONDS) if seen.phase or has_saved else 0.0
    return min(draw * (ALARM_SECONDS + 2 * observe_seconds), max(kept / 2, unseen))
