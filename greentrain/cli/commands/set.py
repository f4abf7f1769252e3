"""`greentrain set`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from greentrain.cli.live_requests import LiveRun
from greentrain.cli.options import given_flags, setting_options
from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_time, percent
from greentrain.ledger.requests import CHANGEABLE


@click.command("set")
@click.argument("run_dir", metavar="RUN", type=click.Path(path_type=Path))
@setting_options(*CHANGEABLE)
def command(run_dir: Path, **flags: Any) -> None:
    """Change the budget or another limit of a live run.

    A budget is the whole run's, with what it has spent. The value "none" removes a limit.
    """
    texts = {k: v if isinstance(v, str) else "; ".join(v) for k, v in given_flags(flags).items()}
    if not texts:
        raise SettingError(
            "nothing to set; give --budget, --deadline, --max-slowdown or --power-limit"
        )
    changes = {k: None if v.strip().lower() == "none" else v for k, v in texts.items()}
    run = LiveRun(run_dir)
    job = run.change(changes)
    if_spent = ", so the run stops"
    if run.settings.on_exhausted == "warn":
        if_spent = ", but the run goes on, since it has on_exhausted='warn'"
    click.echo(f"Changed at step {job.steps}.")
    for state in job.budgets if "budget" in changes else ():
        budget, spent = state.budget, state.spent
        ending = if_spent if spent >= budget.value else ""
        share = percent(spent / budget.value)
        click.echo(
            f"The budget is {budget}, of which {budget.format(spent)} ({share}) is spent{ending}."
        )
    if "deadline" in changes and job.deadline:
        click.echo(f"The deadline is {format_time(job.deadline)}.")
