"""Runs side by side, from run directories, allowances and CodeCarbon's `emissions.csv` files."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.allowance.status import AllowanceStatus
from greentrain.core.formatting import listed, plural
from greentrain.report.analysis.losses import check_target
from greentrain.report.analysis.meters import UNMEASURED, join_bases, lacking
from greentrain.report.compare.allowances import read_allowances
from greentrain.report.compare.codecarbon_runs import CODECARBON, NO_ID
from greentrain.report.compare.common_loss import with_losses
from greentrain.report.compare.concurrent_runs import ConcurrentRuns
from greentrain.report.compare.distinct_attempts import count_once, without
from greentrain.report.compare.grouping import Grouping, Member
from greentrain.report.compare.paragraph import project_paragraph
from greentrain.report.compare.parts import CountedAttempt, counted_attempts, in_period
from greentrain.report.compare.period import Period, within
from greentrain.report.compare.reading import Progress, RunReader, read_paths
from greentrain.report.compare.run_line import LINE_FIGURES, RunLine, line_sum
from greentrain.report.compare.spending import Spending, spending_of
from greentrain.report.model import Share, share_sum

_ROUNDING = 1.001


class Comparison(Struct, frozen=True, kw_only=True):
    runs: list[RunLine]
    shared: RunLine | None  # negative: what runs that used the same meters have each recorded
    projects: list[RunLine]  # a total for each project, if there are several
    by: str | None  # such as "user" or "tag:sweep", if it was asked for
    groups: list[RunLine]  # a total for each value of that, the largest first
    total: RunLine
    since: float | None
    until: float | None
    spending: Spending
    allowances: list[AllowanceStatus]
    paragraph: str  # for a paper
    notes: list[str]

    @property
    def lines(self) -> list[RunLine]:
        """Those that add up to the total."""
        return [*self.runs, self.shared] if self.shared else self.runs


def compare_runs(
    paths: Iterable[Path],
    *,
    by: Grouping | None = None,
    period: Period = Period(),  # noqa: B008 (it is frozen)
    target_loss: float | None = None,
    progress: Progress | None = None,
    **repricing: object,
) -> Comparison:
    """Each joule counts once, however many folders, checkpoints and files hold it."""
    check_target(target_loss)
    asked = {name: value for name, value in repricing.items() if value is not None}
    with closing(RunReader(asked, progress)) as reader:
        return _compare(paths, by, period, target_loss, reader)


def _compare(
    paths: Iterable[Path],
    by: Grouping | None,
    period: Period,
    target_loss: float | None,
    reader: RunReader,
) -> Comparison:
    found = read_paths(paths, reader)
    summaries = {str(path): summary for path, summary in found.summaries.items()}
    counted = dict(zip(summaries, count_once(list(summaries.values())), strict=True))
    every_attempt = counted_attempts(found.summaries, list(counted.values()), reader)
    every_row = _rows_beyond(found.rows, counted.values())
    distinct = sum(map(bool, counted.values())) + len(every_row)

    attempts: dict[str, list[CountedAttempt]] = defaultdict(list)  # by their run's path
    for attempt in in_period(every_attempt, period, reader):
        attempts[attempt.line.path].append(attempt)
    parts = {path: [part for one in own for part in one.parts] for path, own in attempts.items()}
    rows = [within(row, period) for row in every_row if period.share_of(row) > 0]
    runs, loss_notes = with_losses([*map(line_sum, parts.values()), *rows], summaries, target_loss)

    members = [Member(run, attempts.get(run.path, [])) for run in runs]
    projects, asked = Grouping().split(members), by.split(members) if by else {}
    tables = [{"Total": members}, projects if len(projects) > 1 else {}, asked]
    doubled = ConcurrentRuns(summaries, period, reader).counted_twice(
        [[one for run in group for one in run.attempts] for t in tables for group in t.values()]
    )
    overlaps, of_each = doubled[0], iter(doubled)
    (total,), project_totals, groups = (
        [_total(name, [run.line for run in group], next(of_each)) for name, group in table.items()]
        for table in tables
    )

    shown = [summaries[path] for path in parts]
    allowances, allowance_notes = read_allowances(found.allowances, shown)
    undated = sum(row.start_time is None for row in every_row) if str(period) else 0
    reduced = {p for p in parts if _joules(counted[p]) != _joules(summaries[p].shares)}
    notes = [
        "Energy is the facility's, with each run's PUE. Emissions are operational.",
        *_about_period(period, distinct - len(runs) - undated, undated),
        *(by.notes(members) if by else ()),
        *found.notes,
        *_about_gaps(runs, bool(reader.repricing)),
        *allowance_notes,
        *_about_repeats(runs, len(summaries) + len(found.rows) - distinct, reduced, overlaps),
        *loss_notes,
    ]
    return Comparison(
        runs=runs,
        shared=replace(line_sum(overlaps), path="", status="") if overlaps else None,
        projects=project_totals,
        by=str(by) if by else None,
        groups=sorted(groups, key=lambda group: -(group.facility_joules or 0.0)),
        total=replace(total, best_loss=None, loss_kind=None),
        since=period.since if math.isfinite(period.since) else None,
        until=period.until if math.isfinite(period.until) else None,
        spending=spending_of([*(part for own in parts.values() for part in own), *rows, *overlaps]),
        allowances=allowances,
        paragraph=project_paragraph(runs, total, shown, period, not (found.unread or undated)),
        notes=notes,
    )


def _joules(shares: Iterable[Share]) -> float:
    return math.fsum(share.facility_joules or 0.0 for share in shares)


def _rows_beyond(rows: Sequence[RunLine], counted: Iterable[Sequence[Share]]) -> list[RunLine]:
    """What the rows of CSV files add to the run directories."""
    known: dict[str, list[Share]] = defaultdict(list)
    for shares in counted:
        for share in shares:
            known[share.run_id].append(share)
    return [line for row in _fullest(rows) if (line := _beyond(row, known[row.run_id]))]


def _fullest(rows: Iterable[RunLine]) -> list[RunLine]:
    """CodeCarbon writes a run's totals so far at every flush, so its largest row holds them all."""
    by_run: dict[str, list[RunLine]] = {}
    for row in rows:
        by_run.setdefault(row.run_id, []).append(row)
    return [
        max(group, key=lambda row: (row.facility_joules or 0.0, row.duration_seconds or 0.0))
        for group in by_run.values()
    ]


