"""What the demo shows while it runs. Only rank 0 has a screen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from greentrain.core.formatting import format_carbon, format_duration, format_energy
from greentrain.ledger.records import JobState
from greentrain.report.model import Report

Advance = Callable[[float, JobState | None], None]
_LINES_WITHOUT_A_TERMINAL = 5


class Screen(Console):
    @contextmanager
    def progress(self, title: str, steps: int) -> Iterator[Advance]:
        columns = (
            TextColumn(title),
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
        )
        with Progress(*columns, console=self, refresh_per_second=4) as bar:
            task = bar.add_task("", total=steps)

            def advance(loss: float, job: JobState | None) -> None:
                bar.update(task, advance=1, description=_status(loss, job))
                done = int(bar.tasks[0].completed)
                milestone = done % max(50, steps // _LINES_WITHOUT_A_TERMINAL) == 0
                if milestone and done < steps and not self.is_terminal:
                    self.print(bar)

            yield advance

    def compare(self, report: Report, pilot: JobState) -> None:
        """The run beside the same steps left alone: as the report has it, or else by the pilot."""
        joules, seconds = report.energy.facility_joules or 0.0, report.duration_seconds
        grams = report.emissions.operational_grams or 0.0
        if saving := report.saving:
            source, free_joules = "the run's own steps", joules / (1 - saving.ratio)
            free_seconds = seconds - (saving.extra_seconds or 0.0)
        else:
            source, free_joules = "the pilot", (pilot.step_joules or 0.0) * report.steps
            free_seconds = (pilot.step_seconds or 0.0) * report.steps
        table = Table("", box=None, title=f"The same {report.steps} steps", title_justify="left")
        for heading in (
            f"Without the budget\n(estimated from {source})",
            f"With it\n({report.energy.facility_basis})",
            "\nChange",
        ):
            table.add_column(heading, justify="right")
        for name, formatter, free, kept in (
            ("Energy", format_energy, free_joules, joules),
            ("Carbon", format_carbon, grams * free_joules / joules, grams),
            ("Time", format_duration, free_seconds, seconds),
        ):
            change = f"{kept / free - 1:+.1%}" if free > 0 else ""
            table.add_row(name, formatter(free), formatter(kept), change)
        self.print()
        self.print(table)


def _status(loss: float, job: JobState | None) -> str:
    parts = [f"loss {loss:.2f}"]
    if job and job.lever and job.lever.kind == "power_cap":
        parts.append(f"cap {job.level * job.lever.found:.0f} W")
    if job and job.precision:
        parts.append(job.precision)
    if job and job.budgets:
        parts.append(f"budget {max(s.spent / s.budget.value for s in job.budgets):.0%} used")
    return "  ".join(parts)
