"""A comparison as one page that needs no network, script or other file."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from operator import add

from greentrain.allowance.months import month_span
from greentrain.allowance.status import RECENT_SECONDS, AllowanceStatus
from greentrain.core.formatting import (
    ENERGY_UNITS,
    format_carbon,
    format_duration,
    format_energy,
    format_large,
    listed,
    percent,
)
from greentrain.core.units import Amount
from greentrain.report.analysis.meters import derived_basis
from greentrain.report.compare.allowances import (
    allowance_name,
    allowance_tone,
    outlook_sentence,
    spent_of,
    standing_sentence,
)
from greentrain.report.compare.grouping import Grouping
from greentrain.report.compare.run_line import RunLine
from greentrain.report.compare.runs import Comparison
from greentrain.report.compare.text import BASIS_KEY, largest, text_table
from greentrain.report.render.html.charts import MAX_BARS, with_share
from greentrain.report.render.html.geometry import XY, Axis, Bar, Chart, DateAxis, bars
from greentrain.report.render.html.page import template
from greentrain.report.text.figures import Figure, energy_text, or_unmeasured
from greentrain.version import __version__

MAX_ROWS = 500  # of runs, and of groups; a browser takes seconds to lay out many more
_LONGEST_OUTLOOK = 2.0  # how far a chart looks ahead, over how far it looks back
_FIRST_COLUMNS = ("Run", ">Energy", ">CO2e", "Basis", ">Best loss", "Tags")
# Each outcome's label, style and definition.
_OUTCOMES = {
    "completed": ("Completed", "good", "Runs that did all their work."),
    "stopped": (
        "Stopped early",
        "gpu",
        "Runs that were stopped on purpose, or from whose checkpoint another run went on.",
    ),
    "running": ("Still running", "host", "Runs that have not ended."),
    "unknown": ("Not known", "other", "Runs from CodeCarbon's files, which do not say."),
    "repeated": (
        "Repeated",
        "warn",
        "Steps that were done twice, because a run went on from an older checkpoint.",
    ),
    "failed": ("Failed", "bad", "Runs that crashed or were killed, and were never resumed."),
}


def render_page(comparison: Comparison) -> str:
    columns, (runs, totals) = text_table(comparison, most=MAX_ROWS)
    spending, by = comparison.spending, Grouping.parse(comparison.by or "project")
    projects = sorted({run.project for run in comparison.runs if run.project})
    outcomes = [(*_OUTCOMES[name], joules) for name, joules in spending.joules.items()]
    whole, basis = comparison.total.facility_joules or 1.0, comparison.total.basis
    return template("compare.html").render(
        comparison=comparison,
        title=listed(projects, 3) or "All runs",
        tiles=list(_tiles(comparison.total)),
        allowances=[
            (allowance_name(status), status, list(_allowance_charts(status)))
            for status in comparison.allowances
        ],
        verdicts=[
            (allowance_tone(status), outlook_sentence(status), standing_sentence(status, basis))
            for status in comparison.allowances
        ],
        spending=_spending_chart(comparison),
        outcomes=outcomes,
        outcome_bars=bars(
            ((label, x, style) for label, style, _, x in outcomes), with_share(whole)
        ),
        by=by.title,
        group_bars=_group_bars(comparison.groups or comparison.projects, whole),
        group_table=_arranged(columns, totals, {"Run": by.title, "Status": ">Runs"}),
        run_table=_arranged(columns, runs, {}),
        cautions=[note for note in comparison.notes if note.startswith("The total")],
        notes=[*(n for n in comparison.notes if not n.startswith("The total")), BASIS_KEY][:100],
        version=__version__,
        max_rows=MAX_ROWS,
    )


def _arranged(
    columns: list[str], rows: list[list[str]], renamed: dict[str, str]
) -> tuple[list[str], list[list[str]]]:
    """With those columns first that must show without scrolling, and without the empty ones."""
    order = map(columns.index, dict.fromkeys([*filter(columns.count, _FIRST_COLUMNS), *columns]))
    kept = [at for at in order if any(row[at] for row in rows)]
    names = [renamed.get(columns[at], columns[at]) for at in kept]
    return names, [[row[at] for at in kept] for row in rows]


def _tiles(total: RunLine) -> Iterator[Figure]:
    if not total.runs:
        return
    joules, basis = total.facility_joules, total.basis
    yield Figure("Facility energy", energy_text(joules), basis, note=total.status)
    carbon = or_unmeasured(total.operational_grams, format_carbon)
    yield Figure("Emissions", carbon, derived_basis(basis), note="operational")
    if total.gpu_hours:
        timed = "simulated" if "simulated" in basis else "measured"
        yield Figure("GPU time", format_large(total.gpu_hours), timed, note="GPU-hours")
    else:
        yield Figure("Running time", format_duration(total.duration_seconds or 0.0), "measured")
    if joules and total.failed_joules is not None:
        lost = total.failed_joules + (total.repeated_joules or 0.0)
        yield Figure("Failed and repeated", percent(lost / joules), basis, note=format_energy(lost))


def _spending_chart(comparison: Comparison) -> Chart | None:
    times, series = comparison.spending.times, comparison.spending.joules_by_then
    if not (times and series):
        return None
    stacked, below = {}, [0.0] * len(times)
    for outcome, joules in series.items():
        stacked[outcome] = below = list(map(add, below, joules))
    title = f"Facility energy so far ({comparison.total.basis})"
    chart = Chart(title, DateAxis.between(times[0], times[-1]), Axis.around(below, ENERGY_UNITS))
    for outcome, tops in reversed(stacked.items()):
        label, style, _ = _OUTCOMES[outcome]
        chart.area(list(zip(times, tops, strict=True)), f"{style} solid", label)
    return chart


def _allowance_charts(status: AllowanceStatus) -> Iterator[Chart]:
    now, out = status.time, status.runs_out
    histories = {budget: _history(status, budget) for budget in status.terms.budget}
    start = min(now - 60, *(history[0][0] for history in histories.values()))
    end = month_span(now)[1] if status.month else now
    # `runs_out` is the time of the budget that runs out first. The others keep their own pace.
    paces = {budget: _pace(status, budget, history) for budget, history in histories.items()}
    has_outlook = out is not None and out > now and max(paces.values()) > 0
    if out and has_outlook and not status.month:
        end = min(out, now + _LONGEST_OUTLOOK * (now - start))
    for budget, spent in histories.items():
        amounts = Axis.around([budget.value, *(y for _, y in spent)], dict([budget.unit]))
        title = f"Spent of {budget}{' a month' * bool(status.month)}"
        chart = Chart(title, DateAxis.between(start, end), amounts)
        chart.area(spent, "gpu")
        chart.line(spent, "gpu", "Spent")
        if out and has_outlook:
            share = paces[budget] / max(paces.values()) * (min(out, end) - now) / (out - now)
            reached = spent[-1][1] + share * (budget.value - spent[-1][1])
            chart.line([spent[-1], (min(out, end), reached)], "plan", "Outlook (estimated)")
        chart.line([(start, budget.value), (end, budget.value)], "bad thin", "Allowance")
        yield chart


def _history(status: AllowanceStatus, budget: Amount) -> list[XY]:
    """Up to now. That of an allowance per month drops to zero at each month's end."""
    known = [(point.time, getattr(point.spent, budget.dimension)) for point in status.history]
    points: list[XY] = []
    for time, spent in (*known, (status.time, spent_of(status, budget))):
        if status.month and points and (turn := month_span(points[-1][0])[1]) <= time:
            points += [(turn, points[-1][1]), (turn, 0.0)]
        points.append((min(time, status.time), spent))
    return points


def _pace(status: AllowanceStatus, budget: Amount, history: list[XY]) -> float:
    """What was spent of late, over what is left."""
    since = status.time - RECENT_SECONDS
    recent = (max(0.0, b[1] - a[1]) for a, b in pairwise(history) if b[0] > since)
    left = budget.value - spent_of(status, budget)
    return sum(recent) / left if left > 0 else 0.0


def _group_bars(groups: list[RunLine], whole_joules: float) -> list[Bar]:
    ranked = sorted(groups, key=lambda group: -(group.facility_joules or 0.0))
    items = ((g.name, g.facility_joules, "gpu") for g in largest(ranked, MAX_BARS, "group"))
    return bars(items, with_share(whole_joules))
