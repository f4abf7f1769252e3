"""The run's series as CSV, and the pieces that other CSV files are made of."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

from greentrain.core.energy import add_known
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
    parts = (part for part in printable(cell).split(";"))
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(FORMULA_SIGNS) else p for p in parts)


def render(report: Report) -> str:
    columns = ["start", "end", "attempt", "step", "gpu_joules", "host_joules", "facility_joules"]
    columns += ["grams_per_kwh", "operational_grams", "cap_watts", "intensity_filled", "basis"]
    rows = (
        (
            *(utc(time).isoformat(timespec="milliseconds") for time in (r.start_time, r.end_time)),
            *(r.attempt, r.step, r.gpu_joules, r.host_joules),
            r.facility_joules
            if (known := add_known((r.gpu_joules, r.host_joules)) is not None)
            else None,
            r.grams_per_kwh,
            r.grams if known else None,
            r.cap_watts,
            str(r.intensity_filled).lower(),
            report.with_coverage(report.energy.facility_basis),
        )
        for r in report.series
    )
    return csv_text(columns, rows)
