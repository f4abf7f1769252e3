"""A comparison as cells and sentences. Every format shows these, so none can disagree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_energy,
    format_large,
    format_loss,
    format_number,
    percent,
    plural,
)
from greentrain.report.analysis.meters import join_bases
from greentrain.report.compare.allowances import outlook_sentence, standing_sentence
from greentrain.report.compare.grouping import Grouping
from greentrain.report.compare.run_line import RunLine, line_sum
from greentrain.report.compare.runs import Comparison
from greentrain.report.text.figures import energy_text, or_unmeasured, tags_text

BASIS_KEY = "Basis of the energy: M measured, E estimated, S simulated, U unmeasured."
_MOST_IMPORTANT_FIRST = (
    *(">Best loss", "Tags", ">To target", "Status", "User", ">Time", ">J/token", ">J/sample"),
    *(">GPU-hours", ">Failed", ">Repeated", ">Steps", ">CO2e to target", ">Time to target"),
    ">Share",
)
_GAP = 2  # between columns
_TAG_CHARACTERS = 32  # in a table of limited width


def findings(comparison: Comparison) -> Iterator[str]:
    """What a group's leader wants to know first."""
    total = comparison.total
    if (joules := total.facility_joules) and (total.failed_joules or total.repeated_joules):
        failed, repeated = (
            f"{percent((part or 0.0) / joules)} ({format_energy(part or 0.0)})" if part else "none"
            for part in (total.failed_joules, total.repeated_joules)
        )
        yield f"Of the energy ({total.basis}), failed runs took {failed}, repeated work {repeated}."
    for allowance in comparison.allowances:
        yield f"{outlook_sentence(allowance)} {standing_sentence(allowance, total.basis)}"


def largest(lines: Sequence[RunLine], most: float, noun: str) -> list[RunLine]:
    """At most so many, in their order. The last then stands for all that used less energy."""
    if len(lines) <= most:
        return list(lines)
    order = sorted(range(len(lines)), key=lambda at: -(lines[at].facility_joules or 0.0))
    kept, rest = sorted(order[: int(most) - 1]), [lines[at] for at in order[int(most) - 1 :]]
    basis = join_bases(*{line.basis for line in rest})
    others = RunLine(name=plural(len(rest), f"smaller {noun}"), basis=basis)
    return [*(lines[at] for at in kept), line_sum([*rest, others])]


def text_table(
    comparison: Comparison, width: float = math.inf, most: float = math.inf
) -> tuple[list[str], list[list[list[str]]]]:
    """The columns, and the rows of the runs and of the totals, with at `most` so many of each.

    Columns that are empty for every run are left out, and so are lesser ones beyond `width`.
    """
    by = Grouping.parse(comparison.by) if comparison.by else None
    whole = comparison.total.operational_grams
    groups = largest(comparison.groups if by else comparison.projects, most, "group")
    lines = largest(comparison.runs, most, "run")
    if by:
        rank = {group.name: at for at, group in enumerate(comparison.groups)}
        lines.sort(key=lambda run: rank[by.label(run)] if run.path else len(rank))
    lines += [comparison.shared] if comparison.shared else []
    runs = [cells(line, whole, by) for line in lines]
    totals = [cells(line, whole, by) for line in (*groups, comparison.total)]
    for row in runs if width < math.inf else ():
        if len(row["Tags"]) > _TAG_CHARACTERS:
            row["Tags"] = row["Tags"][: _TAG_CHARACTERS - 3] + "..."
    widths = {
        name: max(len(name.lstrip(">")), *(len(row[name]) for row in (*runs, *totals)))
        for name in totals[0]
        if any(row[name] for row in runs or totals)
    }
    if len({run.user for run in comparison.runs}) < 2 and by != Grouping("user"):
        widths.pop("User", None)
    lesser = [name for name in _MOST_IMPORTANT_FIRST if not (by and name == by.title)]
    columns = fitting_columns(widths, lesser, width)
    return columns, [[[row[n] for n in columns] for row in rows] for rows in (runs, totals)]


def fitting_columns(widths: Mapping[str, int], lesser: Sequence[str], room: float) -> list[str]:
    """In the order of `widths`. Each of the `lesser`, in turn, stays if there is room for it."""
    kept = widths.keys() - lesser
    for name in lesser:
        if name in widths and sum(widths[n] + _GAP for n in (*kept, name)) - _GAP <= room:
            kept.add(name)
    return [name for name in widths if name in kept]


def _to_target(line: RunLine) -> dict[str, str]:
    energy, carbon, time = "" if line.target_loss is None else "not reached", "", ""
    if line.target_seconds is not None:
        energy, time = (
            energy_text(line.target_facility_joules),
            format_duration(line.target_seconds),
        )
        carbon = or_unmeasured(line.target_grams, format_carbon).removesuffix(" CO2e")
    return {">To target": energy, ">CO2e to target": carbon, ">Time to target": time}


def cells(line: RunLine, whole_grams: float | None, by: Grouping | None = None) -> dict[str, str]:
    """By column. One whose name starts with ">" holds numbers."""
    grams, per_sample = line.operational_grams, line.it_joules_per_sample
    group = {by.title: by.value(line) or ""} if by else {}
    tags = {name: text for name, text in (line.tags or {}).items() if not (by and name == by.tag)}

    def share(joules: float | None) -> str:
        return percent(joules / line.facility_joules) if joules and line.facility_joules else ""

    return {
        "Run": line.name,
        **group,
        "User": line.user or "",
        "Status": line.status.replace("_", " "),
        ">Time": "" if line.duration_seconds is None else format_duration(line.duration_seconds),
        ">GPU-hours": format_large(line.gpu_hours) if line.gpu_hours else "",
        ">Steps": "" if line.steps is None else f"{line.steps:,.0f}",
        ">Energy": energy_text(line.facility_joules),
        ">CO2e": or_unmeasured(grams, format_carbon).removesuffix(" CO2e"),
        ">Share": percent(grams / whole_grams) if grams is not None and whole_grams else "",
        ">Failed": share(line.failed_joules),
        ">Repeated": share(line.repeated_joules),
        ">J/token": format_number(line.it_joules_per_token) if line.it_joules_per_token else "",
        ">J/sample": format_number(per_sample) if per_sample else "",
        ">Best loss": "" if line.best_loss is None else format_loss(line.best_loss),
        **_to_target(line),
        "Tags": tags_text(tags),
        "Basis": "+".join(word[:1].upper() for word in line.basis.split(" + ")),
    }
