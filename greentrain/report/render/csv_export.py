"""The run's series as CSV, and the pieces that other CSV files are made of."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

from greentrain.core.formatting import printable, utc
from greentrain.report.model import Report

Cell = str | float | None
FORMULA_SIGNS = ("=", "+", "-", "@")


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    return csv_lines([columns, *([guarded(cell) for cell in row] for row in rows)])


def csv_lines(rows: Iterable[Sequence[Cell]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def guarded(cell: Cell) -> Cell:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if not isinstance(cell, str):
        return cell
    # Where semicolons part the columns, a spreadsheet starts a new cell after each of them.
    parts = printable(cell).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(FORMULA_SIGNS) else p for p in parts)


def render(report: Report) -> str:
    columns = ["start", "end", "attempt", "step", "gpu_joules", "host_joules", "facility_joules"]
    columns += ["grams_per_kwh", "operational_grams", "cap_watts", "intensity_filled", "basis"]
    columns += ["loss", "eval_loss"]
    basis, rows = report.with_coverage(report.energy.facility_basis), []
    for r in report.series:
        times = (utc(t).isoformat(timespec="milliseconds") for t in (r.start_time, r.end_time))
        is_known = r.gpu_joules is not None or r.host_joules is not None
        joules, grams = (r.facility_joules, r.grams) if is_known else (None, None)
        figures = (r.gpu_joules, r.host_joules, joules, r.grams_per_kwh, grams, r.cap_watts)
        filled = str(r.intensity_filled).lower()
        rows.append((*times, r.attempt, r.step, *figures, filled, basis, r.loss, r.eval_loss))
    return csv_text(columns, rows)
