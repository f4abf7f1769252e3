"""What runs have each recorded of one meter, because they used a GPU or a host at the same time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from operator import add, sub
from pathlib import Path
from typing import NamedTuple

from greentrain.core.units import HOUR
from greentrain.ledger import layout
from greentrain.ledger.overlap import Metering, Span, devices_elsewhere, share_out
from greentrain.ledger.reader import NodeLedger, read_attempt, read_node
from greentrain.ledger.recorded_overlap import in_counting_order, recorded_metering
from greentrain.report.analysis.curves import add_curves
from greentrain.report.analysis.meter_overlap import counted_curve
from greentrain.report.analysis.node_series import NodeSeries
from greentrain.report.model import AttemptUse, Interval, Report

_READINGS = 20_000  # of a node's ledger


class LocatedAttempt(NamedTuple):
    """An attempt, and the folder that holds its ledger."""

    run_dir: Path
    use: AttemptUse


class CountedTwice(NamedTuple):
    """The part of a run's figures that an earlier run has recorded too."""

    run_dir: Path
    gpu_hours: float
    facility_joules: float
    grams: float


class ConcurrentRuns:
    """Finds such overlaps. It keeps what it has read, as each project has a total of its own."""

    def __init__(self, load: Callable[[Path], Report]) -> None:
        self._series = cache(lambda run_dir: load(run_dir).series)
        self._attempt = cache(partial(read_attempt, max_readings=1))

    def counted_twice(self, attempts: Sequence[LocatedAttempt]) -> list[CountedTwice]:
        attempts = _concurrent(attempts)
        nodes = [
            in_counting_order(self._attempt(attempt.run_dir, attempt.use.number))
            for attempt in attempts
        ]
        meterings = [list(map(recorded_metering, group)) for group in nodes]
        among_all = iter(share_out([metering for group in meterings for metering in group]))
        found = (
            self._overlap(attempt, node, metering, alone, together)
            for attempt, group, seen in zip(attempts, nodes, meterings, strict=True)
            for node, metering, alone in zip(group, seen, share_out(seen), strict=True)
            if (together := next(among_all)) != alone
        )
        return [item for item in found if item.facility_joules > 0 or item.gpu_hours > 0]

    def _overlap(
        self,
        attempt: LocatedAttempt,
        node: NodeLedger,
        metering: Metering,
        alone: list[Span],
        together: list[Span],
    ) -> CountedTwice:
        """`alone` are the node's spans within its own job, and `together` among all the runs."""
        run_dir, number = attempt.run_dir, attempt.use.number
        path = layout.node_file(run_dir, number, node.header.node, layout.LEDGER_SUFFIX)
        series = NodeSeries()
        ledger = read_node(path, _READINGS, series.add) or node
        curves = [counted_curve(ledger, series, spans)[0] for spans in (alone, together)]
        rows = [row for row in self._series(run_dir) if row.attempt == number]
        own, left = (map(add, *add_curves([curve], _edges(rows))) for curve in curves)
        doubled = map(sub, own, left)
        shares = [
            (after - before) / ((row.gpu_joules or 0.0) + (row.host_joules or 0.0) or math.inf)
            for row, (before, after) in zip(rows, pairwise(doubled), strict=True)
        ]
        return CountedTwice(
            run_dir,
            (_gpu_seconds(metering, together) - _gpu_seconds(metering, alone)) / HOUR,
            sum(share * row.facility_joules for share, row in zip(shares, rows, strict=True)),
            sum(share * row.grams for share, row in zip(shares, rows, strict=True)),
        )


def _concurrent(attempts: Sequence[LocatedAttempt]) -> list[LocatedAttempt]:
    """Those during which another ran, in the order of their starts."""
    attempts = sorted(attempts, key=lambda attempt: attempt.use.start_time)
    ends = accumulate((attempt.use.end_time for attempt in attempts), max, initial=-math.inf)
    starts = (*(attempt.use.start_time for attempt in attempts[1:]), math.inf)
    return [
        attempt
        for attempt, last_end, next_start in zip(attempts, ends, starts, strict=False)
        if attempt.use.start_time < last_end or next_start < attempt.use.end_time
    ]


def _edges(rows: Sequence[Interval]) -> tuple[float, ...]:
    return (-math.inf, *(row.start_time for row in rows[1:]), math.inf)


def _gpu_seconds(metering: Metering, spans: Sequence[Span]) -> float:
    return sum(devices_elsewhere(metering, span.parts) * (span.end - span.start) for span in spans)
