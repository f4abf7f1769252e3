"""What runs have each recorded of one meter, because they used a GPU or a host at the same time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from operator import add, sub
from pathlib import Path
from typing import NamedTuple

from greentrain.core.energy import add_known
from greentrain.core.units import HOUR
from greentrain.ledger import layout
from greentrain.ledger.overlap import Metering, Span, devices_elsewhere, meter_key, share_out
from greentrain.ledger.reader import read_node
from greentrain.report.analysis.curves import add_curves
from greentrain.report.analysis.meter_overlap import counted_curve, meter_curves
from greentrain.report.analysis.summary import RunSummary
from greentrain.report.build import SERIES_ROWS
from greentrain.report.compare.parts import CountedAttempt
from greentrain.report.compare.period import Period
from greentrain.report.compare.reading import RunReader, read_series
from greentrain.report.compare.run_line import RunLine, line_sum

RECORDED_TWICE = "Recorded twice"
_READINGS = 20_000  # of a node's ledger


class _SharingNode(NamedTuple):
    """`alone` are the node's spans within its own job, and `together` among all the runs."""

    path: str
    attempt: int
    name: str
    metering: Metering
    alone: tuple[Span, ...]
    together: tuple[Span, ...]


class ConcurrentRuns:
    """Finds such overlaps from the summaries, and reads only the ledgers of nodes that have one."""

    def __init__(
        self, summaries: Mapping[str, RunSummary], period: Period, reader: RunReader
    ) -> None:
        self._summaries, self._period, self._reader = summaries, period, reader

    def counted_twice(self, groups: Sequence[Iterable[CountedAttempt]]) -> list[list[RunLine]]:
        """For each group and node, what an earlier run of it has recorded too. It is negative."""
        found = [_sharing(attempts) for attempts in groups]
        tasks = {
            node: (node, line_sum(attempt.parts), self._has_one_intensity(node.path))
            for nodes in found
            for node, attempt in nodes.items()
        }
        work = partial(_overlap, self._period, self._reader.repricing)
        lines = self._reader.each("Reading runs that shared GPUs", work, list(tasks.values()))
        known = dict(zip(tasks, lines, strict=True))
        return [[line for node in nodes if (line := known[node])] for nodes in found]

    def _has_one_intensity(self, path: str) -> bool:
        sources = self._summaries[path].sources
        return min(s.lowest_grams_per_kwh for s in sources) == max(
            s.highest_grams_per_kwh for s in sources
        )


def _sharing(attempts: Iterable[CountedAttempt]) -> dict[_SharingNode, CountedAttempt]:
    nodes = [
        (attempt, own.number, name, metering, alone)
        for attempt in _concurrent(attempts)
        if (own := attempt.own)
        for (name, metering), alone in zip(
            own.nodes.items(),
            share_out(list(own.nodes.values())) if len(own.nodes) > 1 else [[]],
            strict=True,
        )
    ]
    among_all = share_out([node[3] for node in nodes])
    return {
        _SharingNode(attempt.line.path, number, name, metering, (*alone,), (*together,)): attempt
        for (attempt, number, name, metering, alone), together in zip(nodes, among_all, strict=True)
        if together != alone
    }


def _concurrent(attempts: Iterable[CountedAttempt]) -> list[CountedAttempt]:
    """Those during which another read one of their meters, in the order of their starts."""
    nodes = [(one, at) for at in attempts if at.own for one in at.own.nodes.values()]
    # Shares of a host that go with GPUs overlap only where the GPUs do.
    by_cpus = {one.machine for one, _ in nodes if one.host_share and not one.gpus}
    users: dict[tuple[str, str], list[tuple[Metering, CountedAttempt]]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node[0].start):
        metering = node[0]
        for name in (*(gpu.id for gpu in metering.gpus), *[""] * (metering.machine in by_cpus)):
            users[meter_key(metering, name)].append(node)
    found: dict[int, CountedAttempt] = {}
    for in_order in users.values():
        longest, holder = in_order[0]
        for metering, attempt in in_order[1:]:
            if metering.start < (longest.end or 0.0):
                found |= {id(holder): holder, id(attempt): attempt}
            if (metering.end or 0.0) > (longest.end or 0.0):
                longest, holder = metering, attempt
    starts: dict[int, float] = {}
    for metering, attempt in nodes:
        starts.setdefault(id(attempt), metering.start)  # its lead's
    return [found[key] for key in sorted(starts, key=starts.__getitem__) if key in found]


def _overlap(
    period: Period, repricing: Mapping[str, object], task: tuple[_SharingNode, RunLine, bool]
) -> RunLine | None:
    """The task holds the node, its attempt, and whether one intensity priced all of that."""
    (run_dir, number, name, metering, alone, together), attempt, has_one_intensity = task
    path = layout.node_file(Path(run_dir), number, name, layout.LEDGER_SUFFIX)
    if (node := read_node(path, max_readings=1)) is None:
        return None
    raw = meter_curves(node, path, _READINGS)
    curves = [counted_curve(node, raw, spans)[0] for spans in (alone, together)]
    prices = [(0.0, attempt.it_joules, attempt.facility_joules, attempt.operational_grams)]
    if not has_one_intensity:
        prices = [
            (r.start_time, add_known((r.gpu_joules, r.host_joules)), r.facility_joules, r.grams)
            for r in read_series(repricing, Path(run_dir), SERIES_ROWS)
            if r.attempt == number
        ]
    inner = (min(max(start, period.since), period.until) for start, *_ in prices[1:])
    edges = (period.since, *inner, period.until)
    own, left = (map(add, *add_curves([curve], edges)) for curve in curves)
    it = joules = grams = 0.0
    doubled = pairwise(map(sub, own, left))
    for (_, row_it, row_joules, row_grams), (before, after) in zip(prices, doubled, strict=True):
        it -= after - before
        joules -= (after - before) * (row_joules or 0.0) / (row_it or math.inf)
        grams -= (after - before) * (row_grams or 0.0) / (row_it or math.inf)
    hours = (
        _gpu_seconds(metering, alone, period) - _gpu_seconds(metering, together, period)
    ) / HOUR
    if min(joules, hours) >= 0:
        return None
    share = joules / (attempt.facility_joules or math.inf)
    return RunLine(
        name=RECORDED_TWICE,
        path=run_dir,
        status=attempt.status,
        start_time=max(together[0].start, period.since),
        end_time=min(together[-1].end, period.until),
        gpu_hours=hours or None,
        it_joules=it,
        facility_joules=joules,
        operational_grams=grams,
        failed_joules=share * (attempt.failed_joules or 0.0) or 0.0,
        repeated_joules=share * (attempt.repeated_joules or 0.0) or 0.0,
    )


def _gpu_seconds(metering: Metering, spans: Iterable[Span], period: Period) -> float:
    return sum(
        devices_elsewhere(metering, parts) * (end - start) * period.share(start, end)
        for start, end, parts in spans
    )
