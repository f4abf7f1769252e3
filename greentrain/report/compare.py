"""Runs side by side, from run directories and from CodeCarbon's `emissions.csv` files."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from greentrain.energy import add_known
from greentrain.errors import LedgerError
from greentrain.ledger import layout
from greentrain.report.build import load_run
from greentrain.report.figures import or_unmeasured
from greentrain.report.meters import join_bases
from greentrain.report.model import Report
from greentrain.report.words import count, large, listed, percent
from greentrain.tables import Row, Table, read_table
from greentrain.units import (
    JOULES_PER_KWH,
    format_carbon,
    format_duration,
    format_energy,
    format_number,
)

CODECARBON = "CodeCarbon"
_NO_ID = "no id:"
_COLUMNS = (
    *("Run", "Status", ">Time", ">GPU-hours", ">Steps"),
    *(">Energy", ">CO2e", ">Share", ">J/token", "Basis"),
)
_LEAST_IMPORTANT_FIRST = (">Share", ">Steps", ">GPU-hours", "Status", ">J/token")
_BASIS_KEY = "Basis of the energy: M measured, E estimated, S simulated, U unmeasured."
_SUMMED = (
    "duration_seconds",
    "gpu_hours",
    "steps",
    "tokens",
    "facility_joules",
    "operational_grams",
)


class RunLine(Struct, frozen=True, kw_only=True):
    name: str
    project: str | None = None
    run_id: str = ""
    path: str = ""
    status: str = ""
    basis: str
    duration_seconds: float | None
    gpu_hours: float | None
    steps: float | None = None
    tokens: float | None = None
    facility_joules: float | None
    operational_grams: float | None
    it_joules_per_token: float | None = None
    covers: str | None = None  # where some of the job's ranks were not measured


class Comparison(Struct, frozen=True):
    runs: list[RunLine]
    projects: list[RunLine]  # a total for each project, if there are several
    total: RunLine
    notes: list[str]


def compare_runs(paths: Iterable[Path], **repricing: object) -> Comparison:
    """A run that is named twice, or is also in a CSV file, counts once."""
    found = [line for path in _expanded(paths) for line in _lines(path, repricing)]
    best: dict[str, RunLine] = {}
    for line in found:
        if line.run_id not in best or _completeness(line) > _completeness(best[line.run_id]):
            best[line.run_id] = line
    runs = list(best.values())
    names = list(dict.fromkeys(run.project for run in runs))
    projects = [
        _total(name or "No project", [run for run in runs if run.project == name]) for name in names
    ]
    notes = list(_notes(runs, len(found), any(repricing.values())))
    return Comparison(runs, projects if len(projects) > 1 else [], _total("Total", runs), notes)


class Grid(NamedTuple):
    """A comparison as text. A column whose name starts with ">" holds numbers."""

    columns: list[str]
    groups: list[list[list[str]]]  # the rows of the runs, and those of the totals
    notes: list[str]

    def without(self, names: Collection[str]) -> Grid:
        kept = [index for index, name in enumerate(self.columns) if name not in names]
        groups = [[[row[index] for index in kept] for row in rows] for rows in self.groups]
        return Grid([self.columns[index] for index in kept], groups, self.notes)

    def fitted(self, characters: int) -> Grid:
        """Without as many of the lesser columns as it takes to be this narrow."""
        grid = self
        for name in _LEAST_IMPORTANT_FIRST:
            rows = [grid.columns, *(row for group in grid.groups for row in group)]
            if sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True)) <= characters:
                break
            grid = grid.without([name])
        return grid


def comparison_grid(comparison: Comparison) -> Grid:
    """Columns that are empty for every run are left out."""
    whole = comparison.total.operational_grams
    totals = [*comparison.projects, comparison.total]
    groups = [[_cells(line, whole) for line in lines] for lines in (comparison.runs, totals)]
    empty = [name for i, name in enumerate(_COLUMNS) if not any(row[i] for row in groups[0])]
    return Grid(list(_COLUMNS), groups, [*comparison.notes, _BASIS_KEY]).without(empty)


def _cells(line: RunLine, whole_grams: float | None) -> list[str]:
    grams = line.operational_grams
    return [
        line.name,
        line.status.replace("_", " "),
        "" if line.duration_seconds is None else format_duration(line.duration_seconds),
        large(line.gpu_hours) if line.gpu_hours else "",
        "" if line.steps is None else f"{line.steps:,.0f}",
        or_unmeasured(line.facility_joules, format_energy),
        or_unmeasured(grams, format_carbon).removesuffix(" CO2e"),
        percent(grams / whole_grams) if grams is not None and whole_grams else "",
        format_number(line.it_joules_per_token) if line.it_joules_per_token else "",
        "+".join(word[0].upper() for word in line.basis.split(" + ")),
    ]


def _expanded(paths: Iterable[Path]) -> Iterator[Path]:
    """A folder of runs stands for each of them."""
    for path in paths:
        if not path.exists():
            raise LedgerError(f"{path} does not exist. Give run directories or emissions.csv files")
        # A job that failed as it started leaves a folder with no ledger.
        ledgers = path.glob(f"*/attempt-*/*{layout.LEDGER_SUFFIX}") if path.is_dir() else ()
        inner = sorted({found.parents[1] for found in ledgers})
        yield from inner if inner and not layout.attempt_numbers(path) else [path]


def _lines(path: Path, repricing: dict[str, object]) -> list[RunLine]:
    if path.is_dir():
        return [_run_line(load_run(path, rows=1, progress=None, **repricing), path)]
    table = read_table(path, ("duration", "emissions", "energy_consumed"))
    if not table.rows:
        raise LedgerError(f"{path} holds no runs")
    return [_codecarbon_line(table, row) for row in table.rows]


def _run_line(report: Report, path: Path) -> RunLine:
    part = report.coverage
    return RunLine(
        name=report.name,
        project=report.project,
        run_id=report.run_id,
        path=str(path),
        status=report.status,
        basis=report.energy.facility_basis,
        duration_seconds=report.duration_seconds,
        gpu_hours=report.gpu_hours,
        steps=report.steps if report.steps_counted else None,
        tokens=report.tokens or None,
        facility_joules=report.energy.facility_joules,
        operational_grams=report.emissions.operational_grams,
        it_joules_per_token=report.throughput.joules_per_token,
        covers=part.label if part and part.covered_ranks < part.ranks else None,
    )


def _codecarbon_line(table: Table, row: Row) -> RunLine:
    names = ("duration", "energy_consumed", "emissions", "gpu_count")
    seconds, kwh, kilograms, gpus = values = [table.number(row, name) for name in names]
    if any(value is not None and not 0 <= value < 1e15 for value in values):
        raise table.error(row, "a duration, energy or emission is negative or impossibly large")
    project = table.text(row, "project_name").removeprefix("'")
    run_id = table.text(row, "run_id")
    # The file does not say which of its parts were measured. Ours do say if they are not real.
    basis = "simulated" if "simulated" in table.text(row, "gpu_model") else "estimated"
    return RunLine(
        name=f"{project or table.path.stem} {run_id[:8] or f'line {row.line}'}",
        project=project or None,
        run_id=run_id or f"{_NO_ID} {table.text(row, 'timestamp')} {project} {seconds} {kwh}",
        path=str(table.path),
        status=CODECARBON,
        basis="unmeasured" if kwh is None else basis,
        duration_seconds=seconds,
        gpu_hours=gpus * seconds / 3600 if gpus and seconds else None,
        facility_joules=kwh and kwh * JOULES_PER_KWH,
        operational_grams=kilograms and kilograms * 1e3,
    )


def _completeness(line: RunLine) -> tuple[bool, float, float]:
    """CodeCarbon writes a run's totals so far at every flush, so its largest row holds them all."""
    return line.status != CODECARBON, line.facility_joules or 0.0, line.duration_seconds or 0.0


