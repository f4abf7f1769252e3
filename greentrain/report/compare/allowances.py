"""The allowances that compared runs draw on, and where each stands in words."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from greentrain.allowance.months import month_span
from greentrain.allowance.status import AllowanceStatus, estimate_sentence, read_status
from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_duration, format_time, listed, percent, utc
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.units import DAY, Amount
from greentrain.report.analysis.summary import RunSummary
from greentrain.report.text.figures import SCOPE_NAMES

MAX_ALLOWANCES = 8
_SPENT_RATIO = 0.95  # runs must leave their reserves, so the last part may never be drawn
_SOON_SECONDS = 14 * DAY


def read_allowances(
    given: Iterable[Path], runs: Iterable[RunSummary]
) -> tuple[list[AllowanceStatus], list[str]]:
    """Those that were given or that a run names, and notes. Only one that was given must open."""
    folders = {os.path.realpath(folder): True for folder in given}
    for name in dict.fromkeys(run.allowance for run in runs):
        if name and "\0" not in name:
            folders.setdefault(os.path.realpath(name), False)
    found, notes = [], list[str]()
    for name, is_given in list(folders.items())[:MAX_ALLOWANCES]:
        try:
            found.append(read_status(Path(name)))
            notes += found[-1].problems[:3]
        except SettingError:
            if is_given:
                raise
            notes.append(f"Runs drew on the allowance {name}, which cannot be read from here.")
    if more := list(folders)[MAX_ALLOWANCES:]:
        notes.append(f"These allowances are not shown: {listed(more)}.")
    return found, notes


def allowance_name(status: AllowanceStatus) -> str:
    name: str = without_surrogates(Path(status.folder).name)
    return name


def spent_of(status: AllowanceStatus, budget: Amount) -> float:
    spent: float = getattr(status.spent, budget.dimension)
    return spent


def used_ratio(status: AllowanceStatus) -> float:
    """Of the budget that is nearest its end."""
    return max(spent_of(status, budget) / budget.value for budget in status.terms.budget)


def outlook_sentence(status: AllowanceStatus) -> str:
    name, out = f"The allowance {allowance_name(status)}", status.runs_out
    if used_ratio(status) >= 1:
        renewal = f" until {format_time(month_span(status.time)[1])}" if status.month else ""
        return f"{name} is spent{renewal}."
    if out is not None:
        wait = max(0.0, out - status.time)
        when = f"on {utc(out):%Y-%m-%d}, in {wait / DAY:,.0f} days"
        if wait < 2 * DAY:
            when = f"on {format_time(out)}, in {format_duration(round(wait))}"
        return f"{name} will run out {when} (estimated)."
    if status.month and used_ratio(status):
        return f"{name} will last the month (estimated)."
    return f"{name} is not being drawn on."


def standing_sentence(status: AllowanceStatus, basis: str) -> str:
    """`basis` is that of the runs compared. The allowance does not know its runs' meters."""
    amounts = [
        f"{budget.format(spent)} of {budget} ({percent(spent / budget.value)})"
        for budget in status.terms.budget
        for spent in [spent_of(status, budget)]
    ]
    month = f" in {status.month}" if status.month else ""
    how = "a simulated" if "simulated" in basis else "an estimated"
    text = f"Its runs have spent {how} {listed(amounts)}{month}"
    if any(budget.dimension in ("joules", "grams") for budget in status.terms.budget):
        text += f", counting the {SCOPE_NAMES[status.terms.scope]}"
    has_forecast = status.runs_out is not None and used_ratio(status) < 1
    text = f"{text}. {estimate_sentence(status.estimated, status.terms.budget)}".rstrip()
    return text + " The date assumes the last week's rate." * has_forecast


def allowance_tone(status: AllowanceStatus) -> str:
    """One of "good", "warn" and "bad"."""
    if used_ratio(status) >= _SPENT_RATIO:
        return "bad"
    is_soon = status.runs_out is not None and status.runs_out < status.time + _SOON_SECONDS
    return "warn" if is_soon or (status.month and status.runs_out) else "good"
