"""`greentrain stop`."""

from __future__ import annotations

from pathlib import Path

import click

from greentrain.cli.live_requests import LiveRun


@click.command("stop")
@click.argument("run_dir", metavar="RUN", type=click.Path(path_type=Path))
def command(run_dir: Path) -> None:
    """Ask a live run to save a checkpoint and end, on all ranks at one step."""
    job = LiveRun(run_dir).stop()
    if job.stop:
        click.echo(f"The run has been told to save and stop after step {job.steps}.")
    else:
        click.echo(
            "The run has the request, and will be told to save and stop after its next step."
        )
