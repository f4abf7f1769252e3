"""The GPUs of one run. No panel grows with their number, and the odd ones come first.

Graphs read each node's lowest, mean and highest value, and only tables and bars of the present
moment read a series for each GPU. That keeps a job of thousands quick.
"""

from __future__ import annotations

from typing import Any

from grafana_foundation_sdk.builders import dashboard as builders

from dashboards.generator import panels as p
from dashboards.generator.panels import Column, Line
from dashboards.generator.promql import Selection
from dashboards.generator.run import RUN
from greentrain_exporters.metrics import catalog as m

NODE = Selection('run_id="$run_id", node="$node"')
OUTLIERS = 8
_GPU = "{{node}} / {{gpu}}"
_WARN: p.Steps = [(None, "green"), (1, "orange")]
_HEAT: p.Steps = [(None, "blue"), (80, "orange"), (90, "red")]


def build() -> builders.Dashboard:
    nodes = p.variable("node", "Node", RUN.raw(m.NODE_UPDATED))
    return p.dashboard(
        "GPUs",
        "Every GPU of one run, outliers first.",
        [*p.run_variables(), nodes],
        {"": _headline() + _outliers(), "Spread": _spread(), "All GPUs": [_table()]}
        | {"Node $node": _one_node()},
        refresh="1m",
    )


def _headline() -> list[Any]:
    def throttled(reason: str) -> str:
        return f"sum({RUN.live(m.NODE_THROTTLED, reason=reason)})"

    busy = RUN.live(m.GPU_UTILIZATION)
    return [
        p.number(
            "GPUs reporting",
            "Sensors with a fresh power reading.",
            f"count({RUN.live(m.GPU_WATTS)}) or vector(0)",
            "locale",
            width=4,
        ),
        p.number(
            "GPU power", "Summed over them.", f"sum({RUN.live(m.NODE_GPU_WATTS)})", "watt", width=4
        ),
        p.number(
            "Idle",
            "Busy under 5% of the time.",
            f"sum({busy} < bool 0.05)",
            "locale",
            width=4,
            steps=_WARN,
        ),
        p.number(
            "Slowed by heat",
            "Thermally throttled.",
            throttled("thermal"),
            "locale",
            width=4,
            steps=_WARN,
        ),
        p.number(
            "At their cap",
            "Held back by a power limit, as is normal under a budget.",
            throttled("power"),
            "locale",
            width=4,
        ),
        p.number(
            "Silent nodes",
            m.RUN_SILENT.help,
            RUN.live(m.RUN_SILENT),
            "locale",
            width=4,
            steps=_WARN,
        ),
    ]


def _outliers() -> list[Any]:
    def lowest(metric: m.Metric) -> str:
        return f"sort(bottomk({OUTLIERS}, {RUN.live(metric)}))"

    def highest(metric: m.Metric) -> str:
        return f"sort_desc(topk({OUTLIERS}, {RUN.live(metric)}))"

    return [
        p.bars(
            "Slowest clocks",
            "Every rank waits for these.",
            lowest(m.GPU_CLOCK),
            _GPU,
            "hertz",
            width=6,
        ),
        p.bars(
            "Hottest",
            m.GPU_TEMPERATURE.help,
            highest(m.GPU_TEMPERATURE),
            _GPU,
            "celsius",
            width=6,
            steps=_HEAT,
        ).max(100),
        p.bars(
            "Least busy",
            m.GPU_UTILIZATION.help,
            lowest(m.GPU_UTILIZATION),
            _GPU,
            "percentunit",
            width=6,
            steps=[(None, "orange"), (0.5, "blue")],
        ).max(1),
        p.bars("Most power", m.GPU_WATTS.help, highest(m.GPU_WATTS), _GPU, "watt", width=6),
    ]


def _spread() -> list[Any]:
    def spread(title: str, field: str, unit: str, color: str) -> Any:
        metric = m.NODE_SPREAD[field]
        lines = [
            Line("Highest", RUN.across_nodes("max", metric, stat="max"), color, p.DOTTED),
            Line("Mean", RUN.across_nodes("avg", metric, stat="mean"), color),
            Line("Lowest", RUN.across_nodes("min", metric, stat="min"), color, p.DOTTED),
        ]
        description = "Over all the run's GPUs."
        return p.graph(title, description, unit, lines, width=6, height=7, from_zero=False)

    return [
        spread("Clock", "clock_hertz", "hertz", "purple"),
        spread("Temperature", "temperature_celsius", "celsius", "orange"),
        spread("Utilisation", "utilization_ratio", "percentunit", "blue"),
        spread("Power per GPU", "watts", "watt", "green"),
    ]


def _table() -> Any:
    def off_median(metric: m.Metric, name: str) -> str:
        values = RUN.live(metric)
        gap = f"abs({values} / on () group_left () (quantile(0.5, {values}) > 0) - 1)"
        return f'label_replace({gap}, "of", "{name}", "", "")'

    gaps = " or ".join((off_median(m.GPU_WATTS, "power"), off_median(m.GPU_CLOCK, "clock")))
    here = "/d/greentrain-gpus?${run_id:queryparam}&var-node=${__data.fields.Node:percentencode}"
    return p.rows(
        "Every GPU",
        "Off median: how far its power or its clock, whichever is further, lies from the run's "
        "median. A row shows its node below.",
        {"node": "Node", "gpu": "GPU", "uuid": "UUID"},
        [
            Column(
                "Off median (%)",
                f"100 * max by (run_id, node, gpu, uuid) ({gaps})",
                [(15, "orange")],
            ),
            Column("Power (W)", RUN.live(m.GPU_WATTS)),
            Column("Cap (W)", RUN.live(m.GPU_CAP)),
            Column("Clock (MHz)", f"{RUN.live(m.GPU_CLOCK)} / 1e6"),
            Column("Heat (°C)", RUN.live(m.GPU_TEMPERATURE), _HEAT[1:]),
            Column("Busy (%)", f"100 * {RUN.live(m.GPU_UTILIZATION)}"),
            Column("Energy (kWh)", f"{RUN.live(m.GPU_JOULES)} / 3.6e6"),
        ],
        key=("node", "gpu", "uuid"),
        sort_by="Off median (%)",
    ).data_links([p.link("Show this node below", here)])


def _one_node() -> list[Any]:
    def each(title: str, metric: m.Metric, unit: str, *more: Line) -> Any:
        lines = [Line("GPU {{gpu}}", NODE.live(metric)), *more]
        return p.graph(title, metric.help, unit, lines, width=6, from_zero=False).line_width(1)

    cap = Line("Cap", f"max({NODE.live(m.GPU_CAP)})", "red", p.DASHED)
    return [
        each("Clock of each GPU", m.GPU_CLOCK, "hertz"),
        each("Temperature of each GPU", m.GPU_TEMPERATURE, "celsius"),
        each("Power of each GPU", m.GPU_WATTS, "watt", cap),
        p.bars(
            "Energy of each GPU",
            "Over all attempts. It stays after the run's end.",
            f"sort_desc({NODE.last(m.GPU_JOULES)} / 3600)",
            "GPU {{gpu}}",
            "watth",
            width=6,
            missing="Not reported in this range",
        ),
    ]
