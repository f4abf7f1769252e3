"""The page's charts of the loss against energy and against carbon."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby

from greentrain.core.formatting import CARBON_UNITS, ENERGY_UNITS, fitting_unit
from greentrain.report.model import LossPoint, Report
from greentrain.report.render.html.geometry import XY, Axis, Chart
from greentrain.report.text.figures import loss_kinds

_START_SHARE = 0.02  # of the steps: the loss in them may run off the top of the chart
_MOST_DOTS = 60


def loss_charts(report: Report) -> Iterator[Chart]:
    joules, grams = report.energy.facility_joules, report.emissions.operational_grams
    if joules:
        across = _axis(joules, ENERGY_UNITS, f"of facility energy ({report.energy.facility_basis})")
        yield from _chart(report, "Loss against energy", across, "facility_joules")
    if grams:
        across = _axis(grams, CARBON_UNITS, f"({report.emissions.basis})")
        yield from _chart(report, "Loss against carbon", across, "grams")
    if not joules:
        across = Axis.for_time(report.duration_seconds)
        yield from _chart(report, "Loss against time", across, "seconds")


def _axis(whole: float, units: Mapping[str, float], about: str) -> Axis:
    unit = fitting_unit(whole, units)
    return Axis(0.0, whole, f"{unit.name} {about}", unit.size)


def _chart(report: Report, title: str, across: Axis, spent: str) -> Iterator[Chart]:
    curves, target = loss_kinds(report), report.target_loss
    if not (shown := _shown_values(report)):
        return
    low, high = min(shown), max(shown)
    room = 0.08 * max(high - low, 1e-3 * abs(high)) or 1.0
    up = Axis(max(0.0, low - room) if low >= 0 else low - room, high + room, "loss")
    chart = Chart(title, across, up)

    def place(point: LossPoint, value: float | None) -> XY:
        return getattr(point, spent), min(up.high, max(up.low, value or 0.0))

    def draw(points: list[LossPoint], field: str, style: str, name: str) -> None:
        """A loss that was not finite leaves a gap."""
        for is_gap, run in groupby(points, lambda point: getattr(point, field) is None):
            if not is_gap:
                chart.line([place(point, getattr(point, field)) for point in run], style, name)
                name = ""

    if training := report.training_loss:
        draw(training.points, "loss", "gpu faint", "Training")
        draw(training.points, "smoothed", "gpu", "Smoothed")
    if held_out := report.eval_loss:
        draw(held_out.points, "loss", "cap", "Held-out")
        if len(held_out.points) <= _MOST_DOTS:
            chart.dots((place(p, p.loss) for p in held_out.points if p.loss is not None), "cap")
    points = (point for curve in curves.values() for point in curve.points)
    chart.rules((getattr(p, spent) for p in points if p.loss is None), "bad", "Not finite", 50)
    if target is not None:
        chart.line([(0.0, target), (across.high, target)], "plan", f"Target {target:g}")
        reached = (curve.reached for curve in curves.values())
        chart.dots((place(p, p.smoothed) for p in reached if p), "good", "Reached")
    yield chart


def _shown_values(report: Report) -> list[float]:
    """What the axis must span. Neither the first steps nor a spike may flatten all the rest."""
    values = []
    for curve in loss_kinds(report).values():
        points = [point for point in curve.points if point.smoothed is not None]
        start = _START_SHARE * curve.points[-1].step
        later = [point.smoothed or 0.0 for point in points if point.step >= start]
        values += later or [point.smoothed or 0.0 for point in points]
    return [*values, report.target_loss] if values and report.target_loss is not None else values