def _total(name: str, runs: Sequence[RunLine]) -> RunLine:
    sums = {key: add_known(getattr(run, key) for run in runs) for key in _SUMMED}
    basis = join_bases(*(run.basis for run in runs))
    return RunLine(name=name, status=count(len(runs), "run"), basis=basis, **sums)  # type: ignore[arg-type]


def _notes(runs: Sequence[RunLine], found: int, repriced: bool) -> Iterator[str]:
    yield "Energy is the facility's, with each run's PUE. Emissions are operational."
    if found > len(runs):
        yield f"Left out {count(found - len(runs), 'record')} of runs that are already counted."
    if (nameless := sum(run.run_id.startswith(_NO_ID) for run in runs)) > 1:
        yield f"{nameless} rows have no run_id. Each counts, though some may repeat one run."
    if unknown := sum(None in (run.operational_grams, run.facility_joules) for run in runs):
        yield f"The total is too low: energy or emissions are missing for {count(unknown, 'run')}."
    if names := [f"{run.name} ({run.covers})" for run in runs if run.covers]:
        yield f"The total is too low, since only a part was measured of {listed(names)}."
    if names := [run.name for run in runs if run.status not in ("completed", CODECARBON)]:
        yield f"Not completed: {listed(names)}."
    if len({"simulated" in run.basis for run in runs}) > 1:
        yield "The total mixes simulated runs with real ones."
    if repriced and any(run.status == CODECARBON for run in runs):
        yield "CodeCarbon's rows keep their own intensity and PUE."
