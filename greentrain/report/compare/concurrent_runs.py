"""What runs have each recorded of one meter, because they used a GPU or a host at the same time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from greentrain.core.energy import add_meters
from greentrain.core.units import HOUR
from greentrain.ledger import layout
from greentrain.ledger.overlap import Metering, Span, devices_elsewhere, share_out
from greentrain.ledger.reader import Attempt, NodeLedger, read_node, read_run
from greentrain.ledger.recorded_overlap import in_line, recorded_metering
from greentrain.report.analysis.curves import Curve
from greentrain.report.analysis.shared_meters import drop_doubles
from greentrain.report.model import AttemptUse, Interval, Report

_READINGS = 20_000  # of a node's ledger


class Part(NamedTuple):
    """An attempt, and the folder that holds its ledger."""

    run_dir: Path
    use: AttemptUse


class Double(NamedTuple):
    """What a run has recorded that one which began before it has too."""

    run_dir: Path
    gpu_hours: float
    facility_joules: float
    grams: float


class SideBySide:
    """It keeps what it has read, since each project's total is worked out on its own."""

    def __init__(self, load: Callable[[Path], Report]) -> None:
        self._series = cache(lambda run_dir: load(run_dir).series)
        self._attempts = cache(lambda run_dir: read_run(run_dir, max_readings=1).attempts)

    def doubles(self, parts: Sequence[Part]) -> list[Double]:
        parts = _concurrent(parts)
        nodes = [in_line(self._attempt(part)) for part in parts]
        meterings = [list(map(recorded_metering, group)) for group in nodes]
        among_all = iter(share_out([metering for group in meterings for metering in group]))
        found = (
            self._double(part, node, metering, alone, together)
            for part, group, seen in zip(parts, nodes, meterings, strict=True)
            for node, metering, alone in zip(group, seen, share_out(seen), strict=True)
            if (together := next(among_all)) != alone
        )
        return [double for double in found if double.facility_joules > 0 or double.gpu_hours > 0]

    def _attempt(self, part: Part) -> Attempt:
        return next(item for item in self._attempts(part.run_dir) if item.number == part.use.number)

    def _double(
        self,
        part: Part,
        node: NodeLedger,
        metering: Metering,
        alone: list[Span],
        together: list[Span],
    ) -> Double:
        """`alone` is what its own job's other nodes count, which its report has left out."""
        run_dir, number = part.run_dir, part.use.number
        path = layout.node_file(run_dir, number, node.header.node, layout.LEDGER_SUFFIX)
        ledger = read_node(path, _READINGS) or node
        own, left = _counted(ledger, alone), _counted(ledger, together)
        rows = [row for row in self._series(run_dir) if row.attempt == number]
        doubled = (own.at(time) - left.at(time) for time in _edges(rows))
        shares = [
            (after - before) / ((row.gpu_joules or 0.0) + (row.host_joules or 0.0) or math.inf)
            for row, (before, after) in zip(rows, pairwise(doubled), strict=True)
        ]
        return Double(
            run_dir,
            (_gpu_seconds(metering, together) - _gpu_seconds(metering, alone)) / HOUR,
            sum(share * row.facility_joules for share, row in zip(shares, rows, strict=True)),
            sum(share * row.grams for share, row in zip(shares, rows, strict=True)),
        )


def _concurrent(parts: Sequence[Part]) -> list[Part]:
    """Those during which another ran, in the order of their starts."""
    parts = sorted(parts, key=lambda part: part.use.start_time)
    ends = accumulate((part.use.end_time for part in parts), max, initial=-math.inf)
    starts = (*(part.use.start_time for part in parts[1:]), math.inf)
    return [
        part
        for part, last_end, next_start in zip(parts, ends, starts, strict=False)
        if part.use.start_time < last_end or next_start < part.use.end_time
    ]


def _counted(ledger: NodeLedger, spans: Sequence[Span]) -> Curve:
    node = copy(ledger)
    drop_doubles(node, spans)
    times = (reading.time for reading in node.readings)
    joules = (add_meters(node.meters, reading.joules).it_joules or 0.0 for reading in node.readings)
    return Curve((node.header.time, *times), (0.0, *joules))


def _edges(rows: Sequence[Interval]) -> tuple[float, ...]:
    return (-math.inf, *(row.start_time for row in rows[1:]), math.inf)


def _gpu_seconds(metering: Metering, spans: Sequence[Span]) -> float:
    return sum(devices_elsewhere(metering, span.parts) * (span.end - span.start) for span in spans)
