"""What a new attempt takes over from those before it, in its folder and in its checkpoint."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.ledger.attempts import History
from greentrain.ledger.lineage import read_earlier, read_lineage, write_earlier
from greentrain.ledger.records import Change, Header, Lineage, Snapshot
from greentrain.settings import Settings
from greentrain.training.resume import checkpoint_run, kept_settings
from greentrain.training.resume.checkpoint_state import Saved


class Reopened(Struct, frozen=True):
    """An attempt that was given up before its first step, since a checkpoint was loaded."""

    run_dir: Path
    header: Header
    last: Snapshot | None  # what its node had used, on the rank that supervised the agent


class ResumeRequest(Struct, frozen=True):
    """What a rank has loaded before a start."""

    saved: Saved | None = None
    reopened: Reopened | None = None


class Carryover(Struct, frozen=True):
    """What an attempt takes over from the past. The lead works it out, and every rank gets it."""

    earlier: Lineage = Lineage(time=0.0)
    # Under `greentrain run`, the wrapper and the script's Monitors take turns in one attempt.
    takes_over: bool = False
    start: float = 0.0  # of the first turn
    done_steps: int = 0  # in earlier turns
    is_spent: bool = False  # the budget has stopped the run, and has not been raised
    first_step_is_guess: bool = False  # it is only where the last attempt ended
    was_interrupted: bool = False  # the last attempt was
    changes: tuple[Change, ...] = ()  # by `greentrain set`, that are in the attempt's settings
    may_move: bool = False  # the user did not choose the folder, and it holds nothing else


def recorded_lineage(run_dir: Path, history: History | None, is_command: bool) -> Lineage:
    """The folder's past, with only those settings that a script, or else a command, may keep."""
    lineage = read_lineage(run_dir) if history else Lineage(time=0.0)
    if is_command:  # the script may have raised a budget that it set itself
        others = map(kept_settings.without_budget, lineage.settings)
        lineage = replace(lineage, settings=(lineage.command_settings, *others))
    return lineage if checkpoint_run.is_ours(run_dir) else kept_settings.without_services(lineage)


def inherit(
    settings: Settings,
    run_dir: Path,
    header: Header,
    history: History | None,
    saved: Saved | None,
    found: checkpoint_run.FoundRun | None,
    takes_over: bool,
) -> tuple[Settings, Carryover]:
    """The attempt's settings and past. It also puts that past on record."""
    own = recorded_lineage(run_dir, history, header.wrapper)
    earlier, turns, given = own, None, settings.given
    if takes_over and own.attempts:
        earlier = read_earlier(run_dir, header.attempt) or Lineage(time=0.0)
        turns = own.attempts[-1]
        settings = kept_settings.with_kept(settings, own.settings[:1], warns=False)
    lineages = [own]
    if saved and (origin := saved.origin):
        other = origin.lineage
        if not checkpoint_run.includes(earlier, header.run_id, origin):
            other = (found or checkpoint_run.find_run(origin, saved.steps, settings)).lineage
            lineages.append(other)
        earlier = checkpoint_run.joined(earlier, other, header)
    made = next((one.changes for one in lineages if one.attempts), ())
    kept = kept_settings.kept_changes(given, made, header.attempt if takes_over else None)
    settings = kept_settings.with_kept(settings, (old for one in lineages for old in one.settings))
    settings, changes = kept_settings.with_changes_kept(settings, kept, warns=not takes_over)
    if earlier.attempts:
        with suppress(OSError):  # the lead's totals hold the sum too
            write_earlier(run_dir, header.attempt, earlier)
    done = turns.done_steps if turns else 0
    return settings, Carryover(
        earlier=Lineage(time=0.0, attempts=earlier.attempts, recorded=earlier.recorded),
        start=turns.start if turns else 0.0,
        done_steps=done,
        takes_over=takes_over,
        changes=changes,
        is_spent=not header.wrapper
        and any(kept_settings.is_spent(settings, one.spent_under) for one in lineages),
        first_step_is_guess=header.first_step > 0 and not done,
        was_interrupted=history is not None and history.status == "interrupted" and not takes_over,
    )