def _beyond(row: RunLine, shares: Sequence[Share]) -> RunLine | None:
    """What a CSV row adds to `shares`. A checkpoint lacks what its run spent after saving it."""
    if not shares:
        return row
    known = share_sum(shares)
    is_more = (row.facility_joules or 0.0) > _ROUNDING * (known.facility_joules or 0.0)
    if not (is_more and all(share.carried for share in shares)):
        return None
    return without(row, known, LINE_FIGURES)


def _total(name: str, runs: Sequence[RunLine], overlaps: Sequence[RunLine]) -> RunLine:
    bases = {run.basis for run in runs}
    basis = lacking(join_bases(*bases), any(UNMEASURED in basis for basis in bases))
    label = RunLine(name=name, status=plural(len(runs), "run"), runs=len(runs), basis=basis)
    scored = [run for run in runs if run.best_loss is not None]
    if len({run.project for run in scored}) == 1:  # losses of different tasks do not compare
        best = min(run.best_loss or 0.0 for run in scored)
        label = replace(label, best_loss=best, loss_kind=scored[0].loss_kind)
    if not runs:
        return replace(label, basis="", facility_joules=0.0, operational_grams=0.0)
    return line_sum([*runs, *overlaps, label])


def _about_period(period: Period, outside: int, undated: int) -> Iterator[str]:
    if str(period):
        left_out = f" Left out {plural(outside, 'run')} of other times." * bool(outside)
        yield f"Only what was spent {period} counts, but losses are those of whole runs.{left_out}"
    if undated:
        yield f"The total may be too low: left out {plural(undated, 'run')} without a date."


def _about_repeats(
    runs: Sequence[RunLine], doubles: int, reduced: Set[str], overlaps: Sequence[RunLine]
) -> Iterator[str]:
    def names(paths: Set[str]) -> str:
        return listed([run.name for run in runs if run.path in paths])

    if doubles:
        yield f"Left out {plural(doubles, 'record')} of runs that are already counted."
    if reduced:
        yield f"Shown without what a checkpoint or a copy has from other runs: {names(reduced)}."
    if overlapped := {line.path for line in overlaps}:
        yield (
            f"A GPU or host of {names(overlapped)} was in use by an earlier run too. Each run "
            "shows all that its meters read; the total counts that once."
        )
    if (nameless := sum(run.run_id.startswith(NO_ID) for run in runs)) > 1:
        yield f"{nameless} rows have no run_id. Each counts, though some may repeat one run."


def _about_gaps(runs: Sequence[RunLine], repriced: bool) -> Iterator[str]:
    if unknown := sum(None in (run.operational_grams, run.facility_joules) for run in runs):
        yield f"The total is too low: energy or emissions are missing for {plural(unknown, 'run')}."
    if names := [run.name for run in runs if run.basis.endswith("+ unmeasured")]:
        yield f"The total is too low: a GPU of {listed(names)} was not measured."
    if names := [f"{run.name} ({run.covers})" for run in runs if run.covers]:
        yield f"The total is too low, since only a part was measured of {listed(names)}."
    if names := [run.name for run in runs if run.status not in ("completed", CODECARBON)]:
        yield f"Not completed: {listed(names)}."
    if len({"simulated" in run.basis for run in runs}) > 1:
        yield "The total mixes simulated runs with real ones."
    if repriced and any(run.status == CODECARBON for run in runs):
        yield "CodeCarbon's rows keep their own intensity and PUE."
