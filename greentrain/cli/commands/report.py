"""`greentrain report`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from greentrain.cli.options import (
    given_flags,
    is_replaceable,
    setting_options,
    write_output,
    writing_to,
)
from greentrain.report.analysis.rates import REPRICING_SETTINGS
from greentrain.report.build import SERIES_ROWS, load_run
from greentrain.report.model import Report
from greentrain.report.render.codecarbon import add_to_codecarbon
from greentrain.report.render.formats import FORMATS, implied_format, render
from greentrain.report.render.table import for_terminal

FILES_FOR_PROGRESS = 8
TRAINING_TYPES = ("pre-training", "fine-tuning")


@click.command("report")
@click.argument("run_dir", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "name",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="What to write. By default a table, or what the ending of --output implies.",
)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file."
)
@click.option(
    "--model-card",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Set co2_eq_emissions in this Hugging Face README.md.",
)
@click.option("--training-type", type=click.Choice(TRAINING_TYPES), help="For the model card.")
@click.option(
    "--rows",
    type=click.IntRange(1, 100_000),
    default=SERIES_ROWS,
    show_default=True,
    help="About the most rows of the series.",
)
@click.option(
    "--target-loss",
    type=float,
    metavar="LOSS",
    help="Show the energy, carbon and time that the run took to reach this loss.",
)
@setting_options(*REPRICING_SETTINGS)
def command(
    run_dir: Path,
    name: str | None,
    output: Path | None,
    model_card: Path | None,
    training_type: str | None,
    rows: int,
    target_loss: float | None,
    **flags: Any,
) -> None:
    """Show what a run used and emitted.

    Flags such as --region, --intensity and --pue price the run again. Its ledger never changes.
    """
    report = _load(run_dir, rows, given_flags(flags) | {"target_loss": target_loss})
    if name == "huggingface" and output and output.suffix.lower() == ".md" and output.is_file():
        model_card, output = model_card or output, None  # writing would wipe out the card
    name = name or (implied_format(output) if output else "huggingface" if model_card else "table")
    if model_card or name == "huggingface":
        from greentrain.report.render import huggingface  # the only user of PyYAML
    if model_card:
        huggingface.merge_into_card(model_card, report, training_type)
        click.echo(f"Set {huggingface.KEY} in {model_card}", err=True)
    if name == "table" and output is None:
        Console().print(for_terminal(report))
    elif name == "huggingface":
        write_output(huggingface.render(report, training_type), output)
    elif name == "codecarbon" and output and str(output) != "-" and is_replaceable(output):
        with writing_to(output):
            add_to_codecarbon(output, report)
    else:
        write_output(render(report, name), output)


def _load(run_dir: Path, rows: int, options: dict[str, Any]) -> Report:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading ledgers", visible=False)

        def advance(done: int, files: int) -> None:
            bar.update(task, completed=done, total=files, visible=files >= FILES_FOR_PROGRESS)

        return load_run(run_dir, rows=rows, progress=advance, **options)
