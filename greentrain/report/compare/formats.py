"""A comparison of runs in each of its formats."""

from __future__ import annotations

import math

from msgspec import to_builtins
from msgspec.structs import astuple
from rich import box
from rich.console import Group, RenderableType

from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_large,
    format_loss,
    format_number,
    percent,
)
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.terminal import plain, table
from greentrain.report.compare.runs import Comparison
from greentrain.report.model import RunLine
from greentrain.report.render import json_export
from greentrain.report.render.csv_export import csv_text
from greentrain.report.render.latex import latex_table
from greentrain.report.render.markdown import markdown_document, markdown_list, markdown_table
from greentrain.report.render.table import short_list
from greentrain.report.text.figures import energy_text, or_unmeasured

LATEX_CHARACTERS = 72  # about what a line of an article holds in a table's small type
_LEAST_IMPORTANT_FIRST = (
    *(">Share", ">Time to target", ">CO2e to target", ">Steps", ">GPU-hours", "Status"),
    *(">J/sample", ">J/token", ">Time", ">Best loss"),
)
_BASIS_KEY = "Basis of the energy: M measured, E estimated, S simulated, U unmeasured."


def for_terminal(comparison: Comparison, width: int) -> RenderableType:
    columns, (runs, totals), notes = _text_table(comparison, width)
    shown = table(columns, runs)
    shown.box = box.HORIZONTALS
    shown.add_section()
    for row in totals:
        shown.add_row(*map(plain, row), style="bold")
    return Group(shown, *short_list("Notes", notes))


def _json(comparison: Comparison) -> str:
    return json_export.render(without_surrogates(to_builtins(comparison)))  # for the paths


def _markdown(comparison: Comparison) -> str:
    columns, (runs, totals), notes = _text_table(comparison)
    return markdown_document(markdown_table(columns, [*runs, *totals]), markdown_list(notes))


def _latex(comparison: Comparison) -> str:
    columns, groups, notes = _text_table(comparison, LATEX_CHARACTERS)
    return latex_table(columns, groups, " ".join(notes))


def _csv(comparison: Comparison) -> str:
    return csv_text(RunLine.__struct_fields__, map(astuple, comparison.lines))


TEXT_FORMATS = {"json": _json, "markdown": _markdown, "latex": _latex, "csv": _csv}


def _text_table(
    comparison: Comparison, width: float = math.inf
) -> tuple[list[str], list[list[list[str]]], list[str]]:
    """The columns, the rows of the runs and of the totals, and the notes.

    Columns that are empty for every run are left out, and so are lesser ones beyond `width`.
    """
    whole = comparison.total.operational_grams
    runs = [_cells(line, whole) for line in comparison.lines]
    totals = [_cells(line, whole) for line in (*comparison.projects, comparison.total)]
    widths = {
        name: 2 + max(len(name), *(len(row[name]) for row in (*runs, *totals)))
        for name in totals[0]
        if any(row[name] for row in runs)
    }
    for name in _LEAST_IMPORTANT_FIRST:
        if sum(widths.values()) > width:
            widths.pop(name, None)
    groups = [[[row[name] for name in widths] for row in rows] for rows in (runs, totals)]
    return list(widths), groups, [*comparison.notes, _BASIS_KEY]


def _to_target(line: RunLine) -> dict[str, str]:
    energy, carbon, time = "" if line.target_loss is None else "not reached", "", ""
    if line.target_seconds is not None:
        energy, time = (
            energy_text(line.target_facility_joules),
            format_duration(line.target_seconds),
        )
        carbon = or_unmeasured(line.target_grams, format_carbon).removesuffix(" CO2e")
    return {">To target": energy, ">CO2e to target": carbon, ">Time to target": time}


def _cells(line: RunLine, whole_grams: float | None) -> dict[str, str]:
    """By column. One whose name starts with ">" holds numbers."""
    grams, per_sample = line.operational_grams, line.it_joules_per_sample
    return {
        "Run": line.name,
        "Status": line.status.replace("_", " "),
        ">Time": "" if line.duration_seconds is None else format_duration(line.duration_seconds),
        ">GPU-hours": format_large(line.gpu_hours) if line.gpu_hours else "",
        ">Steps": "" if line.steps is None else f"{line.steps:,.0f}",
        ">Energy": energy_text(line.facility_joules),
        ">CO2e": or_unmeasured(grams, format_carbon).removesuffix(" CO2e"),
        ">Share": percent(grams / whole_grams) if grams is not None and whole_grams else "",
        ">J/token": format_number(line.it_joules_per_token) if line.it_joules_per_token else "",
        ">J/sample": format_number(per_sample) if per_sample else "",
        ">Best loss": "" if line.best_loss is None else format_loss(line.best_loss),
        **_to_target(line),
        "Basis": "+".join(word[:1].upper() for word in line.basis.split(" + ")),
    }
