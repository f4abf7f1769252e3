"""The runs in one of CodeCarbon's files: `emissions.csv`, or that of a run's tasks."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.core.errors import LedgerError, SettingError
from greentrain.core.formatting import listed, plural
from greentrain.core.io.csv_files import Row, Table, read_table
from greentrain.core.times import parse_time
from greentrain.core.units import HOUR, JOULES_PER_KWH
from greentrain.report.compare.run_line import RunLine, line_sum
from greentrain.report.render.codecarbon import NEEDED_COLUMNS

CODECARBON = "CodeCarbon"  # the status of such a run
NO_ID = "no id:"


def read_codecarbon(path: Path) -> tuple[list[RunLine], list[str]]:
    """Its records of runs, of which several may be of one run, and notes on them."""
    table = read_table(path, NEEDED_COLUMNS)
    if not table.rows:
        raise LedgerError(f"{path} holds no runs")
    runs, notes = [_run(table, row) for row in table.rows], []
    if short := [str(row.line) for row in table.rows if row.is_short]:
        notes.append(
            f"{path} has too few cells in line{'s' * (len(short) > 1)} {listed(short)}. Values "
            "there may stand under the wrong column, so no GPU-hours are taken from them."
        )
    if table.find("task_name") is None:
        return runs, notes
    tasks = {(run, table.text(row, "task_name"), table.text(row, "timestamp")): run
             for run, row in zip(runs, table.rows, strict=True)}  # fmt: skip
    by_run: dict[str, list[RunLine]] = {}
    for task in tasks.values():
        by_run.setdefault(task.run_id, []).append(task)
    notes.append(f"Added up {plural(len(tasks), 'task')} of {path}.")
    if blank := sum(None in (t.facility_joules, t.operational_grams) for t in tasks.values()):
        notes.append(f"The total is too low: figures are missing for {plural(blank, 'task')}.")
    return list(map(_sum, by_run.values())), notes


def _sum(tasks: list[RunLine]) -> RunLine:
    known = next((task for task in tasks if task.facility_joules is not None), tasks[0])
    return replace(line_sum(tasks), basis=known.basis)


def _run(table: Table, row: Row) -> RunLine:
    # Older releases left the empty cells out of a row, which moved all that follow the energies.
    gpus = None if row.is_short else table.number(row, "gpu_count")
    seconds, kilograms, kwh = values = [table.number(row, name) for name in NEEDED_COLUMNS]
    if any(value is not None and not 0 <= value < 1e15 for value in (*values, gpus)):
        raise table.error(row, "a duration, energy or emission is negative or impossibly large")
    project = table.text(row, "project_name").removeprefix("'")
    run_id = table.text(row, "run_id")
    # The file does not say which of its parts were measured. Ours do say if they are not real.
    model = table.text(row, "gpu_model")
    basis = "simulated" if "simulated" in model else "estimated"
    basis += " + unmeasured" * ("unmeasured" in model)
    end = None
    with suppress(SettingError):  # it is written at the end, in local time
        end = parse_time(table.text(row, "timestamp"))
    return RunLine(
        name=f"{project or table.path.stem} {run_id[:8] or f'line {row.line}'}",
        project=project or None,
        run_id=run_id or f"{NO_ID} {table.text(row, 'timestamp')} {project} {seconds} {kwh}",
        basis="unmeasured" if kwh is None else basis,
        path=str(table.path),
        status=CODECARBON,
        start_time=end and end - (seconds or 0.0),
        end_time=end,
        duration_seconds=seconds,
        gpu_hours=gpus * seconds / HOUR if gpus and seconds else None,
        facility_joules=kwh and kwh * JOULES_PER_KWH,
        operational_grams=kilograms and kilograms * 1e3,
    )
