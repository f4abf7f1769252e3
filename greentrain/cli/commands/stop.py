"""`greentrain stop`."""

from __future__ import annotations

from pathlib import Path

import click

from greentrain.cli.live_requests import LiveRun


@click.command("stop")
@click.argument("run_dir", metavar="RUN", type=click.Path(path_type=Path))
def command(run_dir: Path) -> None:
    """Ask a live run to save a checkpoint and end, on all ranks at one step."""
    run = LiveRun(run_dir)
    if job := run.stop():
        click.echo(f"The run has been told to save and stop after step {job.steps}.")
    elif run.goes_on:
        click.echo("The run has the request. Its ranks will follow it at the end of a step.")
    else:
        click.echo("The run ended before its ranks could follow the request.")
