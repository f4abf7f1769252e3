"""A snapshot as samples. Every route is built from these, so all routes agree."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from greentrain.ledger.records import Snapshot
from greentrain.settings import Settings
from greentrain_exporters.metrics.catalog import Level, Metric, Values
from greentrain_exporters.metrics.node_values import agent_values, gpu_values, node_values
from greentrain_exporters.metrics.run_values import run_values

LEVELS: tuple[Level, ...] = ("run", "node", "gpu")


class MetricSample(NamedTuple):
    metric: Metric
    labels: tuple[str, ...]  # in the order of `metric.label_names`
    value: float


def levels_of(detail: str) -> tuple[Level, ...]:
    """The levels down to `detail`, a value of the metrics_detail setting."""
    return LEVELS[: {"run": 1, "node": 2}.get(detail, 3)]


def samples_of(
    snapshot: Snapshot, settings: Settings, levels: Iterable[Level] = LEVELS, live: bool = True
) -> Iterator[MetricSample]:
    """`live` is false if the snapshot is too old to say what is happening now."""
    live = live and snapshot.status == "running"
    for metric, labels, value in _values(snapshot, settings, set(levels)):
        if value is not None and math.isfinite(value) and (live or not metric.live):
            yield MetricSample(metric, (snapshot.header.run_id, *labels), float(value))


def _values(snapshot: Snapshot, settings: Settings, levels: set[Level]) -> Values:
    if "run" in levels and snapshot.job:
        yield from run_values(snapshot, snapshot.job, settings)
    for level, source in (("node", node_values), ("node", agent_values), ("gpu", gpu_values)):
        if level in levels:
            for metric, labels, value in source(snapshot):
                yield metric, (snapshot.header.node, *labels), value
