"""`greentrain restore`."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from greentrain.cli.options import setting_options, settings_from
from greentrain.core.errors import SettingError, StartError
from greentrain.core.formatting import format_lever, plural
from greentrain.hardware import discovery
from greentrain.hardware.capping.leased_knob import undo_stale_leases
from greentrain.hardware.capping.leases import (
    LeaseError,
    lease_folder,
    live_leases,
    other_users_with_stale_leases,
    stale_terms,
    watch_over,
)
from greentrain.hardware.sensor import Sensor

_WATCH_SECONDS = 0.25
_RETRY_SECONDS = 5.0


@click.command("restore")
@click.option("--dry-run", is_flag=True, help="Say what would be put back, and change nothing.")
@click.option("--watch", is_flag=True, help="Stay, and put back what any container leaves.")
@setting_options("sensors", "cap_command")
def command(dry_run: bool, watch: bool, **flags: Any) -> None:
    """Put back GPU settings that a killed job of yours left on this node.

    It exits with 1 if one could not be put back.
    """
    if watch and dry_run:
        raise SettingError("--watch changes settings, so it cannot go with --dry-run")
    settings = settings_from(flags)
    names = [name for name in settings.sensors if not name.startswith("simulated")] or ["auto"]
    try:
        if watch:
            _watch(discovery.distinct_gpus(discovery.survey(names)), settings.cap_command)
        for gpu in live_leases():
            click.echo(f"{gpu} is held by a running job, and was left alone.")
        stale, undone = stale_terms(), []
        if dry_run:
            for terms in stale:
                click.echo(f"{terms.gpu} would go back to {format_lever(terms.kind, terms.found)}.")
        elif stale:
            gpus = discovery.distinct_gpus(discovery.survey(names))
            undone = undo_stale_leases(gpus, settings.cap_command or None)
    except LeaseError as error:
        raise StartError(str(error)) from None
    for item in undone:
        click.echo(f"{item.text}.", err=not item.done)
    others = other_users_with_stale_leases()
    if not stale:
        click.echo("Nothing of yours to restore." if others else "Nothing to restore.")
    for uid in others:
        how = f"sudo -u '#{uid}' greentrain restore"
        click.echo(f"User {uid} has left a lease, which only that user can undo: {how}")
    if not all(item.done for item in undone):
        raise SystemExit(1)


def _watch(gpus: Sequence[Sensor], cap_command: tuple[str, ...]) -> NoReturn:
    """A container writes these leases, so a command that one names is never run out here."""
    if not gpus:
        raise StartError("there is no GPU to watch. `greentrain doctor` says what was looked for")
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda heard, _: signals.append(heard))
    for gpu in gpus:
        watch_over(gpu.id)
    click.echo(f"Watching the leases of {plural(len(gpus), 'GPU')} in {lease_folder()}.")
    failures: list[str] = []
    while True:
        # A pod's containers are all told to end at once, so one that holds a lease is waited for.
        is_last_round = len(signals) > 1 or (signals and not live_leases())
        undone = undo_stale_leases(gpus, cap_command)
        for item in undone:
            if item.text not in failures:
                click.echo(f"{item.text}.", err=not item.done)
        failures = [item.text for item in undone if not item.done]
        if is_last_round:
            raise SystemExit(1 if failures else 0)
        time.sleep(_RETRY_SECONDS if failures else _WATCH_SECONDS)
