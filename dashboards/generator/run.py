"""One run: will it fit its budget, and what is greentrain doing about it?"""

from __future__ import annotations

from typing import Any

from grafana_foundation_sdk.builders import dashboard as builders

from dashboards.generator import panels as p
from dashboards.generator.panels import Column, Line
from dashboards.generator.promql import Selection, relabel
from greentrain_exporters.metrics import catalog as m

RUN = Selection('run_id="$run_id"')
_DIMENSIONS = {
    "joules": "Energy",
    "grams": "Carbon",
    "node_seconds": "Node-hour",
    "gpu_seconds": "GPU-hour",
    "cost": "Money",
}


def build() -> builders.Dashboard:
    board = p.dashboard(
        "Run",
        "One training run against its budget.",
        p.run_variables(),
        {"": _headline() + _budget(), "Work": _work(), "Loss": _loss(), "Carbon": _carbon()}
        | {"Actions": _actions(), "greentrain's own health": _health()},
    )
    for annotation in _annotations():
        board.annotation(annotation)
    return board


def _headline() -> list[Any]:
    return [
        p.word(
            "Status",
            "Stalled: it has stopped stepping. "
            "Silent: it last said that it was running, and is no longer heard from.",
            RUN.status(),
            "{{status}}",
            p.STATUS_COLORS,
        ),
        p.number(
            "Budget used",
            "Of the budget that is nearest its end, over all attempts.",
            f"max({RUN.last(m.BUDGET_USED)})",
            "percentunit",
            steps=[(None, "green"), (0.9, "orange"), (1.0000001, "red")],
            missing="No budget",
        ).decimals(1),
        p.number(
            "Forecast",
            "The share of the tightest budget that all the planned work would take.",
            f"max({RUN.live(m.BUDGET_FORECAST, bound='mid')})",
            "percentunit",
            steps=[(None, "green"), (1.0000001, "red")],
        ).decimals(1),
        p.number(
            "Work done", "Of total_steps or total_tokens.", RUN.last(m.RUN_PROGRESS), "percentunit"
        ).decimals(1),
        p.number(
            "Time left",
            "Until all the planned work is done, at the current plan.",
            f"clamp_min({RUN.live(m.FORECAST_END, bound='mid')} - time(), 0)",
            "s",
        ),
        p.number(
            "Facility energy",
            "GPUs and hosts, times PUE, over all attempts.",
            f"{RUN.last(m.RUN_FACILITY_JOULES)} / 3600",
            "watth",
        ),
        p.number(
            "Carbon",
            "Operational emissions: an estimate from facility energy and grid intensity.",
            f"{RUN.last(m.RUN_GRAMS)} / 1000",
            p.KILOGRAMS,
        ),
        p.word(
            "Energy figures",
            "counter and integrated are measurements. estimated and simulated are not.",
            RUN.last(m.RUN_METHOD),
            "{{part}}: {{method}}",
            {"gpu: simulated": "orange", "gpu: estimated": "orange", "gpu: unmeasured": "red"},
        ),
    ]


def _budget() -> list[Any]:
    def left_at_end(bound: str) -> str:
        return f"1 - max({RUN.live(m.BUDGET_FORECAST, bound=bound)})"

    gpu_watts = f"{RUN.across_nodes('sum', m.NODE_GPU_WATTS)} or max({RUN.live(m.RUN_GPU_WATTS)})"
    left = relabel(f"1 - {RUN.current(m.BUDGET_USED)}", "dimension", _DIMENSIONS)
    return [
        p.graph(
            "Budget burn-down",
            "The run fits while the forecast of what is left at its end stays above zero. "
            "The forecast is that of the tightest budget.",
            "percentunit",
            [
                Line("{{dimension}} budget left", left),
                Line("Work left", f"1 - {RUN.current(m.RUN_PROGRESS)}", "text", p.DASHED),
                Line("Forecast left at the end", left_at_end("mid"), "purple"),
                Line("At best", left_at_end("low"), "purple", p.DOTTED),
                Line("At worst", left_at_end("high"), "purple", p.DOTTED),
            ],
            width=12,
            height=10,
            missing="No budget or planned work",
        ),
        p.graph(
            "Power against cap",
            "Summed over the job's GPUs. The caps need the series of each node.",
            "watt",
            [
                Line("GPUs", gpu_watts, "green"),
                Line("Cap", RUN.across_nodes("sum", m.NODE_CAP_WATTS), "red"),
                Line("Cap as found", RUN.across_nodes("sum", m.NODE_FOUND_WATTS), "text", p.DASHED),
                Line("GPUs and hosts", RUN.live(m.RUN_WATTS), "blue"),
            ],
            width=12,
            height=10,
        ).max_data_points(150),  # each point sums every node
    ]


