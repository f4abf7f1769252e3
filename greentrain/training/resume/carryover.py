"""What a new attempt takes over from those before it, in its folder and in its checkpoint."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.ledger.attempts import History
from greentrain.ledger.lineage import read_earlier, read_lineage, write_earlier
from greentrain.ledger.records import Header, Lineage, Snapshot
from greentrain.settings import Settings
from greentrain.training.resume import checkpoint_run, kept_settings
from greentrain.training.resume.checkpoint_state import Saved


class Reopened(Struct, frozen=True):
    """An attempt that was given up before its first step, since a checkpoint was loaded."""

    run_dir: Path
    header: Header
    last: Snapshot | None  # what its node had used, on the rank that spoke for it


class ResumeRequest(Struct, frozen=True):
    """What a rank brings to a start."""

    saved: Saved | None = None
    reopened: Reopened | None = None


class Carryover(Struct, frozen=True):
    """The lead works it out, and every rank gets it."""

    earlier: Lineage = Lineage(time=0.0)
    # Of the turns that this attempt has had, under `greentrain run`:
    start: float = 0.0
    done_steps: int = 0
    takes_over: bool = False
    is_spent: bool = False  # the budget has stopped the run, and still has no room for it
    is_guess: bool = False  # the first step is only where the last attempt ended
    was_cut: bool = False  # that attempt was interrupted
    may_move: bool = False  # nobody has chosen the folder, and it holds nothing else


def recorded_lineage(run_dir: Path, history: History | None, is_command: bool) -> Lineage:
    """With the settings that this kind of job may keep."""
    lineage = read_lineage(run_dir) if history else Lineage(time=0.0)
    settings = lineage.settings
    if is_command:  # a budget that its script gave is the script's to raise
        settings = (lineage.command_settings, *map(kept_settings.without_budget, settings))
    if not checkpoint_run.is_ours(run_dir):
        settings = tuple(map(kept_settings.without_service, settings))
    return replace(lineage, settings=settings)


def inherit(
    settings: Settings,
    run_dir: Path,
    header: Header,
    history: History | None,
    brought: tuple[Saved | None, checkpoint_run.Trace | None],
    takes_over: bool,
) -> tuple[Settings, Carryover]:
    """The attempt's settings and past. It also puts that past on record."""
    (saved, found), own = brought, recorded_lineage(run_dir, history, header.wrapper)
    earlier, turns = own, None
    if takes_over and own.attempts:
        earlier = read_earlier(run_dir, header.attempt) or Lineage(time=0.0)
        turns = own.attempts[-1]
        settings = kept_settings.with_kept(settings, own.settings[:1], says=False)
    lineages = [own]
    if saved and (origin := saved.origin):
        other = origin.lineage
        if not checkpoint_run.knows(earlier, header.run_id, origin):
            other = (found or checkpoint_run.trace(origin, saved.steps, settings)).lineage
            lineages.append(other)
        earlier = checkpoint_run.adopted(earlier, other, header.run_id, header.identity)
    settings = kept_settings.with_kept(settings, (old for one in lineages for old in one.settings))
    if earlier.attempts:
        with suppress(OSError):  # the lead's totals hold the sum too
            write_earlier(run_dir, header.attempt, earlier)
    done = turns.done_steps if turns else 0
    return settings, Carryover(
        earlier=Lineage(time=0.0, attempts=earlier.attempts, recorded=earlier.recorded),
        start=turns.start if turns else 0.0,
        done_steps=done,
        takes_over=takes_over,
        is_spent=not header.wrapper
        and any(kept_settings.is_spent(settings, one.spent_under) for one in lineages),
        is_guess=header.first_step > 0 and not done,
        was_cut=history is not None and history.status == "interrupted" and not takes_over,
    )
