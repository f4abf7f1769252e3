"""`greentrain compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console

from greentrain.cli.options import given_flags, setting_options
from greentrain.report.compare.runs import RunLine, compare_runs, comparison_grid
from greentrain.report.render import markdown as paper
from greentrain.report.render.codecarbon import csv_text
from greentrain.report.render.table import render_comparison

LATEX_CHARACTERS = 72  # about what a line of an article holds in a table's small type


@click.command("compare")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "name",
    type=click.Choice(["table", "json", "markdown", "latex", "csv"], case_sensitive=False),
    default="table",
    help="What to print; a table by default.",
)
@setting_options("region", "intensity", "pue")
def command(runs: tuple[Path, ...], name: str, **flags: Any) -> None:
    """Put runs side by side, with their total.

    Each of RUNS is a run directory, a folder with runs at any depth, or a CSV file of CodeCarbon's.
    --region, --intensity and --pue price all run directories alike.
    """
    comparison = compare_runs(runs, **given_flags(flags))
    grid = comparison_grid(comparison)
    if name == "table":
        console = Console()
        console.print(render_comparison(*grid.fitted(console.width)))
    elif name == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(comparison)))
    elif name == "csv":
        rows = map(msgspec.structs.astuple, comparison.lines)
        click.echo(csv_text(RunLine.__struct_fields__, rows), nl=False)
    elif name == "latex":
        columns, groups, notes = grid.fitted(LATEX_CHARACTERS)
        click.echo(paper.latex_table(columns, groups, " ".join(notes)), nl=False)
    else:
        table = paper.markdown_table(grid.columns, [row for rows in grid.groups for row in rows])
        click.echo(paper.markdown_document(table, paper.markdown_list(grid.notes)), nl=False)
