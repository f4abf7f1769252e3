"""`greentrain compare`."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timezone
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from greentrain.cli.options import given_flags, parse_flag, setting_options, write_output
from greentrain.core.errors import SettingError
from greentrain.core.times import parse_time, split_time
from greentrain.core.units import DAY, parse_seconds
from greentrain.report.compare import reading
from greentrain.report.compare.formats import FORMATS, for_terminal
from greentrain.report.compare.grouping import Grouping
from greentrain.report.compare.period import Period
from greentrain.report.compare.runs import compare_runs
from greentrain.report.render.formats import implied_format

RUNS_FOR_PROGRESS = 20
_REDRAW_SECONDS = 0.1


@click.command("compare")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--by", metavar="KEY", help="Add up by project, user, account or tag:NAME.")
@click.option(
    "--since",
    metavar="WHEN",
    help="Count only what was spent from this date or time on (UTC), or in the last 30d.",
)
@click.option(
    "--until", metavar="WHEN", help="Count only up to this time, or to the end of this date (UTC)."
)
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
    "--target-loss",
    type=float,
    metavar="LOSS",
    help="Show what each run took to reach this loss; by default the lowest that all reached.",
)
@setting_options("region", "intensity", "pue")
def command(
    paths: tuple[Path, ...],
    by: str | None,
    since: str | None,
    until: str | None,
    name: str | None,
    output: Path | None,
    target_loss: float | None,
    **flags: Any,
) -> None:
    """Put runs side by side, with their total.

    Each of PATHS is a run directory, a folder with runs at any depth, an allowance, or a CSV file
    of CodeCarbon's. --region, --intensity and --pue price all run directories alike.
    """
    grouping = None if by is None else Grouping.parse(by)
    period = Period(
        -math.inf if since is None else parse_flag("--since", _span, since)[0],
        math.inf if until is None else parse_flag("--until", _span, until)[1],
    )
    name = name or (implied_format(output) if output else "table")
    if output and (name not in FORMATS or output.resolve() in map(Path.resolve, paths)):
        raise SettingError(f"{output} is a file that compare reads. Choose another for --output")
    with _progress_bar() as progress:
        comparison = compare_runs(
            paths,
            by=grouping,
            period=period,
            target_loss=target_loss,
            progress=progress,
            **given_flags(flags),
        )
    if name == "table" and output is None:
        console = Console()
        console.print(for_terminal(comparison, console.width))
    else:
        write_output(FORMATS[name](comparison), output)


def _span(text: str) -> tuple[float, float]:
    """The start and the end of a year, a month or a day; or else one moment, twice."""
    if months := re.fullmatch(r"(\d{4})(?:-(0?[1-9]|1[0-2]))?", text.strip()):
        year, first, last = int(months[1]), int(months[2] or 1), int(months[2] or 12)
        firsts = (f"{year}-{first}-1", f"{year + last // 12}-{last % 12 + 1}-1")
        return parse_time(firsts[0], timezone.utc), parse_time(firsts[1], timezone.utc)
    parts = split_time(text)
    if parts is None and re.fullmatch(r"[\d. ]+[a-z]+", text.strip()):
        moment = time.time() - parse_seconds(text)
    else:
        moment = parse_time(text, timezone.utc)
    is_date = parts is not None and "day" in parts and "hour" not in parts
    return moment, moment + DAY * is_date


@contextmanager
def _progress_bar() -> Iterator[reading.Progress]:
    """It has no thread to redraw it, since the readers may be forked while it is shown."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task, next_time, shown = bar.add_task("", total=None, visible=False), 0.0, ""

        def advance(title: str, done: int, total: int | None) -> None:
            nonlocal next_time, shown
            is_due = title != shown or time.monotonic() >= next_time
            if is_due and (total or done) >= RUNS_FOR_PROGRESS:
                if title != shown:
                    bar.reset(task, total=total, description=title, visible=True)
                bar.update(task, completed=done, refresh=True)
                next_time, shown = time.monotonic() + _REDRAW_SECONDS, title

        yield advance