def _work() -> list[Any]:
    def single(title: str, description: str, unit: str, metric: m.Metric, missing: str) -> Any:
        line = Line(title, RUN.live(metric), "blue")
        return p.graph(title, description, unit, [line], height=7, missing=missing)

    def counted(title: str, description: str, unit: str, **metrics: m.Metric) -> Any:
        """In tokens, or in samples for a job that has none."""
        (first, tokens), (second, samples) = metrics.items()
        without_tokens = f"{RUN.live(samples)} unless on (run_id) {RUN.raw(m.RUN_TOKENS)}"
        lines = [Line(first, RUN.live(tokens), "blue"), Line(second, without_tokens, "green")]
        missing = "Needs tokens= or samples= in step()"
        return p.graph(title, description, unit, lines, height=7, missing=missing)

    steps = "No steps in this range"
    return [
        counted(
            "Energy per token or sample",
            "Within the budget's scope.",
            "joule",
            Token=m.RUN_TOKEN_JOULES,
            Sample=m.RUN_SAMPLE_JOULES,
        ),
        counted(
            "Throughput",
            "Of the whole job, each second.",
            "short",
            Tokens=m.RUN_TOKEN_RATE,
            Samples=m.RUN_SAMPLE_RATE,
        ),
        single(
            "MFU",
            "Model FLOPs over the GPUs' peak in the precision in use, or else in bf16.",
            "percentunit",
            m.RUN_MFU,
            "Needs tokens, flops_per_token and a known GPU",
        ),
        single("Energy per step", "Within the budget's scope.", "joule", m.RUN_STEP_JOULES, steps),
        single("Time per step", "Without named phases.", "s", m.RUN_STEP_SECONDS, steps),
        p.graph(
            "Steps",
            "A resume from an older checkpoint sets this back.",
            "short",
            [
                Line("Done", RUN.current(m.RUN_STEPS), "blue"),
                Line("Planned", RUN.current(m.RUN_PLANNED_STEPS), "text", p.DASHED),
            ],
            height=7,
        ),
    ]


def _loss() -> list[Any]:
    lines = [
        Line("Training", RUN.current(m.RUN_LOSS), "blue"),
        Line("Held-out", RUN.current(m.RUN_EVAL_LOSS), "orange"),
    ]

    def against(title: str, across: Line | None) -> Any:
        description = "The mean over the ranks. The held-out loss is that of the latest evaluation."
        missing = "Needs step(loss=...)"
        return p.graph(
            title, description, "none", lines, from_zero=False, missing=missing, across=across
        )

    def axis(name: str, metric: m.Metric, per_unit: float) -> Line:
        """Only while there is a loss: a panel with an axis alone would not say what it needs."""
        losses = f"{RUN.raw(m.RUN_LOSS)} or {RUN.raw(m.RUN_EVAL_LOSS)}"
        return Line(name, f"{RUN.current(metric)} / {per_unit:g} and on (run_id) ({losses})")

    return [
        against("Loss against energy (kWh)", axis("Facility energy", m.RUN_FACILITY_JOULES, 3.6e6)),
        against("Loss against carbon (kg CO₂e)", axis("Carbon", m.RUN_GRAMS, 1000)),
        against("Loss over time", None),
    ]


