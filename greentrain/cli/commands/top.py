"""`greentrain top`."""

from __future__ import annotations

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
from rich.console import Console, RenderableType
from rich.live import Live

from greentrain.cli.top.group_screen import group_screen
from greentrain.cli.top.live_group import LiveGroup
from greentrain.cli.top.live_run import LiveRun
from greentrain.cli.top.screen import screen
from greentrain.ledger import layout

_NODES_PER_SECOND = 100  # spares a shared file system the reads of a large job


@click.command("top")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--once", is_flag=True, help="Print once and exit, as when the output is piped.")
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    help="Seconds between updates. By default 1, and more past 100 nodes or live runs.",
)
def command(path: Path, once: bool, interval: float | None) -> None:
    """Watch a run, a folder of runs or an allowance live. Press q to leave."""
    path, console = path.expanduser(), Console(highlight=False)
    watched = LiveRun(path) if layout.attempt_numbers(path) else LiveGroup(path)
    if not once and sys.stdout.isatty() and not console.is_dumb_terminal:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the terminal is put back
        with suppress(KeyboardInterrupt):
            _watch(watched, console, interval)
    console.print(_screen(watched, console.width))


def _screen(watched: LiveRun | LiveGroup, width: int, height: int | None = None) -> RenderableType:
    if isinstance(watched, LiveGroup):
        return group_screen(watched, width, height)
    return screen(watched, width, height)


def _watch(watched: LiveRun | LiveGroup, console: Console, interval: float | None) -> None:
    with _single_keys() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(_screen(watched, *console.size), refresh=True)
            files = watched.nodes if isinstance(watched, LiveRun) else watched.live_runs
            seconds = interval or max(1.0, len(files) / _NODES_PER_SECOND)
            if keys is None:
                time.sleep(seconds)
            elif select.select([keys], [], [], seconds)[0]:
                typed = os.read(keys, 64)
                if not typed or b"q" in typed.lower():
                    return
            with suppress(OSError):  # a shared file system may fail for a moment
                watched.refresh()


@contextmanager
def _single_keys() -> Iterator[int | None]:
    """The descriptor that gives keys as they are pressed, if there is a keyboard."""
    if not sys.stdin.isatty():
        yield None
        return
    keys = sys.stdin.fileno()
    found = termios.tcgetattr(keys)
    tty.setcbreak(keys)
    try:
        yield keys
    finally:
        with suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(keys, termios.TCSADRAIN, found)
