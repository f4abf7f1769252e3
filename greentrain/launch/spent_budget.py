"""Finds a budget that is already used up, so that the command need not start to learn that."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from greentrain.ledger.attempts import read_history
from greentrain.ledger.lineage import read_lineage
from greentrain.ledger.requests import standing, with_changes
from greentrain.settings import Settings
from greentrain.training.log import warn
from greentrain.training.resume import kept_settings
from greentrain.training.resume.carryover import recorded_lineage
from greentrain.training.startup import wrapper_turns


def refuses_start(settings: Settings, warns: bool) -> bool:
    spent = _spent_settings(settings)
    if spent and warns:
        warn(kept_settings.spent_message(spent, "the command is not started"))
    return spent is not None


def warn_if_started_for_nothing(settings: Settings) -> None:
    """For a run that was given no `run_dir`. `settings` name the one that it turned out to have."""
    if settings.run_dir and _spent_settings(settings) and _only_loaded(settings.run_dir):
        warn(
            "The checkpoint's budget was already used up, so the command started for nothing. "
            f"Pass --run-dir {settings.run_dir} to have that checked before it starts."
        )


def _spent_settings(settings: Settings) -> Settings | None:
    """The run's settings, if its budget has stopped it and has not been raised since."""
    run_dir = settings.run_dir
    with suppress(OSError):
        if run_dir and (history := read_history(run_dir)) and not wrapper_turns.is_in_use(history):
            lineage = recorded_lineage(run_dir, history, is_command=True)
            changes = standing(lineage.changes, settings.given)
            settings = kept_settings.with_kept(settings, lineage.settings, warns=False)
            settings, _ = kept_settings.with_changes_kept(settings, changes, warns=False)
            under, own = lineage.spent_under or {}, lineage.command_settings
            own = with_changes(own, standing(lineage.changes, own))
            is_ours = under.get("budget") == own.get("budget")
            return settings if is_ours and kept_settings.is_spent(settings, under) else None
    return None


def _only_loaded(run_dir: Path) -> bool:
    """Whether the command has taken no step from the checkpoint that it loaded."""
    with suppress(OSError):
        attempts = read_lineage(run_dir).attempts
        return len(attempts) > 1 and not attempts[-1].done_steps
    return False
