"""Comparing runs by what each took to reach the same loss."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from greentrain.core.formatting import format_loss, listed
from greentrain.report.analysis.losses import may_be_sooner, with_target
from greentrain.report.model import LossCurve, Report, RunLine


def only_new_bests(report: Report) -> Report:
    """Other points cannot be the first to reach a loss, and many runs' would fill the memory."""

    def thinned(curve: LossCurve | None) -> LossCurve | None:
        if curve is None:
            return None
        points, best = [], None
        for point in curve.points:
            if point.smoothed is not None and (best is None or point.smoothed < best):
                points.append(point)
                best = point.smoothed
        return replace(curve, points=points)

    return replace(
        report, training_loss=thinned(report.training_loss), eval_loss=thinned(report.eval_loss)
    )


def with_losses(
    runs: Sequence[RunLine], reports: Mapping[str, Report], target: float | None
) -> tuple[list[RunLine], list[str]]:
    """The lines with their losses, and notes. `reports` are by path.

    Each project is compared on its own, since losses of different tasks have nothing in common.
    """
    lines, notes = list(runs), list[str]()
    projects = dict.fromkeys(run.project for run in runs)
    for project in projects:
        found = {
            index: report
            for index, run in enumerate(runs)
            if run.project == project
            and (report := reports.get(run.path))
            and (report.training_loss or report.eval_loss)
        }
        held_out = all(report.eval_loss for report in found.values())
        curves = {at: r.eval_loss if held_out else r.training_loss for at, r in found.items()}
        bests = {at: c.best.smoothed for at, c in curves.items() if c and c.best}
        common = target
        if target is None and len(bests) > 1:
            common = max(best for best in bests.values() if best is not None)
        for index, curve in curves.items():
            if curve := with_target(curve, common):
                lines[index] = _line(runs[index], curve, held_out, common)
                if may_be_sooner(curve, found[index].carried):
                    notes.append(
                        f"{runs[index].name} may have reached the target sooner: "
                        "no losses from before its folder were found."
                    )
        if compared := [lines[index] for index, curve in curves.items() if curve]:
            where = f" in {project or 'no project'}" if len(projects) > 1 else ""
            notes += _notes(compared, where, is_given=target is not None)
    if target is not None and (without := [run.name for run in lines if not run.loss_kind]):
        notes.append(f"No loss to compare was recorded for {listed(without)}.")
    return lines, notes


def _line(run: RunLine, curve: LossCurve, held_out: bool, target: float | None) -> RunLine:
    point = curve.reached
    return replace(
        run,
        loss_kind="held-out" if held_out else "training",
        best_loss=curve.best.smoothed if curve.best else None,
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
    why = "" if is_given else ", the lowest that all reached"
    yield f"{text} The target is {format_loss(target)}{why}; its cost counts every attempt."
    if missed := [run.name for run in runs if run.target_step is None]:
        yield f"Never reached {format_loss(target)}: {listed(missed)}."
