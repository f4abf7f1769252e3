"""Samples as text: Prometheus' format for a page, and OpenMetrics with times for promtool."""

from __future__ import annotations

import shutil
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from greentrain.core.io.system_text import without_surrogates
from greentrain_exporters.metrics.catalog import METRICS, Metric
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


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def series_name(metric: Metric, labels: Iterable[str]) -> str:
    pairs = zip(metric.label_names, labels, strict=True)
    inside = ",".join(f'{name}="{_escaped(value)}"' for name, value in pairs if value)
    return f"{metric.name}{{{inside}}}"


class OpenMetricsFile(ExitStack):
    """The format wants each metric, and each series in it, in one piece.

    So metrics are spooled to disk apart, and memory holds only what one call of `add` is given.
    """

    def __init__(self) -> None:
        super().__init__()
        self.samples = 0
        self._spools: dict[Metric, IO[bytes]] = {}

    def add(self, timed: Iterable[tuple[float, MetricSample]]) -> None:
        """Each series must be whole within one call, and in order of time."""
        series: dict[tuple[Metric, tuple[str, ...]], tuple[array[int], array[float]]]
        series = defaultdict(lambda: (array("q"), array("d")))
        for time, (metric, labels, value) in timed:
            times, values = series[metric, labels]
            milliseconds = round(time * 1000)
            if times and milliseconds <= times[-1]:
                values[-1] = value  # the clocks of two attempts overlap, and the later one wins
            else:
                times.append(milliseconds)
                values.append(value)
        for (metric, labels), (times, values) in series.items():
            name, points = series_name(metric, labels), zip(times, values, strict=True)
            lines = (f"{name} {value!r} {when / 1000:.3f}\n" for when, value in points)
            if metric not in self._spools:
                self._spools[metric] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._spools[metric].write(without_surrogates("".join(lines)).encode())
            self.samples += len(times)

    def write_to(self, output: IO[bytes]) -> None:
        for metric in METRICS:
            if spool := self._spools.get(metric):
                family = metric.name.removesuffix("_total")
                kind = "counter" if metric.is_counter else "gauge"
                head = f"# HELP {family} {_escaped(metric.help)}\n# TYPE {family} {kind}\n"
                output.write(head.encode())
                spool.seek(0)
                shutil.copyfileobj(spool, output)
        output.write(b"# EOF\n")
