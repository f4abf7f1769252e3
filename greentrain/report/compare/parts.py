"""Each run as parts that add up to it: its attempts, and the times in which it repeated work.

A part has a start and an end, so that it can be cut to a period and drawn over time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.core.energy import add_known
from greentrain.core.numeric import interpolate
from greentrain.report.analysis.summary import OwnAttempt, RunSummary
from greentrain.report.compare.period import Period, within
from greentrain.report.compare.reading import RunReader, read_series
from greentrain.report.compare.run_line import RunLine
from greentrain.report.model import Interval, Share

_ROWS_TO_CUT = 2000  # of a run's series; power is taken to be constant within one
_SAME_RATIO = 0.999  # two records of one attempt differ by their rounding


class CountedAttempt(NamedTuple):
    line: RunLine  # under the name, path and status of its run
    repeats: list[RunLine]  # these have no figure but `repeated_joules`
    own: OwnAttempt | None = None  # None if it has no ledger in the run's folder

    @property
    def parts(self) -> list[RunLine]:
        return [*self.repeats, self.line]


def counted_attempts(
    summaries: Mapping[Path, RunSummary], counted: Sequence[Sequence[Share]], reader: RunReader
) -> list[CountedAttempt]:
    """`counted` has the shares that count under each of the summaries."""
    # What runs that did not fail have taken over from checkpoints: the furthest of each attempt.
    taken_over = (s for run in summaries.values() if not run.has_failed for s in run.shares)
    saved = {s.id: s for s in sorted(taken_over, key=lambda s: (s.steps, s.duration_seconds))}
    pairs = list(zip(summaries.items(), counted, strict=True))
    names = Counter(run.name for (_, run), shares in pairs if shares)
    attempts: list[CountedAttempt] = []
    resumed: dict[int, tuple[CountedAttempt, int, float]] = {}  # by their places in `attempts`
    for (path, run), shares in pairs:
        for share in shares:
            # Runs with one name, as in a sweep's folders, go by their paths.
            line = _line(run, share, path, str(path) if names[run.name] > 1 else run.name)
            attempt = CountedAttempt(line, [], run.attempts.get(share.id))
            kept = saved.get(share.id) or saved.get(share.run_id)
            if run.has_failed and kept is None:
                attempt = attempt._replace(line=replace(line, failed_joules=line.facility_joules))
            elif line.facility_joules and line.it_joules:
                pue = line.facility_joules / line.it_joules
                for start, end, joules in run.repeats.get(share.id, ()):
                    attempt = _with_repeat(attempt, start, end, joules * pue)
            if run.has_failed and kept and kept.id == share.id:
                lost_steps = next(s.steps for s in run.shares if s.id == share.id) - kept.steps
                if lost_steps > 0 or kept.duration_seconds < share.duration_seconds * _SAME_RATIO:
                    saved_time = share.start_time + kept.duration_seconds
                    resumed[len(attempts)] = (attempt, lost_steps, saved_time)
            attempts.append(attempt)
    work = partial(_with_lost_end, reader.repricing)
    ended = reader.each("Reading crashed runs", work, list(resumed.values()))
    for place, attempt in zip(resumed, ended, strict=True):
        attempts[place] = attempt
    return attempts


def _line(run: RunSummary, share: Share, path: Path, name: str) -> RunLine:
    none = None if share.facility_joules is None else 0.0
    own = run.attempts.get(share.id)
    return RunLine(
        name=name,
        project=run.project,
        user=(own and own.user) or run.user,
        account=(own and own.account) or run.account,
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


def _with_repeat(
    attempt: CountedAttempt, start: float, end: float, joules: float
) -> CountedAttempt:
    """No more can be repeated than the attempt spent."""
    line, repeats, own = attempt
    left = (line.facility_joules or 0.0) - sum(part.repeated_joules or 0.0 for part in repeats)
    if (joules := min(joules, left)) <= 0:
        return attempt
    label = RunLine(name=line.name, path=line.path, status=line.status)
    part = replace(label, start_time=start, end_time=end, repeated_joules=joules)
    return CountedAttempt(line, [*repeats, part], own)


def _with_lost_end(
    repricing: Mapping[str, object], task: tuple[CountedAttempt, int, float]
) -> CountedAttempt:
    """What a crashed attempt spent after the checkpoint from which another run went on.

    That run may have read all of the attempt's ledger, so the steps lost tell when that was.
    """
    attempt, lost_steps, since = task
    line, rows = attempt.line, _rows(repricing, attempt)
    if rows and lost_steps > 0:
        steps, times = [row.step for row in rows], [row.end_time for row in rows]
        since = min(since, interpolate(steps[-1] - lost_steps, steps, times))
    lost = within(line, Period(since=since), rows)
    return _with_repeat(attempt, since, line.end_time or since, lost.facility_joules or 0.0)


def _rows(repricing: Mapping[str, object], attempt: CountedAttempt) -> list[Interval]:
    if attempt.own is None:
        return []
    series = read_series(repricing, Path(attempt.line.path), _ROWS_TO_CUT)
    return [row for row in series if row.attempt == attempt.own.number]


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
    cut = CountedAttempt(within(attempt.line, period, _rows(repricing, attempt)), [], attempt.own)
    for part in (within(part, period) for part in attempt.repeats if period.share_of(part) > 0):
        times = part.start_time or 0.0, part.end_time or 0.0
        cut = _with_repeat(cut, *times, part.repeated_joules or 0.0)
    return cut
