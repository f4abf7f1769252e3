"""The screen of `greentrain top` for many runs. It has no total, since runs may share joules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from greentrain.allowance.status import AllowanceStatus, Holding
from greentrain.cli.top.live_group import GroupRun, LiveGroup
from greentrain.cli.top.screen import STATUS_STYLES, allowance_row, figure_grid, line, status_word
from greentrain.core.formatting import (
    format_duration,
    format_energy,
    format_loss,
    format_power,
    percent,
    plural,
)
from greentrain.ledger.recorded_settings import recorded_settings
from greentrain.report.compare.allowances import outlook_sentence, spent_of
from greentrain.report.compare.text import fitting_columns
from greentrain.report.text.figures import tags_text
from greentrain_exporters.metrics.run_values import progress_ratio

_RUNS_WITHOUT_A_SCREEN = 50
_COLUMNS = (
    *("Run", "User", "Status", ">Work", ">To go", ">Power", ">Energy", ">Budget", ">Loss"),
    *("Tags", "Basis"),
)
_MOST_IMPORTANT_FIRST = (">Work", ">Power", "User", ">Loss", ">Budget", ">To go", "Tags")
_LETTERS = {"counter": "M", "integrated": "M", "estimated": "E", "simulated": "S"}
_KEY = "Energy is the facility's: M measured, E estimated, S simulated, U unmeasured."
_TEXT_CHARACTERS = 28


def group_screen(group: LiveGroup, width: int, height: int | None = None) -> RenderableType:
    """Live runs come first, and then those that were last heard of."""
    statuses = {run_dir: run.status for run_dir, run in group.runs.items()}
    holders = group.unread_holders()
    counts = Counter(["running"] * len(holders))
    counts.update(status_word(statuses[run_dir], run.job) for run_dir, run in group.runs.items())
    words = [f"{count:,} {word}" for word, count in counts.most_common()]
    words += ["compare lists the runs that have ended"] * group.lacks_ended_runs
    title = line(str(group.folder), "bold")
    title.append(f"  {', '.join(words) or 'no runs yet'}", "not bold")
    top: list[RenderableType] = [title, Text()]
    used = len(top) + 3  # with the table's heading, the key and the runs left out
    for status in group.allowances.values():
        top += _allowance(status, width)
        used += len(status.terms.budget) + 2 + bool(status.problems)
    room = _RUNS_WITHOUT_A_SCREEN if height is None else max(1, height - used)

    def place(run_dir: Path) -> tuple[bool, float]:
        lead = group.runs[run_dir].lead
        return (False, lead.header.time) if statuses[run_dir] == "running" else (True, -lead.time)

    names = Counter(run.lead.header.name for run in group.runs.values())
    rows = [_holder_cells(holding) for holding in holders[:room]]
    for run_dir in sorted(statuses, key=place)[: room - len(rows)]:
        name = group.runs[run_dir].lead.header.name
        if names[name] > 1:  # as in a sweep's folders
            name = str(run_dir).removeprefix(f"{group.folder}/")
        rows.append(_cells(name, group.runs[run_dir]))
    if not rows:
        return Group(*top)
    hidden = counts.total() - len(rows)
    more = [line(plural(hidden, "more run"), "dim")] if hidden else []
    return Group(*top, _table(rows, width), *more, line(_KEY, "dim"))


def _allowance(status: AllowanceStatus, width: int) -> Iterator[RenderableType]:
    rows = [
        allowance_row(budget, spent_of(status, budget), getattr(status.reserved, budget.dimension))
        for budget in status.terms.budget
    ]
    yield figure_grid(rows, width)
    yield line(outlook_sentence(status).replace("The allowance ", "", 1))
    yield from (line(problem, "yellow") for problem in status.problems[:1])
    yield Text()


def _cells(name: str, run: GroupRun) -> dict[str, Text]:
    header, job, status = run.lead.header, run.job, run.status
    is_live = status == "running"
    ratio = progress_ratio(job, recorded_settings(header))
    totals = job.runs.get(header.run_id, job.totals)
    used = max((state.spent / state.budget.value for state in job.budgets), default=None)
    letters = {_LETTERS.get(method, "U") for method in (*job.methods, *job.host_methods)}
    letters |= {"E"} if header.pue != 1 else set()
    to_go = max(0, job.forecast.end_time.mid - job.time) if job.forecast and is_live else None
    texts = {
        "Run": name if len(name) <= _TEXT_CHARACTERS else f"...{name[3 - _TEXT_CHARACTERS :]}",
        "User": header.user or "",
        ">Work": f"step {job.steps:,}" if ratio is None else percent(ratio),
        ">To go": "" if to_go is None else format_duration(round(to_go)),
        ">Power": format_power(round(job.it_watts)) if job.it_watts and is_live else "",
        ">Energy": "" if totals.energy.it_joules is None else format_energy(totals.facility_joules),
        ">Budget": "" if used is None else percent(used),
        ">Loss": "" if job.loss is None else format_loss(job.loss),
        "Tags": tags_text(header.tags),
        "Basis": "+".join(letter for letter in "SMEU" if letter in letters),
    }
    style = "red" if job.stall else STATUS_STYLES.get(status, "red")
    return {key: line(text) for key, text in texts.items()} | {
        "Status": line(status_word(status, job), style)
    }


def _holder_cells(holding: Holding) -> dict[str, Text]:
    texts = {
        "Run": holding.holder.name,
        "User": holding.holder.user,
        "Tags": "(folder not readable)",
    }
    return {key: line(text) for key, text in texts.items()} | {"Status": line("running", "green")}


def _table(rows: list[dict[str, Text]], width: int) -> Table:
    """One line for each run. Lesser columns make way where it is narrow."""
    longest = {name: max(row.get(name, Text()).cell_len for row in rows) for name in _COLUMNS}
    widths = {n: max(len(n.lstrip(">")), min(w, _TEXT_CHARACTERS)) for n, w in longest.items() if w}
    columns = fitting_columns(widths, _MOST_IMPORTANT_FIRST, width)
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name in columns:
        justify: Literal["left", "right"] = "right" if name.startswith(">") else "left"
        table.add_column(name.lstrip(">"), justify=justify, no_wrap=True, max_width=widths[name])
    for row in rows:
        table.add_row(*(row.get(name, "") for name in columns))
    return table
