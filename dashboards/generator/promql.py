"""The few shapes that every query is made of.

A run's series can reach Prometheus from several sources: two routes at once, or another lead node
after a resume. And a gateway or a textfile goes on serving a dead job's last figures. So each
shape picks its sources by their heartbeat, and ends in one series for each run, node or GPU.
"""

from __future__ import annotations

from dataclasses import dataclass

from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.catalog import Metric

FRESH_SECONDS = 120
_RUN_SOURCE = "run_id, job, instance"
_NODE_SOURCE = "run_id, node, job, instance"


@dataclass(frozen=True)
class Selection:
    """Queries over the series that `matchers` select."""

    matchers: str

    def raw(self, metric: Metric, **labels: str) -> str:
        matchers = [self.matchers, *(f'{name}="{value}"' for name, value in labels.items())]
        return f"{metric.name}{{{', '.join(matchers)}}}"

    def live_runs(self) -> str:
        return (
            f"({self.raw(m.RUN_STATUS, status='running')} == 1 and on ({_RUN_SOURCE}) "
            f"time() - {self.raw(m.RUN_UPDATED)} < {FRESH_SECONDS})"
        )

    def live_nodes(self) -> str:
        fresh = f"time() - {self.raw(m.NODE_UPDATED)} < {FRESH_SECONDS}"
        return f"({fresh} and {self.raw(m.NODE_RUNNING)} == 1)"

    def live(self, metric: Metric, **labels: str) -> str:
        """The value now, and nothing once the run has ended or gone quiet."""
        if metric.level == "run":
            alive = f"on ({_RUN_SOURCE}) {self.live_runs()}"
        else:
            alive = f"on ({_NODE_SOURCE}) {self.live_nodes()}"
        return f"max by ({_kept(metric, labels)}) ({self.raw(metric, **labels)} and {alive})"

    def across_nodes(self, aggregate: str, metric: Metric, **labels: str) -> str:
        """Like an aggregate of `live`, in half the time: the run's end is checked only once."""
        fresh = f"{self.raw(m.NODE_UPDATED)} > time() - {FRESH_SECONDS}"
        series = f"{self.raw(metric, **labels)} and on (node, job, instance) {fresh}"
        if aggregate == "sum":
            series = f"max by (node) ({series})"
        return f"{aggregate}({series}) and on () {self.live_runs()}"

    def current(self, metric: Metric, **labels: str) -> str:
        """A run's total at each moment, from the source that was updated last."""
        newest = f"topk by (run_id) (1, {self.raw(m.RUN_UPDATED)})"
        series = f"{self.raw(metric, **labels)} and on ({_RUN_SOURCE}) {newest}"
        return f"max by ({_kept(metric, labels)}) ({series})"

    def last(self, metric: Metric, **labels: str) -> str:
        """The last value in the dashboard's range, even if the run is long gone.

        Never increase(), which extrapolates and loses what was spent between missed scrapes.
        """
        series = self.seen(metric, **labels)
        if metric.level == "run":
            series += f" and on ({_RUN_SOURCE}) topk by (run_id) (1, {self.seen(m.RUN_UPDATED)})"
        return f"max by ({_kept(metric, labels)}) ({series})"

    def seen(self, metric: Metric, **labels: str) -> str:
        return f"last_over_time({self.raw(metric, **labels)}[$__range])"

    def status(self) -> str:
        """1, labelled with the run's status. One that claims to run may be silent or stalled."""
        claims = f"{self.last(m.RUN_STATUS, status='running')} == 1"
        silent = f"{claims} unless on (run_id) {self.live_runs()}"
        stalled = f"{claims} and on (run_id) {self.live(m.RUN_STALLED)} == 1"
        return (
            f'label_replace({silent}, "status", "silent", "", "") '
            f'or on (run_id) label_replace({stalled}, "status", "stalled", "", "") '
            f"or on (run_id) {self.last(m.RUN_STATUS)} == 1"
        )


def _kept(metric: Metric, fixed: dict[str, str]) -> str:
    return ", ".join(name for name in metric.label_names if name not in fixed)


def relabel(query: str, label: str, names: dict[str, str]) -> str:
    """`query`, with some values of `label` in words for people."""
    for value, name in names.items():
        query = f'label_replace({query}, "{label}", "{name}", "{label}", "{value}")'
    return query
