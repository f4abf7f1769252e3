"""Comparing runs by what each took to reach the same loss."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from greentrain.core.formatting import format_loss, listed
from greentrain.report.analysis.summary import BestLosses, RunSummary
from greentrain.report.compare.run_line import RunLine


def with_losses(
    runs: Sequence[RunLine], summaries: Mapping[str, RunSummary], target: float | None
) -> tuple[list[RunLine], list[str]]:
    """The lines with their losses, and notes. `summaries` are by path.

    Each project is compared on its own, since losses of different tasks have nothing in common.
    """
    lines, notes, sooner = list(runs), list[str](), list[str]()
    projects: dict[str | None, dict[int, RunSummary]] = {}
    for index, run in enumerate(runs):
        found = projects.setdefault(run.project, {})
        if (summary := summaries.get(run.path)) and (summary.training_loss or summary.eval_loss):
            found[index] = summary
    for project, found in projects.items():
        # One run that crashed in its first steps must not set the standard for all.
        sound = {at for at, run in found.items() if not run.has_failed} or found.keys()
        held_out = all(found[at].eval_loss for at in sound)
        chosen = {at: r.eval_loss if held_out else r.training_loss for at, r in found.items()}
        curves = {at: curve for at, curve in chosen.items() if curve}
        bests = {at: best for at, curve in curves.items() if (best := curve.best) is not None}
        common = target
        if target is None and len(bests) > 1:
            common = max([bests[at] for at in sound if at in bests] or bests.values())
        for index, curve in curves.items():
            lines[index] = _line(runs[index], curve, held_out, common)
            if common is not None and _may_be_sooner(curve, common, found[index]):
                sooner.append(runs[index].name)
        if curves:
            where = f" in {project or 'no project'}" if len(projects) > 1 else ""
            notes += _notes([lines[at] for at in curves], where, is_given=target is not None)
    if sooner:
        notes.append(
            f"{listed(sooner)} may have reached the target sooner: "
            "no losses from before its folder were found."
        )
    if target is not None and (without := [run.name for run in lines if not run.loss_kind]):
        notes.append(f"No loss to compare was recorded for {listed(without)}.")
    return lines, notes


def _may_be_sooner(curve: BestLosses, target: float, run: RunSummary) -> bool:
    """Whether the target was reached at once, after attempts whose losses could not be read."""
    if run.carried_seconds is None or (first := curve.first_at(math.inf)) is None:
        return False
    return first == curve.first_at(target) and first.seconds > run.carried_seconds


def _line(run: RunLine, curve: BestLosses, held_out: bool, target: float | None) -> RunLine:
    point = None if target is None else curve.first_at(target)
    return replace(
        run,
        loss_kind="held-out" if held_out else "training",
        best_loss=curve.best,
        target_loss=target,
        target_step=point.step if point else None,
        target_seconds=point.seconds if point else None,
        target_facility_joules=point.facility_joules if point else None,
        target_grams=point.grams if point else None,
    )


def _notes(runs: Sequence[RunLine], where: str, is_given: bool) -> Iterator[str]:
    kind, target = runs[0].loss_kind, runs[0].target_loss
    text = f"The loss{where} is the {'smoothed ' * (kind == 'training')}{kind} loss."
    if target is None:
        yield text
        return
    missed = [run.name for run in runs if run.target_step is None]
    why = "" if is_given else f", the lowest that all{' but failed runs' * bool(missed)} reached"
    yield f"{text} The target is {format_loss(target)}{why}; its cost counts every attempt."
    if missed:
        yield f"Never reached {format_loss(target)}: {listed(missed)}."