def _carbon() -> list[Any]:
    forecast = f"{RUN.live(m.FORECAST['grams'], bound='mid')} / 1000"
    return [
        p.graph(
            "Energy so far",
            "Facility energy is that of GPUs and hosts, times PUE.",
            "watth",
            [
                Line("Facility", f"{RUN.current(m.RUN_FACILITY_JOULES)} / 3600", "blue"),
                Line("GPUs", f"{RUN.current(m.RUN_GPU_JOULES)} / 3600", "green"),
                Line("Hosts", f"{RUN.current(m.RUN_HOST_JOULES)} / 3600", "yellow"),
            ],
        ),
        p.graph(
            "Carbon so far",
            "Emitted covers the facility. The budget and forecast cover the budget's scope.",
            p.KILOGRAMS,
            [
                Line("Emitted", f"{RUN.current(m.RUN_GRAMS)} / 1000", "orange"),
                Line("Forecast for all the work", forecast, "purple"),
                Line("Budget", f"{RUN.current(m.BUDGET_LIMIT['grams'])} / 1000", "red", p.DASHED),
            ],
        ),
        p.graph(
            "Grid intensity",
            "The value that prices the energy at each moment.",
            "suffix:g/kWh",
            [Line("Intensity", f"{RUN.live(m.RUN_INTENSITY)} * 3.6e6", "orange")],
        ),
    ]


def _actions() -> list[Any]:
    return [
        p.rows(
            "Actions taken",
            "greentrain report and greentrain top give the reason for each.",
            {"kind": "Action"},
            [
                Column("Times", f"{RUN.last(m.RUN_ACTIONS)} > 0"),
                Column("Last at step", RUN.last(m.RUN_ACTION_STEP)),
                Column("When", f"{RUN.last(m.RUN_ACTION_TIME)} * 1000", is_time=True),
            ],
            key=("kind",),
            sort_by="When",
            width=10,
            height=6,
        ).no_value("None"),
        p.graph(
            "Cap or clock ceiling",
            "As a share of the value that greentrain found.",
            "percentunit",
            [Line("{{kind}}", RUN.live(m.RUN_LEVEL))],
            width=7,
            height=6,
            missing="Nothing may be changed",
        ).line_interpolation("stepAfter"),
        p.graph(
            "Precision",
            "The compute type of each stretch.",
            "none",
            [Line("{{precision}}", f"{RUN.live(m.RUN_PRECISION)} == 1")],
            missing="Left to the training code",
            width=7,
            height=6,
        )
        .fill_opacity(60)
        .line_width(0)
        .axis_placement("hidden")
        .max(1),
    ]


def _health() -> list[Any]:
    def total(metric: m.Metric) -> str:
        return f"sum({RUN.live(metric)})"

    bad = [(None, "green"), (1e-9, "orange")]
    numbers = [
        ("Silent nodes", m.RUN_SILENT, "none"),
        ("Warnings", m.FAULTS, "none"),
        ("Failed sensor reads", m.FAILED_READS, "none"),
        ("Energy filled in", m.FILLED_JOULES, "joule"),
        ("Agent restarts", m.RESTARTS, "none"),
    ]
    queries = {metric: total(metric) for _, metric, _ in numbers}
    queries[m.FAULTS] += f" or 0 * {total(m.RESTARTS)}"
    return [
        *(
            p.number(title, metric.help, queries[metric], unit, width=4, steps=bad)
            for title, metric, unit in numbers
        ),
        p.number(
            "Largest agent",
            "The memory of the largest node agent.",
            f"max({RUN.live(m.AGENT_MEMORY)})",
            "bytes",
            width=4,
        ),
    ]


class _Tagged:
    """The target of an annotation query for Grafana's own store, as the SDK wants a builder."""

    def build(self) -> dict[str, object]:
        return {"type": "tags", "tags": [p.TAG, "run:$run_id"], "matchAny": False, "limit": 200}


def _annotations() -> list[builders.AnnotationQuery]:
    own_store = p.DataSourceRef(type_val="grafana", uid="-- Grafana --")
    times = f"max by (kind) ({RUN.raw(m.RUN_ACTION_TIME)}) * 1000"
    sent = builders.AnnotationQuery().name("Annotations").datasource(own_store).target(_Tagged())
    seen = builders.AnnotationQuery().name("Action marks").datasource(p.DATASOURCE).expr(times)
    return [
        sent.enable(True).icon_color("blue"),
        seen.enable(False).icon_color("orange").title_format("{{kind}}").use_value_for_time(True),
    ]
