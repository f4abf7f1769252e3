"""Runs side by side, from run directories and from CodeCarbon's `emissions.csv` files."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.energy import add_known
from greentrain.core.errors import LedgerError
from greentrain.core.formatting import (
    listed,
    plural,
)
from greentrain.report.analysis.meters import UNMEASURED, join_bases, lacking
from greentrain.report.build import SERIES_ROWS, load_run
from greentrain.report.compare.codecarbon_runs import CODECARBON, NO_ID, read_codecarbon
from greentrain.report.compare.concurrent_runs import ConcurrentRuns, CountedTwice, LocatedAttempt
from greentrain.report.compare.discovery import find_runs
from greentrain.report.compare.distinct_attempts import count_once
from greentrain.report.model import Report, RunLine, Share, share_sum

_ROUNDING = 1.001
_SUMMED = (
    "duration_seconds",
    "gpu_hours",
    "steps",
    "tokens",
    "facility_joules",
    "operational_grams",
)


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


def compare_runs(paths: Iterable[Path], **repricing: object) -> Comparison:
    """Each joule counts once, however many folders, checkpoints and files hold it."""

    def load(run_dir: Path, rows: int = SERIES_ROWS) -> Report:
        return load_run(run_dir, rows=rows, progress=None, **repricing)

    reports, rows, notes = _read(paths, partial(load, rows=1))
    runs, parts, reduced = [], [], []
    known: dict[str, list[Share]] = defaultdict(list)
    for (path, report), shares in zip(
        reports.items(), count_once([*reports.values()]), strict=True
    ):
        for share in shares:
            known[share.run_id].append(share)
        if shares:
            runs.append(_run_line(report, share_sum(shares), path))
            own = {share.id for share in shares if not share.carried}
            parts += [
                (report.project, LocatedAttempt(path, u))
                for u in report.attempt_list
                if u.id in own
            ]
            reduced += [path] * (share_sum(shares) != share_sum(report.shares))
    runs = _named_apart(runs)
    runs += filter(None, (_beyond(row, known[row.run_id]) for row in _fullest(rows)))
    concurrent = ConcurrentRuns(load)
    overlaps = concurrent.counted_twice([part for _, part in parts])
    projects = []
    names = dict.fromkeys(run.project for run in runs)
    for name in names if len(names) > 1 else ():
        within = concurrent.counted_twice([part for project, part in parts if project == name])
        projects.append(
            _total(name or "No project", [r for r in runs if r.project == name], within)
        )
    notes = [
        *_about_repeats(runs, len(reports) + len(rows), reduced, overlaps),
        *notes,
        *_about_gaps(runs, any(repricing.values())),
    ]
    return Comparison(runs, _shared(overlaps), projects, _total("Total", runs, overlaps), notes)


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
        run_dirs, unread = find_runs(path)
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
        covers=part.label if part and part.covered_ranks < part.ranks else None,
    )


def _named_apart(runs: list[RunLine]) -> list[RunLine]:
    """Runs with one name, as in a sweep's folders, go by their paths."""
    names = Counter(run.name for run in runs)
    return [replace(run, name=run.path) if names[run.name] > 1 else run for run in runs]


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
    pairs = {key: (getattr(row, key), getattr(known, key) or 0.0) for key in _SUMMED}
    return replace(row, **{key: a and max(0.0, a - b) for key, (a, b) in pairs.items()})


def _shared(overlaps: Sequence[CountedTwice]) -> RunLine | None:
    if not overlaps:
        return None
    return RunLine(
        name="Recorded twice",
        basis="",
        duration_seconds=None,
        gpu_hours=-sum(overlap.gpu_hours for overlap in overlaps) or None,
        facility_joules=-sum(overlap.facility_joules for overlap in overlaps),
        operational_grams=-sum(overlap.grams for overlap in overlaps),
    )


def _total(name: str, runs: Sequence[RunLine], overlaps: Sequence[CountedTwice]) -> RunLine:
    lines = [*runs, *filter(None, [_shared(overlaps)])]
    sums = {key: add_known(getattr(line, key) for line in lines) for key in _SUMMED}
    bases = [run.basis for run in runs]
    basis = lacking(join_bases(*bases), any(UNMEASURED in basis for basis in bases))
    return RunLine(name=name, status=plural(len(runs), "run"), basis=basis, **sums)  # type: ignore[arg-type]


def _about_repeats(
    runs: Sequence[RunLine], found: int, reduced: Sequence[Path], overlaps: Sequence[CountedTwice]
) -> Iterator[str]:
    def names(paths: Iterable[Path]) -> str:
        wanted = set(map(str, paths))
        return listed([run.name for run in runs if run.path in wanted])

    yield "Energy is the facility's, with each run's PUE. Emissions are operational."
    if found > len(runs):
        yield f"Left out {plural(found - len(runs), 'record')} of runs that are already counted."
    if reduced:
        yield f"Shown without what a checkpoint or a copy has from other runs: {names(reduced)}."
    if overlaps:
        yield (
            f"A GPU or host of {names(overlap.run_dir for overlap in overlaps)} was in use by an "
            "earlier run too. Each run shows all that its meters read; the total counts that once."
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
