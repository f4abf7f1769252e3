"""Each run as parts that add up to it: its attempts, and the times in which it repeated work.

A part has a start and an end, so that it can be cut to a period and drawn over time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.core.energy import add_known
from greentrain.report.analysis.summary import AttemptMeters, RunSummary
from greentrain.report.compare.period import Period, within
from greentrain.report.compare.reading import RunReader, read_series
from greentrain.report.model import RunLine, Share

_ROWS_TO_CUT = 2000  # of a run's series; power is taken to be constant within one


class CountedAttempt(NamedTuple):
    line: RunLine  # under the name, path and status of its run
    repeats: list[RunLine]  # these have no figure but `repeated_joules`
    meters: AttemptMeters | None = None  # None if it has no ledger in the run's folder

    @property
    def parts(self) -> list[RunLine]:
        return [*self.repeats, self.line]


def counted_attempts(
    summaries: Mapping[Path, RunSummary], counted: Sequence[Sequence[Share]]
) -> Iterator[CountedAttempt]:
    """`counted` has the shares that count under each of the summaries."""
    # What runs that did not fail have taken over from checkpoints: the longest record of each.
    taken_over = (s for run in summaries.values() if not run.has_failed for s in run.shares)
    saved = {s.id: s for s in sorted(taken_over, key=lambda share: share.duration_seconds)}
    pairs = list(zip(summaries.items(), counted, strict=True))
    names = Counter(run.name for (_, run), shares in pairs if shares)
    for (path, run), shares in pairs:
        for share in shares:
            # Runs with one name, as in a sweep's folders, go by their paths.
            line = _line(run, share, path, str(path) if names[run.name] > 1 else run.name)
            kept = saved.get(share.id) or saved.get(share.run_id)
            if run.has_failed and kept is None:
                line, repeats = replace(line, failed_joules=line.facility_joules), []
            else:
                repeats = list(_repeats(line, run, share, kept if run.has_failed else None))
            yield CountedAttempt(line, repeats, run.attempts.get(share.id))


def _line(run: RunSummary, share: Share, path: Path, name: str) -> RunLine:
    none = None if share.facility_joules is None else 0.0
    return RunLine(
        name=name,
        project=run.project,
        user=run.user,
        account=run.account,
        tags=run.tags,
        run_id=run.run_id,
        path=str(path),
        status=run.status,
        basis=run.basis,
        start_time=share.start_time,
        end_time=share.start_time + share.duration_seconds,
        duration_seconds=share.duration_seconds,
        gpu_hours=share.gpu_hours,
        steps=share.steps if run.steps_counted else None,
        tokens=share.tokens or None,
        samples=share.samples or None,
        it_joules=add_known((share.gpu_joules, share.host_joules)),
        facility_joules=share.facility_joules,
        operational_grams=share.operational_grams,
        failed_joules=none,
        repeated_joules=none,
        it_joules_per_token=run.joules_per_token,
        it_joules_per_sample=run.joules_per_sample,
        covers=run.covers,
    )


def _repeats(line: RunLine, run: RunSummary, share: Share, kept: Share | None) -> Iterator[RunLine]:
    """`kept` is the part of an attempt that failed, up to a checkpoint from which a run went on."""
    if not (line.facility_joules and line.it_joules):
        return
    pue, left = line.facility_joules / line.it_joules, line.facility_joules
    spans = [(start, end, joules * pue) for start, end, joules in run.repeats.get(share.id, ())]
    if kept and kept.id == share.id:
        lost = line.facility_joules - (kept.facility_joules or 0.0)
        times = (share.start_time + item.duration_seconds for item in (kept, share))
        spans.append((next(times), next(times), lost))
    for start, end, joules in spans:
        if (joules := min(joules, left)) > 0:
            left -= joules
            yield RunLine(
                name=line.name,
                path=line.path,
                status=line.status,
                start_time=start,
                end_time=end,
                repeated_joules=joules,
            )


def in_period(
    attempts: Sequence[CountedAttempt], period: Period, reader: RunReader
) -> list[CountedAttempt]:
    """Those that ran in it. The ledger of one that straddles an edge is read, to cut it there."""
    inside = [attempt for attempt in attempts if period.share_of(attempt.line) > 0]
    straddling = [attempt for attempt in inside if period.share_of(attempt.line) < 1]
    cut = iter(reader.each("Cutting runs", partial(_cut, period, reader.repricing), straddling))
    return [next(cut) if period.share_of(attempt.line) < 1 else attempt for attempt in inside]


def _cut(
    period: Period, repricing: Mapping[str, object], attempt: CountedAttempt
) -> CountedAttempt:
    line, repeats, meters = attempt
    rows = []
    if meters:
        series = read_series(repricing, Path(line.path), _ROWS_TO_CUT)
        rows = [row for row in series if row.attempt == meters.number]
    line = within(line, period, rows)
    left, kept = line.facility_joules or 0.0, []
    for part in (within(part, period) for part in repeats if period.share_of(part) > 0):
        kept.append(replace(part, repeated_joules=min(left, part.repeated_joules or 0.0)))
        left -= kept[-1].repeated_joules or 0.0
    return CountedAttempt(line, kept, meters)
