"""The newest snapshot, kept for whichever thread turns it into Prometheus' text format."""

from __future__ import annotations

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from greentrain.ledger.reader import STALE_SECONDS
from greentrain.ledger.records import Snapshot
from greentrain.settings import Settings
from greentrain_exporters.metrics.catalog import Level, Metric
from greentrain_exporters.metrics.samples import MetricSample, levels_of, samples_of

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Family = CounterMetricFamily | GaugeMetricFamily


class _Samples(Collector):
    def __init__(self, samples: Iterable[MetricSample]) -> None:
        self._samples = samples

    def collect(self) -> Iterable[Family]:
        families: dict[Metric, Family] = {}
        for metric, labels, value in self._samples:
            if metric not in families:
                kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
                families[metric] = kind(metric.name, metric.help, labels=metric.label_names)
            families[metric].add_metric(labels, value)
        return families.values()


def render(samples: Iterable[MetricSample]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Samples(samples))
    return generate_latest(registry)


class LatestSnapshot:
    """Taking a snapshot costs an assignment; the work is done when someone asks for samples."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._newest: tuple[Snapshot, float] | None = None

    def put(self, snapshot: Snapshot) -> None:
        self._newest = snapshot, time.monotonic()

    @property
    def snapshot(self) -> Snapshot | None:
        return self._newest[0] if self._newest else None

    def samples(self, levels: Iterable[Level] | None = None) -> list[MetricSample]:
        if self._newest is None:
            return []
        snapshot, received = self._newest
        if levels is None:
            levels = levels_of(self._settings.metrics_detail)
        live = time.monotonic() - received < STALE_SECONDS
        return list(samples_of(snapshot, self._settings, levels, live))
