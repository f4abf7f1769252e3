"""A snapshot as samples. Every route is built from these, so all routes agree."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from greentrain.ledger.reader import STALE_SECONDS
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


class LatestSnapshot:
    """Taking a snapshot costs an assignment; the work is done when someone asks for samples."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._newest: tuple[Snapshot, float] | None = None

    def put(self, snapshot: Snapshot) -> None:
        self._newest = snapshot, time.monotonic()

    def samples(self, levels: Iterable[Level] | None = None) -> Iterator[MetricSample]:
        if self._newest:
            snapshot, received = self._newest
            live = time.monotonic() - received < STALE_SECONDS
            levels = levels or ("run", *node_levels(self._settings))
            yield from samples_of(snapshot, self._settings, levels, live)


def node_levels(settings: Settings) -> tuple[Level, ...]:
    """The levels below the run's that the metrics_detail setting asks for."""
    return LEVELS[1 : {"run": 1, "node": 2}.get(settings.metrics_detail, 3)]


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
