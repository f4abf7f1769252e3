"""The two sentences that open a report: its `verdict`."""

from __future__ import annotations

from greentrain.core.formatting import format_duration, format_time, listed, percent, plural
from greentrain.report.analysis.meters import UNMEASURED
from greentrain.report.model import Report, StallUse

_OUTCOMES = {
    "completed": ("Completed", " "),
    "budget_exhausted": ("Stopped for the budget", " after "),
    "interrupted": ("Interrupted", " after "),
    "running": ("Still running", ", at "),
}
_STOPPED = {"allowance": "Stopped for the allowance", "request": "Stopped on request"}
_IN_A_STALL = {"aborted": "Aborted in a stall", "ended": "Ended in a stall", "ongoing": "Stalled"}


def budget_sentence(report: Report) -> str:
    status, budgets = report.status, report.budgets
    if not budgets and report.allowance:
        limits = listed([str(state.budget) for state in report.allowance.budgets])
        return f"Drew on an allowance of {limits}{' a month' * bool(report.allowance.month)}."
    if not budgets:
        return "No budget was set."
    tightest = max(budgets, key=lambda use: use.used_ratio)
    if tightest.kept is not False and (bases := {u.basis for u in budgets if u.kept is None}):
        why = "the energy that it counts" if bases == {UNMEASURED} else "a GPU"
        return f"Budget not checked: {why} was not measured."
    opening = "Budget kept" if status in ("completed", "budget_exhausted") else "Within budget"
    amount = f"{tightest.budget.format(tightest.spent)} of {tightest.budget}"
    share = percent(tightest.used_ratio)
    opening = opening if tightest.kept else "Budget exceeded"
    if (before := tightest.spent_when_set) is not None:
        opening += ", as set in mid-run"
        if before > tightest.budget.value:
            opening = "Budget set in mid-run below what was already spent"
    return f"{opening}: {amount} ({share})."


def work_sentence(report: Report) -> str:
    text, link = _OUTCOMES[report.status]
    if report.stop and report.stop.cause:
        text = _STOPPED.get(report.stop.cause, text)
    if report.resume_time is not None:
        text = f"Paused until {format_time(report.resume_time)}"
    if (stall := _last_stall(report)) and stall.outcome != "resumed":
        text, link = _IN_A_STALL[stall.outcome], " after "
    steps, total = report.steps, report.total_steps
    if report.steps_counted:
        text += link + (f"{steps:,} of {plural(total, 'step')}" if total else plural(steps, "step"))
    if report.annealed and report.annealed.last_scale < 1:
        text += f", annealed after step {report.annealed.start_step:,}"
    if report.deadline_time is not None:
        late = report.end_time - report.deadline_time
        text += f", {format_duration(abs(late))} {'past' if late > 0 else 'before'} the deadline"
    return f"{text}."


def _last_stall(report: Report) -> StallUse | None:
    """Of the last attempt, unless that went on to complete its work."""
    last = report.attempt_list[-1].number
    stalls = [stall for stall in report.stalls if stall.attempt == last]
    return stalls[-1] if stalls and report.status != "completed" else None


def outcome_tone(report: Report) -> str:
    """One of "good", "warn", "bad" and "plain"."""
    if any(use.kept is False for use in report.budgets):
        return "bad"
    is_cut_short = report.status in ("interrupted", "budget_exhausted")
    late = report.deadline_time is not None and report.end_time > report.deadline_time
    if is_cut_short or late or any(use.kept is None for use in report.budgets):
        return "warn"
    return "good" if report.budgets else "plain"
