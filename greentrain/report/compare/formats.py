"""A comparison of runs in each of its formats."""

from __future__ import annotations

from msgspec import to_builtins
from msgspec.structs import asdict
from rich import box
from rich.console import Group, RenderableType

from greentrain.core.formatting import utc
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.terminal import plain, table
from greentrain.report.compare.concurrent_runs import RECORDED_TWICE
from greentrain.report.compare.page import render_page
from greentrain.report.compare.run_line import SUMMED_FIGURES, RunLine
from greentrain.report.compare.runs import Comparison
from greentrain.report.compare.text import BASIS_KEY, findings, text_table
from greentrain.report.render import json_export
from greentrain.report.render.csv_export import Cell, csv_text
from greentrain.report.render.latex import latex_paragraph, latex_table
from greentrain.report.render.markdown import (
    markdown_document,
    markdown_list,
    markdown_table,
    markdown_text,
)
from greentrain.report.render.table import FILE_COLUMNS, as_plain_text, short_list
from greentrain.report.text.figures import tags_text

LATEX_CHARACTERS = 72  # about what a line of an article holds in a table's small type
LATEX_ROWS = 20  # of runs, and of groups: together they fill a page
TERMINAL_ROWS = 50


def for_terminal(comparison: Comparison, width: int) -> RenderableType:
    columns, (runs, totals) = text_table(comparison, width, TERMINAL_ROWS)
    shown = table(columns, runs)
    shown.box = box.HORIZONTALS
    shown.add_section()
    for row in totals:
        shown.add_row(*map(plain, row), style="bold")
    notes = [*comparison.notes[:1], BASIS_KEY, *comparison.notes[1:]]
    return Group(shown, *map(plain, findings(comparison)), *short_list("Notes", notes))


def _table(comparison: Comparison) -> str:
    return as_plain_text(for_terminal(comparison, FILE_COLUMNS))


def _json(comparison: Comparison) -> str:
    try:
        return json_export.render(comparison)
    except UnicodeEncodeError:  # in a path
        return json_export.render(without_surrogates(to_builtins(comparison)))


def _markdown(comparison: Comparison) -> str:
    columns, (runs, totals) = text_table(comparison)
    return markdown_document(
        markdown_table(columns, [*runs, *totals]),
        markdown_list([*findings(comparison), *comparison.notes, BASIS_KEY]),
        *(["### Methods", markdown_text(comparison.paragraph)] if comparison.paragraph else []),
    )


def _latex(comparison: Comparison) -> str:
    columns, groups = text_table(comparison, LATEX_CHARACTERS, LATEX_ROWS)
    caption = " ".join([*comparison.notes, BASIS_KEY])
    return latex_paragraph(comparison.paragraph) + latex_table(columns, groups, caption)


def _csv(comparison: Comparison) -> str:
    """Its rows add up to the total."""
    lines = _group_lines(comparison) if comparison.by else comparison.lines
    return csv_text(RunLine.__struct_fields__, map(_csv_cells, lines))


def _group_lines(comparison: Comparison) -> list[RunLine]:
    """With a last line for what runs of different groups have each recorded."""
    groups, total = comparison.groups, asdict(comparison.total)
    rest = {
        name: total[name] - sum(getattr(group, name) or 0.0 for group in groups)
        for name in SUMMED_FIGURES
        if total[name] is not None
    }
    doubled = {name: value for name, value in rest.items() if value < -1e-9 * total[name]}
    return [*groups, RunLine(name=RECORDED_TWICE, **doubled)] if doubled else groups


def _csv_cells(line: RunLine) -> list[Cell]:
    cells = asdict(line)
    for name in ("start_time", "end_time"):
        if cells[name] is not None:
            cells[name] = utc(cells[name]).isoformat(timespec="milliseconds")
    cells["tags"] = tags_text(line.tags)
    return list(cells.values())


FORMATS = {
    "table": _table,
    "json": _json,
    "markdown": _markdown,
    "latex": _latex,
    "csv": _csv,
    "html": render_page,
}
