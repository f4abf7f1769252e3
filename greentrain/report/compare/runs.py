"""Runs side by side, from run directories and from CodeCarbon's `emissions.csv` files."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.errors import LedgerError
from greentrain.core.formatting import listed, plural
from greentrain.ledger import layout
from greentrain.ledger.reader import ledger_files
from greentrain.report.analysis.losses import check_target
from greentrain.report.analysis.meters import UNMEASURED, join_bases, lacking
from greentrain.report.build import SERIES_ROWS, load_run
from greentrain.report.compare.codecarbon_runs import CODECARBON, NO_ID, read_codecarbon
from greentrain.report.compare.common_loss import only_new_bests, with_losses
from greentrain.report.compare.concurrent_runs import ConcurrentRuns, LocatedAttempt
from greentrain.report.compare.distinct_attempts import count_once, without
from greentrain.report.model import LINE_FIGURES, Report, RunLine, Share, add_fields, share_sum

_ROUNDING = 1.001


class Comparison(Struct, frozen=True):
    runs: list[RunLine]
    shared: RunLine | None  # negative: what runs that used the same meters have each recorded
    projects: list[RunLine]  # a total for each project, if there are several
    total: RunLine
    notes: list[str]

    @property
    def lines(self) -> list[RunLine]:
        """Those that add up to the total."""
        return [*self.runs, self.shared] if self.shared else self.runs


def compare_runs(
    paths: Iterable[Path], *, target_loss: float | None = None, **repricing: object
) -> Comparison:
    """Each joule counts once, however many folders, checkpoints and files hold it."""
    check_target(target_loss)

    def load(run_dir: Path, rows: int = SERIES_ROWS) -> Report:
        report = load_run(run_dir, rows=rows, progress=None, target_loss=None, **repricing)
        return only_new_bests(report)

    reports, rows, read_notes = _read(paths, partial(load, rows=1))
    runs, attempts, reduced = [], [], []
    known: dict[str, list[Share]] = defaultdict(list)
    counted = count_once(list(reports.values()))
    for (path, report), shares in zip(reports.items(), counted, strict=True):
        for share in shares:
            known[share.run_id].append(share)
        if shares:
            runs.append(_run_line(report, share_sum(shares), path))
            own = {share.id for share in shares if not share.carried}
            uses = (use for use in report.attempt_list if use.id in own)
            attempts += [LocatedAttempt(path, report.project, use) for use in uses]
            reduced += [str(path)] * (share_sum(shares) != share_sum(report.shares))
    # Runs with one name, as in a sweep's folders, go by their paths.
    names = Counter(run.name for run in runs)
    runs = [replace(run, name=run.path) if names[run.name] > 1 else run for run in runs]
    runs += filter(None, (_beyond(row, known[row.run_id]) for row in _fullest(rows)))
    by_path = {str(path): report for path, report in reports.items()}
    runs, loss_notes = with_losses(runs, by_path, target_loss)
    concurrent = ConcurrentRuns(load)
    overlaps = concurrent.counted_twice(attempts)
    shared = replace(add_fields(overlaps, *LINE_FIGURES), path="") if overlaps else None
    projects, totals = dict.fromkeys(run.project for run in runs), []
    for name in projects if len(projects) > 1 else ():
        within = concurrent.counted_twice(item for item in attempts if item.project == name)
        totals.append(_total(name or "No project", [r for r in runs if r.project == name], within))
    notes = [
        *_about_repeats(runs, len(reports) + len(rows), reduced, [line.path for line in overlaps]),
        *loss_notes,
        *read_notes,
        *_about_gaps(runs, any(repricing.values())),
    ]
    return Comparison(runs, shared, totals, _total("Total", runs, overlaps), notes)


def _read(
    paths: Iterable[Path], load: Callable[[Path], Report]
) -> tuple[dict[Path, Report], list[RunLine], list[str]]:
    """The reports by folder, the rows of CSV files, and notes on what was hard to read."""
    reports, rows, notes = {}, [], []
    for path in paths:
        if not path.exists():
            raise LedgerError(f"{path} does not exist. Give run directories or emissions.csv files")
        if not path.is_dir():
            found, remarks = read_codecarbon(path)
            rows += found
            notes += remarks
            continue
        run_dirs, unread = _find_runs(path)
        for run_dir in run_dirs or [path]:
            try:
                reports[run_dir] = load(run_dir)
            except LedgerError:
                if len(run_dirs) < 2:
                    raise
                unread.append(str(run_dir))
        if unread:
            notes.append(f"The total may be too low: could not read {listed(unread)}.")
    if not (reports or rows):
        raise LedgerError(" ".join(notes).removeprefix("The total may be too low: "))
    return reports, rows, notes


def _find_runs(folder: Path) -> tuple[list[Path], list[str]]:
    """The runs, `folder` itself included, and the folders that could not be looked into."""
    runs, visited = [], set()
    errors: list[OSError] = []
    for name, inner, _ in os.walk(folder, onerror=errors.append, followlinks=True):
        path = Path(name)
        if (real := path.resolve()) in visited:  # a link may lead in a circle
            inner.clear()
            continue
        visited.add(real)
        inner.sort()
        # A job that failed as it started leaves a folder with no ledger.
        if any(ledger_files(path, number) for number in layout.attempt_numbers(path)):
            runs.append(path)
    return runs, [str(error.filename) for error in errors]


def _run_line(report: Report, share: Share, path: Path) -> RunLine:
    part = report.coverage
    return RunLine(
        name=report.name,
        project=report.project,
        run_id=report.run_id,
        path=str(path),
        status=report.status,
        basis=report.energy.facility_basis,
        duration_seconds=share.duration_seconds,
        gpu_hours=share.gpu_hours,
        steps=share.steps if report.steps_counted else None,
        tokens=share.tokens or None,
        facility_joules=share.facility_joules,
        operational_grams=share.operational_grams,
        it_joules_per_token=report.throughput.joules_per_token,
        samples=share.samples or None,
        it_joules_per_sample=report.throughput.joules_per_sample,
        covers=part.label if part and part.covered_ranks < part.ranks else None,
    )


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
    bases = [run.basis for run in runs]
    basis = lacking(join_bases(*bases), any(UNMEASURED in basis for basis in bases))
    label = RunLine(name=name, status=plural(len(runs), "run"), basis=basis)
    return add_fields([*runs, *overlaps, label], *LINE_FIGURES)


def _about_repeats(
    runs: Sequence[RunLine], found: int, reduced: Sequence[str], overlapped: Sequence[str]
) -> Iterator[str]:
    def names(paths: Sequence[str]) -> str:
        return listed([run.name for run in runs if run.path in paths])

    yield "Energy is the facility's, with each run's PUE. Emissions are operational."
    if found > len(runs):
        yield f"Left out {plural(found - len(runs), 'record')} of runs that are already counted."
    if reduced:
        yield f"Shown without what a checkpoint or a copy has from other runs: {names(reduced)}."
    if overlapped:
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
