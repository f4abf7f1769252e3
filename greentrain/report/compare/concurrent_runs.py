"""What runs have each recorded of one meter, because they used a GPU or a host at the same time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import accumulate, pairwise
from operator import add, sub
from pathlib import Path
from typing import NamedTuple

from greentrain.core.energy import add_known
from greentrain.core.units import HOUR
from greentrain.ledger import layout
from greentrain.ledger.overlap import Span, devices_elsewhere, share_out
from greentrain.ledger.reader import NodeLedger, read_attempt
from greentrain.report.analysis.curves import add_curves
from greentrain.report.analysis.meter_overlap import counted_curve, meter_curves
from greentrain.report.model import AttemptUse, Report, RunLine

_READINGS = 20_000  # of a node's ledger


class LocatedAttempt(NamedTuple):
    """An attempt, its project, and the folder that holds its ledger."""

    run_dir: Path
    project: str | None
    use: AttemptUse


class ConcurrentRuns:
    """Finds such overlaps. It keeps what it has read, as each project has a total of its own."""

    def __init__(self, load: Callable[[Path], Report]) -> None:
        self._series = cache(lambda run_dir: load(run_dir).series)
        self._attempt = cache(partial(read_attempt, max_readings=1))

    def counted_twice(self, attempts: Iterable[LocatedAttempt]) -> list[RunLine]:
        """For each node, what an earlier run has recorded too. The figures are negative."""
        nodes = [
            (attempt, node, alone)
            for attempt in _concurrent(attempts)
            for node, _, alone in self._attempt(attempt.run_dir, attempt.use.number).overlaps()
        ]
        among_all = share_out([node.metering for _, node, _ in nodes])
        found = (
            self._overlap(attempt.run_dir, attempt.use.number, node, alone, together)
            for (attempt, node, alone), together in zip(nodes, among_all, strict=True)
            if together != alone
        )
        return [line for line in found if min(line.facility_joules or 0, line.gpu_hours or 0) < 0]

    def _overlap(
        self, run_dir: Path, number: int, node: NodeLedger, alone: list[Span], together: list[Span]
    ) -> RunLine:
        """`alone` are the node's spans within its own job, and `together` among all the runs."""
        path = layout.node_file(run_dir, number, node.header.node, layout.LEDGER_SUFFIX)
        raw = meter_curves(node, path, _READINGS)
        curves = [counted_curve(node, raw, spans)[0] for spans in (alone, together)]
        rows = [row for row in self._series(run_dir) if row.attempt == number]
        edges = (-math.inf, *(row.start_time for row in rows[1:]), math.inf)
        own, left = (map(add, *add_curves([curve], edges)) for curve in curves)
        joules = grams = 0.0
        for row, (before, after) in zip(rows, pairwise(map(sub, own, left)), strict=True):
            share = (after - before) / (add_known((row.gpu_joules, row.host_joules)) or math.inf)
            joules -= share * row.facility_joules
            grams -= share * row.grams
        return RunLine(
            name="Recorded twice",
            path=str(run_dir),
            gpu_hours=(_gpu_seconds(node, alone) - _gpu_seconds(node, together)) / HOUR or None,
            facility_joules=joules,
            operational_grams=grams,
        )


def _concurrent(attempts: Iterable[LocatedAttempt]) -> list[LocatedAttempt]:
    """Those during which another ran, in the order of their starts."""
    attempts = sorted(attempts, key=lambda attempt: attempt.use.start_time)
    ends = accumulate((attempt.use.end_time for attempt in attempts), max, initial=-math.inf)
    starts = (*(attempt.use.start_time for attempt in attempts[1:]), math.inf)
    return [
        attempt
        for attempt, last_end, next_start in zip(attempts, ends, starts, strict=False)
        if attempt.use.start_time < last_end or next_start < attempt.use.end_time
    ]


def _gpu_seconds(node: NodeLedger, spans: Iterable[Span]) -> float:
    return sum(devices_elsewhere(node.metering, s.parts) * (s.end - s.start) for s in spans)
