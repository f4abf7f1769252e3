"""Telling a resume from a new run that builds on finished work, such as a fine-tune or a trial."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from greentrain.core.energy import Totals
from greentrain.ledger.attempts import History, attempt_history
from greentrain.ledger.requests import standing, with_changes
from greentrain.settings import Settings
from greentrain.training.resume.checkpoint_state import Saved
from greentrain.training.resume.kept_settings import Given


def branches_off(run_dir: Path, history: History, steps: int, settings: Settings) -> bool:
    """Whether a job that loads the run's checkpoint at `steps` needs a run of its own."""
    if settings.name not in (None, history.header.name):
        return True
    if steps >= history.steps:
        return False
    if _has_reached_total(history.header.settings, history.steps, history.tokens):
        return True
    # Another job has gone on from the end of the run, and has not been cut off.
    earlier = (attempt_history(run_dir, number) for number in range(1, history.header.attempt))
    return history.status in ("completed", "budget_exhausted") and any(
        one and one.steps == steps and _has_finished(one) for one in earlier
    )


def has_own_budget(saved: Saved, settings: Settings) -> bool:
    """Whether a budget can only be meant for the work that follows a finished run's.

    It reads only the state and job-wide settings, so that all ranks agree.
    """
    if saved.origin is None or settings.on_exhausted != "stop":
        return False
    lineage = saved.origin.lineage
    then = lineage.settings[0] if lineage.settings else {}
    totals = sum((item.totals for item in lineage.attempts), Totals())
    spent = totals.usage(settings.scope, settings.price)
    before = _read(then, "budget", "price").budget
    return (
        _has_reached_total(then, saved.steps, saved.tokens)
        and not _has_reached_total(settings.given, saved.steps, saved.tokens)
        and any(b not in before and b.value <= getattr(spent, b.dimension) for b in settings.budget)
    )


def may_go_on(history: History, settings: Settings, is_newest: bool) -> bool:
    """Whether a restarted job resumes this run. It may have left cleanly, after a signal."""
    given = history.header.settings
    if history.status != "completed":
        return True
    if not _has_total(given):
        return is_newest and has_same_settings(history, settings)
    return not _has_reached_total(given, history.steps, history.tokens)


def has_same_settings(history: History, settings: Settings) -> bool:
    job, given = history.lead and history.lead.job, settings.public()
    changes = standing(job.changes, given) if job else ()
    return history.header.settings == with_changes(given, changes)


def _has_finished(history: History) -> bool:
    """A loop that ends cleanly short of its total was preempted, and has not finished."""
    given = history.header.settings
    if not _has_total(given):
        return history.status == "completed"
    return _has_reached_total(given, history.steps, history.tokens)


def _has_total(given: Given) -> bool:
    return "total_steps" in given or "total_tokens" in given


def _has_reached_total(given: Given, steps: int, tokens: float) -> bool:
    totals = _read(given, "total_steps", "total_tokens")
    pairs = ((totals.total_steps, steps), (totals.total_tokens, tokens))
    return any(total and done >= total for total, done in pairs)


def _read(given: Given, *names: str) -> Settings:
    with suppress(ValueError):
        return Settings.parse({name: given[name] for name in names if name in given})
    return Settings.parse({})
