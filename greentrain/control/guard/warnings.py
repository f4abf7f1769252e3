"""What the user must hear about a budget, whatever the controller plans."""

from __future__ import annotations

from collections.abc import Iterator

from greentrain.control.types import Notice, Observation
from greentrain.settings import Settings


def alarms(settings: Settings, seen: Observation) -> Iterator[Notice]:
    for budget in settings.budget:
        spent = getattr(seen.spent, budget.dimension)
        if spent >= budget.value and settings.on_exhausted == "warn":
            yield Notice(
                f"budget_exhausted:{budget.dimension}",
                f"The budget of {budget} is used up. The run goes on, as on_exhausted is 'warn'.",
            )
        counts_gpus_only = budget.dimension == "gpu_seconds" or (
            settings.scope == "gpu" and budget.dimension in ("joules", "grams")
        )
        if counts_gpus_only and spent == 0 and seen.mark.step > 2 and seen.mark.seconds > 2:
            yield Notice(
                "budget-unmeasured",
                f"The budget of {budget} counts GPUs only, and none is measured, so it will never "
                "be reached. Set scope to 'it', or run `greentrain doctor`.",
            )
    if settings.has_goal and settings.total_steps and seen.steps_done > settings.total_steps:
        yield Notice(
            "past-total",
            f"The run has passed its total_steps of {settings.total_steps:,}, which counts all "
            "attempts, so it can no longer be paced. To start afresh, use a new run_dir.",
        )
