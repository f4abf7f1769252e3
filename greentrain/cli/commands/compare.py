"""`greentrain compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
from rich.console import Console

from greentrain.cli.options import given_flags, setting_options
from greentrain.report.compare.formats import TEXT_FORMATS, for_terminal
from greentrain.report.compare.runs import compare_runs


@click.command("compare")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "name",
    type=click.Choice(["table", *TEXT_FORMATS], case_sensitive=False),
    default="table",
    help="What to print; a table by default.",
)
@click.option(
    "--target-loss",
    type=float,
    metavar="LOSS",
    help="Show what each run took to reach this loss; by default the lowest that all reached.",
)
@setting_options("region", "intensity", "pue")
def command(runs: tuple[Path, ...], name: str, target_loss: float | None, **flags: Any) -> None:
    """Put runs side by side, with their total.

    Each of RUNS is a run directory, a folder with runs at any depth, or a CSV file of CodeCarbon's.
    --region, --intensity and --pue price all run directories alike.
    """
    comparison = compare_runs(runs, target_loss=target_loss, **given_flags(flags))
    if name == "table":
        console = Console()
        console.print(for_terminal(comparison, console.width))
    else:
        click.echo(TEXT_FORMATS[name](comparison), nl=False)
