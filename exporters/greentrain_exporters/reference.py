"""Prints the reference page of the metrics. Its first comment gives the command."""

from __future__ import annotations

from itertools import groupby
from typing import get_args

from greentrain.control.types import ActionKind
from greentrain_exporters.metrics.catalog import IDENTITY, METRICS, Metric

_INTRODUCTION = f"""\
# Metrics

<!-- Generated: python -m greentrain_exporters.reference > docs/reference/metrics.md -->

Every route of [Prometheus](../guides/prometheus.md) gives these names, in base units. A figure
that is not known is left out, never zero. The run's own metrics come from its lead node alone.

- A **counter** covers all attempts, so its last value is the report's total, unless its
  description says "in this attempt". Read a total with `last_over_time`; `increase` extrapolates.
- A **live** metric is withdrawn when the run ends, and when its agent stalls for 90 s.
- Each run on an **allowance** reports the figures of all its runs, in the allowance's scope.
  Take the [newest report](../guides/prometheus.md#queries), and never a sum.

| Label | Values |
|---|---|
| `run_id`, `node`, `uuid` | As in `greentrain report --format json` |
| `gpu` | The GPU's place among the job's GPUs on its node, from 0 |
| `status` | `running`, `completed`, `budget_exhausted`, `interrupted` |
| `part` | `gpu`, `host` |
| `method` | `counter` and `integrated` (measured), `estimated`, `simulated`, `unmeasured` |
| `kind` | {", ".join(f"`{kind}`" for kind in get_args(ActionKind))} |
| `dimension` | `joules`, `grams`, `node_seconds`, `gpu_seconds`, `cost`; within the run's `scope` |
| `allowance`, `month`, `budget` | An allowance's folder; `2027-01` if it is monthly; `500 kWh` |
| `bound` | `low`, `mid`, `high` |
| `stat` | `min`, `mean`, `max` |
| `reason` | `power`, `thermal`, `other` |
| `fault` | The kind of warning: at most 20, then `other` |
"""


def _row(metric: Metric) -> str:
    labels = f"{{{','.join(metric.labels)}}}" if metric.labels else ""
    kind = ("counter" if metric.is_counter else "gauge") + (", live" if metric.live else "")
    return f"| `{metric.name}{labels}` | {kind} | {metric.help} |"


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for (topic, level), metrics in groupby(METRICS, key=lambda item: (item.topic, item.level)):
        labels = ", ".join(f"`{label}`" for label in IDENTITY[level])
        lines += [f"## {topic}", "", f"Labelled by {labels}.", ""]
        lines += ["| Metric | Type | Meaning |", "|---|---|---|", *map(_row, metrics), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
