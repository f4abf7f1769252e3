"""`greentrain allowance`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec
from rich.console import Console, Group, RenderableType
from rich.text import Text

from greentrain.allowance import files, layout
from greentrain.allowance.status import (
    AllowanceStatus,
    Holding,
    create,
    estimate_sentence,
    read_status,
    set_budget,
)
from greentrain.allowance.types import Terms
from greentrain.cli.options import parse_flag
from greentrain.core.energy import Scope, Usage
from greentrain.core.formatting import format_duration, format_time, percent, plural
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.terminal import plain, table
from greentrain.core.units import Amount
from greentrain.settings.goal import parse_budgets

_MAX_ROWS = 20
_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, readable=False))
_budget = click.option(
    "--budget",
    required=True,
    multiple=True,
    help="One or more limits joined by ';', such as '5 MWh; 2000 GPU-hours'.",
)


@click.group("allowance")
def command() -> None:
    """Make, show or change a budget that many runs share."""


@command.command("create")
@_folder
@_budget
@click.option(
    "--scope",
    type=click.Choice(["gpu", "it", "facility"], case_sensitive=False),
    default="facility",
    help="What it counts: gpu, it (with the host) or facility (times PUE, the default).",
)
@click.option(
    "--per",
    type=click.Choice(["month"], case_sensitive=False),
    help="Grant the budget anew in each calendar month, in UTC.",
)
@click.option("--group", help="The Unix group that may draw on it; by default the folder's.")
def create_command(
    folder: Path, budget: tuple[str, ...], scope: Scope, per: str | None, group: str | None
) -> None:
    """Make an allowance in DIR, a new or empty folder that every node can reach."""
    terms = Terms(budget=_parsed(budget), scope=scope, per_month=per is not None)
    create(folder, terms, group)
    _say(f"Made the allowance {folder}: {_described(terms)}.")
    members = files.group(folder / layout.LOG)
    _say(f"Members of the Unix group {members} draw on it with --allowance {_argument(folder)}")


@command.command("set")
@_folder
@_budget
def set_command(folder: Path, budget: tuple[str, ...]) -> None:
    """Replace the budget of the allowance in DIR. Live runs follow at their next renewal."""
    before = set_budget(folder, _parsed(budget))
    status = read_status(folder)
    _say(f"The allowance {folder} is now {_described(status.terms)}. It was {_joined(before)}.")
    if _is_spent(status):
        _say("That is spent: live runs stop with a checkpoint, and no new run starts.")


@command.command("show")
@_folder
@click.option("--json", "as_json", is_flag=True, help="Print all of it as JSON.")
def show_command(folder: Path, as_json: bool) -> None:
    """Say what is left of the allowance in DIR, who has used it, and when it will run out."""
    status = read_status(folder)
    if as_json:
        content = msgspec.json.encode(without_surrogates(msgspec.to_builtins(status)))
        click.echo(msgspec.json.format(content).decode())
    else:
        _say(f"Allowance {folder}: {_described(status.terms)}")
        Console().print(Group(*_sections(status)), highlight=False)
        for problem in status.problems:
            _say(f"Warning: {problem}")


def _say(text: str) -> None:
    click.echo(plain(text).plain)


def _argument(folder: Path) -> str:
    return shlex.quote(str(folder.resolve()))


def _parsed(budget: Sequence[str]) -> tuple[Amount, ...]:
    return parse_flag("--budget", parse_budgets, ";".join(budget))


def _joined(terms: Terms) -> str:
    return " and ".join(map(str, terms.budget))


def _described(terms: Terms) -> str:
    return f"{_joined(terms)} {'per month' if terms.per_month else 'in total'}, scope {terms.scope}"


def _share(status: AllowanceStatus, budget: Amount) -> float:
    return float(getattr(status.spent, budget.dimension) / budget.value)


def _is_spent(status: AllowanceStatus) -> bool:
    return any(_share(status, budget) >= 1 for budget in status.terms.budget)


def _figure(usage: Usage, budget: Amount) -> str:
    return budget.format(getattr(usage, budget.dimension))


def _figures(usage: Usage, terms: Terms) -> str:
    return ", ".join(_figure(usage, budget) for budget in terms.budget)


def _sections(status: AllowanceStatus) -> Iterator[RenderableType]:
    terms = status.terms
    yield Text()
    yield table(
        [
            f"Budget for {status.month}" if status.month else "Budget",
            ">Spent",
            ">Reserved",
            ">Left",
        ],
        (
            [
                str(budget),
                f"{_figure(status.spent, budget)} ({percent(_share(status, budget))})",
                _figure(status.reserved, budget),
                _figure(status.left, budget),
            ]
            for budget in terms.budget
        ),
    )
    if sentence := estimate_sentence(status.estimated, terms.budget):
        yield Text(f"\n{sentence}")
    if _is_spent(status):
        yield Text("\nIt is spent.")
    elif status.runs_out is not None:
        yield Text(f"\nAt the recent rate it runs out on {format_time(status.runs_out)}.")
    rows = [[one.user, one.project or "", _figures(one.spent, terms)] for one in status.spenders]
    yield from _section("Spending", ["User", "Project", ">Spent"], rows)
    # One unit is all that a run's row has room for.
    main = max(terms.budget, key=lambda budget: _share(status, budget))
    columns = ["Run", "User", ">Spent", ">Reserved"]
    rows = [
        [*_row(one, main), _figure(one.to_finish, main) if one.to_finish else ""]
        for one in status.live
    ]
    yield from _section(plural(len(rows), "live run"), [*columns, ">Earmarked"], rows)
    rows = [
        [*_row(one, main), format_duration(max(0, round(status.time - one.time)))]
        for one in status.silent
    ]
    title = f"{plural(len(rows), 'silent run')}, which may have spent what is reserved"
    yield from _section(title, [*columns, ">Silent for"], rows)


def _row(one: Holding, budget: Amount) -> list[str]:
    figures = (_figure(usage, budget) for usage in (one.spent, one.reserved))
    return [one.holder.name, one.holder.user, *figures]


def _section(title: str, columns: list[str], rows: list[list[str]]) -> Iterator[RenderableType]:
    if rows:
        yield from (Text(f"\n{title}", "bold"), table(columns, rows[:_MAX_ROWS]))
    if rows[_MAX_ROWS:]:
        yield Text(f"and {len(rows) - _MAX_ROWS:,} more, which --json lists")
