"""A comparison of runs in each of its formats."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import msgspec
from rich import box
from rich.console import Group, RenderableType

from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_energy,
    format_large,
    format_number,
    percent,
)
from greentrain.core.terminal import plain, table
from greentrain.report.compare.runs import Comparison
from greentrain.report.model import RunLine
from greentrain.report.render.csv_export import csv_text
from greentrain.report.render.latex import latex_table
from greentrain.report.render.markdown import markdown_document, markdown_list, markdown_table
from greentrain.report.render.table import short_list
from greentrain.report.text.figures import or_unmeasured

LATEX_CHARACTERS = 72  # about what a line of an article holds in a table's small type
_COLUMNS = (
    *("Run", "Status", ">Time", ">GPU-hours", ">Steps"),
    *(">Energy", ">CO2e", ">Share", ">J/token", "Basis"),
)
_LEAST_IMPORTANT_FIRST = (">Share", ">Steps", ">GPU-hours", "Status", ">J/token")
_BASIS_KEY = "Basis of the energy: M measured, E estimated, S simulated, U unmeasured."


def for_terminal(comparison: Comparison, width: int) -> RenderableType:
    columns, (runs, totals), notes = _text_table(comparison).fitted(width)
    shown = table(columns, runs)
    shown.box = box.HORIZONTALS
    shown.add_section()
    for row in totals:
        shown.add_row(*map(plain, row), style="bold")
    return Group(shown, *short_list("Notes", notes))


def _json(comparison: Comparison) -> str:
    return msgspec.json.format(msgspec.json.encode(comparison)).decode() + "\n"


def _markdown(comparison: Comparison) -> str:
    columns, (runs, totals), notes = _text_table(comparison)
    return markdown_document(markdown_table(columns, [*runs, *totals]), markdown_list(notes))


def _latex(comparison: Comparison) -> str:
    columns, groups, notes = _text_table(comparison).fitted(LATEX_CHARACTERS)
    return latex_table(columns, groups, " ".join(notes))


def _csv(comparison: Comparison) -> str:
    return csv_text(RunLine.__struct_fields__, map(msgspec.structs.astuple, comparison.lines))


TEXT_FORMATS = {"json": _json, "markdown": _markdown, "latex": _latex, "csv": _csv}


class TextTable(NamedTuple):
    """A comparison as text. A column whose name starts with ">" holds numbers."""

    columns: list[str]
    groups: list[list[list[str]]]  # the rows of the runs, and those of the totals
    notes: list[str]

    def without(self, names: Collection[str]) -> TextTable:
        kept = [index for index, name in enumerate(self.columns) if name not in names]
        groups = [[[row[index] for index in kept] for row in rows] for rows in self.groups]
        return TextTable([self.columns[index] for index in kept], groups, self.notes)

    def fitted(self, characters: int) -> TextTable:
        """Without as many of the lesser columns as it takes to be this narrow."""
        fitted = self
        for name in _LEAST_IMPORTANT_FIRST:
            rows = [fitted.columns, *(row for group in fitted.groups for row in group)]
            if sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True)) <= characters:
                break
            fitted = fitted.without([name])
        return fitted


def _text_table(comparison: Comparison) -> TextTable:
    """Columns that are empty for every run are left out."""
    whole = comparison.total.operational_grams
    totals = [*comparison.projects, comparison.total]
    groups = [[_cells(line, whole) for line in lines] for lines in (comparison.lines, totals)]
    empty = [name for i, name in enumerate(_COLUMNS) if not any(row[i] for row in groups[0])]
    return TextTable(list(_COLUMNS), groups, [*comparison.notes, _BASIS_KEY]).without(empty)


def _cells(line: RunLine, whole_grams: float | None) -> list[str]:
    grams = line.operational_grams
    return [
        line.name,
        line.status.replace("_", " "),
        "" if line.duration_seconds is None else format_duration(line.duration_seconds),
        format_large(line.gpu_hours) if line.gpu_hours else "",
        "" if line.steps is None else f"{line.steps:,.0f}",
        or_unmeasured(line.facility_joules, format_energy),
        or_unmeasured(grams, format_carbon).removesuffix(" CO2e"),
        percent(grams / whole_grams) if grams is not None and whole_grams else "",
        format_number(line.it_joules_per_token) if line.it_joules_per_token else "",
        "+".join(word[:1].upper() for word in line.basis.split(" + ")),
    ]
