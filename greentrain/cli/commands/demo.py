"""`greentrain demo`."""

from __future__ import annotations

from typing import Any

import click

from greentrain.carbon.sources import check_carbon_settings
from greentrain.cli.options import setting_options, settings_from
from greentrain.demo.launcher import launch

_SETTINGS = (
    *("budget", "total_steps", "precisions", "power_caps", "on_exhausted", "scope"),
    *("region", "intensity", "pue", "sensors", "run_dir", "name", "prometheus"),
)


@click.command()
@setting_options(*_SETTINGS)
@click.pass_context
def command(context: click.Context, /, **flags: Any) -> None:
    """Watch a real two-rank run keep a budget, in under a minute.

    Without --budget, the run gets 94% of what a short pilot says it would use.
    """
    settings = settings_from(flags)
    check_carbon_settings(settings)
    code, run_dir = launch(settings)
    if code == 0 and run_dir:
        click.echo(f"The full report is in {run_dir / 'report.html'}")
    context.exit(code)
