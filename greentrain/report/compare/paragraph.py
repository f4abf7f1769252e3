"""A whole project's energy and carbon as a paragraph for a paper. It must be true on its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from greentrain.core.formatting import (
    format_energy,
    format_large,
    format_number,
    listed,
    percent,
    plural,
    utc,
)
from greentrain.core.units import JOULES_PER_KWH
from greentrain.report.analysis.meters import UNMEASURED
from greentrain.report.analysis.summary import RunSummary
from greentrain.report.compare.codecarbon_runs import CODECARBON
from greentrain.report.compare.period import Period
from greentrain.report.compare.run_line import RunLine
from greentrain.report.text.methods import carbon_sentences, recording_sentence


def project_paragraph(
    runs: Sequence[RunLine],
    total: RunLine,
    summaries: Sequence[RunSummary],
    period: Period,
    is_complete: bool,
) -> str:
    """`summaries` are those of `runs`. It is not complete if a run could not be read."""
    if not runs:
        return ""
    sentences = [
        *_work(runs, total, summaries, period),
        *_method(runs, summaries, is_complete),
        *_results(runs, total, summaries),
    ]
    return " ".join(sentences)


def _work(
    runs: Sequence[RunLine], total: RunLine, summaries: Sequence[RunSummary], period: Period
) -> Iterator[str]:
    text = f"This work took {plural(len(runs), 'training run')}"
    if total.start_time is not None and total.end_time is not None:
        first, last = (f"{utc(t):%Y-%m-%d}" for t in (total.start_time, total.end_time - 1e-3))
        text += f" on {first}" if last <= first else f" between {first} and {last}"
    models = sorted({m.name for run in summaries for m in run.meters if m.covers == "gpu"})
    if total.gpu_hours:
        text += f", with {format_large(total.gpu_hours)} GPU-hours"
        text += f" on {listed(models)}" if models else ""
    yield f"{text}."
    if str(period):
        yield f"Only what they spent {period} is counted."
    if live := sum(run.status == "running" for run in runs):
        yield f"{plural(live, 'run')} had not finished when these figures were taken."


def _method(
    runs: Sequence[RunLine], summaries: Sequence[RunSummary], is_complete: bool
) -> Iterator[str]:
    if summaries:
        meters = dict.fromkeys(meter for run in summaries for meter in run.meters)
        versions = listed(sorted({run.version for run in summaries}))
        yield recording_sentence(versions, list(meters))
    if theirs := sum(run.status == CODECARBON for run in runs):
        yield f"The figures of {plural(theirs, 'run')} are taken from files in CodeCarbon's format."
    if short := sum(bool(UNMEASURED in run.basis or run.covers) for run in runs):
        yield f"Not all hardware was measured in {plural(short, 'run')}, so the totals are too low."
    if not is_complete:
        yield "Some records could not be read or dated, so the totals may be too low."


def _results(
    runs: Sequence[RunLine], total: RunLine, summaries: Sequence[RunSummary]
) -> Iterator[str]:
    if not (joules := total.facility_joules):
        return
    used = format_energy(joules)
    if total.it_joules and not any(run.status == CODECARBON for run in runs):
        pue = format_number(joules / total.it_joules, 4)
        overhead = f"or {used} with data-centre overhead (mean PUE {pue})"
        if math.isclose(joules, total.it_joules):
            overhead = "not counting data-centre overhead"
        used = f"{format_energy(total.it_joules)}, {overhead}"
    yield f"With every restart and failure, the runs used {used}."
    lost = {"runs that failed": total.failed_joules, "repeated work": total.repeated_joules}
    if shares := [f"{percent(x / joules, 2)} to {name}" for name, x in lost.items() if x]:
        yield f"Of that energy, {listed(shares).replace(' to ', ' went to ', 1)}."
    if total.operational_grams is not None:
        sources = [use for run in summaries for use in run.sources]
        mean = total.operational_grams / joules * JOULES_PER_KWH
        yield from carbon_sentences(total.operational_grams, mean, sources)
