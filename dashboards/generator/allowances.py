"""Allowances. Every run reports the whole of its allowance, so only the newest report counts.

The alerts in exporters/prometheus/rules.yml use the same two paces.
"""

from __future__ import annotations

from typing import Any

from dashboards.generator import panels as p
from dashboards.generator.panels import Column, Line
from dashboards.generator.promql import Selection
from greentrain_exporters.metrics import catalog as m

_ALL = Selection('run_id!=""')
_TERMS = ", ".join(m.TERMS)
HOUR, DAY = 3600, 86400
HORIZON_SECONDS = 3650 * DAY  # a trickle would run out past any date that can be shown


def _newest(updated: str) -> str:
    """One series for each budget of each allowance: `updated` of its newest report."""
    latest = f"{updated} == on (allowance) group_left () max by (allowance) ({updated})"
    return f"topk by (allowance, dimension) (1, {latest})"


def _over(function: str, metric: m.Metric, window: str) -> str:
    return f"{function}_over_time({_ALL.raw(metric)}[{window}])"


def _last(metric: m.Metric, window: str = "$__range") -> str:
    newest = _newest(_over("last", m.ALLOWANCE_UPDATED, window))
    return f"max by ({_TERMS}) ({_over('last', metric, window)} and {newest})"


def _growth(metric: m.Metric, seconds: int) -> str:
    """Since the oldest report of the runs that reported in the last `seconds`."""
    window = f"{seconds}s"
    recent = f"{_over('last', m.ALLOWANCE_UPDATED, window)} > time() - {seconds}"
    oldest = f"min by ({_TERMS}) ({_over('min', metric, window)} and {recent})"
    return f"({_last(metric, window)} - {oldest} > 0)"


def _runs_out(seconds: int, elapsed: str) -> str:
    """In milliseconds, if the growth of the last `seconds` took `elapsed` and goes on."""
    window = f"{seconds}s"
    left = f"clamp_min(1 - {_last(m.ALLOWANCE_USED, window)}, 0)"
    when = f"time() + {left} * {elapsed} / {_growth(m.ALLOWANCE_USED, seconds)}"
    never = f"{_over('last', m.ALLOWANCE_UPDATED, window)} + {HORIZON_SECONDS}"
    end = f"max by ({_TERMS}) ({_over('last', m.ALLOWANCE_MONTH_END, window)} or {never})"
    return f"1000 * ({when} < {end})"


def table(drawing: str) -> Any:
    """Of the allowances that `drawing` names. Their figures cover the runs of every project."""
    used, reserved = _last(m.ALLOWANCE_USED), _last(m.ALLOWANCE_RESERVED)
    hourly = _runs_out(HOUR, _growth(m.ALLOWANCE_UPDATED, HOUR))
    in_use = _ALL.live(m.ALLOWANCE_REACHABLE)

    def column(name: str, query: str, colors: p.Steps = (), *, is_time: bool = False) -> Column:
        return Column(name, f"({query}) and on (allowance) {drawing}", colors, is_time)

    return p.rows(
        "Allowances",
        "As the newest report of any run has it. Reserved: held by live runs, and not yet spent. "
        "It runs out at the pace of the last hour, while runs draw on it, or if each day is like "
        "the last. No date means that nothing was spent, or that the month ends first.",
        {"allowance": "Allowance", "budget": "Budget", "month": "Month"},
        [
            column("Used (%)", f"100 * {used}", [(90, "orange"), (100.00001, "red")]),
            column("Reserved (%)", f"100 * {reserved}"),
            column("Left (%)", f"100 * clamp_min(1 - {used} - {reserved}, 0)"),
            column("Runs out (hour's pace)", f"{hourly} and on (allowance) {in_use}", is_time=True),
            column("Runs out (day's pace)", _runs_out(DAY, str(DAY)), is_time=True),
            column("Report's age (min)", f"round((time() - {_last(m.ALLOWANCE_UPDATED)}) / 60)"),
        ],
        key=("allowance", "budget"),
        sort_by="Used (%)",
        height=6,
    )


def history() -> Any:
    used = f"{_ALL.raw(m.ALLOWANCE_USED)} and {_newest(_ALL.raw(m.ALLOWANCE_UPDATED))}"
    line = Line("{{allowance}}: {{budget}}", f"max by (allowance, budget) ({used})")
    description = "Of every allowance, whatever the project. It is known only while a run reports."
    missing = "No run has an allowance"
    return (
        p.graph(
            "Allowance used", description, "percentunit", [line], width=7, height=9, missing=missing
        )
        .axis_soft_max(1)
        .span_nulls(True)
    )
