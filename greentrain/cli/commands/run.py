"""`greentrain run`."""

from __future__ import annotations

from typing import Any

import click

from greentrain.cli.options import parse_flag, setting_options, settings_from
from greentrain.core.units import parse_seconds
from greentrain.launch.child import parse_signal
from greentrain.launch.stop_delivery import Options
from greentrain.launch.wrapper import run_command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--stop-signal", default="TERM", help="Sent near the budget's end; TERM by default.")
@click.option("--signal-workers", is_flag=True, help="Signal the ranks, not their launcher.")
@click.option("--grace", help="Time the command needs to checkpoint and exit; 60s by default.")
@click.option("--kill-at-budget", is_flag=True, help="Kill a command that outlasts the budget.")
@click.option("--count-steps/--no-count-steps", default=True, help="Hook optimizers and Trainers.")
@click.option("--task", metavar="I/N", help="Which of N nodes this is, if no launcher says so.")
@setting_options()
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_context
def command(
    context: click.Context,
    /,
    words: tuple[str, ...],
    stop_signal: str,
    signal_workers: bool,
    grace: str | None,
    kill_at_budget: bool,
    count_steps: bool,
    task: str | None,
    **flags: Any,
) -> None:
    """Measure and steer an unchanged script or launcher, and pass on its exit code."""
    grace_seconds = None if grace is None else parse_flag("--grace", parse_seconds, grace)
    options = Options(
        parse_signal(stop_signal), signal_workers, grace_seconds, kill_at_budget, count_steps, task
    )
    context.exit(run_command(words, settings_from(flags), options))
