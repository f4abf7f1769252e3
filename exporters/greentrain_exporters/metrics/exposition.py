"""Samples in Prometheus' text format."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from greentrain_exporters.metrics.catalog import Metric
from greentrain_exporters.metrics.samples import MetricSample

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
    return generate_latest(_Samples(samples))
