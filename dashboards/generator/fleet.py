"""All the runs of a group. A run that was active in the range counts whole, as in its report."""

from __future__ import annotations

from typing import Any

from grafana_foundation_sdk.builders import dashboard as builders

from dashboards.generator import panels as p
from dashboards.generator.panels import Column, Line
from dashboards.generator.promql import Selection, relabel
from greentrain_exporters.metrics import catalog as m

ALL = Selection('run_id!=""')
CHOSEN = 'project=~"$project"'
_WHOLE = "Of the runs that were active in this range, each counted whole."


def _named(info: str) -> str:
    """1 for each run of the chosen projects, with its name and project."""
    return f"topk by (run_id) (1, group by (run_id, name, project) ({info}))"


def _per_project(query: str) -> str:
    return relabel(f"sum by (project) ({query})", "project", {"": "(no project)"})


def _in_range() -> str:
    # A gateway serves an old run for ever, so having samples in the range is not enough.
    updated = ALL.seen(m.RUN_UPDATED)
    newest = f"topk by (run_id) (1, {updated}) >= time() - $__range_s"
    info = Selection(CHOSEN).seen(m.RUN_INFO)
    return _named(f"{info} and on (run_id, job, instance) {newest}")


def _with_names(query: str, runs: str) -> str:
    return f"({query}) * on (run_id) group_left (name, project) {runs}"


def whole(metric: m.Metric) -> str:
    return _with_names(ALL.last(metric), _in_range())


def now(metric: m.Metric) -> str:
    return _with_names(ALL.live(metric), _named(Selection(CHOSEN).raw(m.RUN_INFO)))


def build() -> builders.Dashboard:
    return p.dashboard(
        "Fleet",
        "All runs of a group, with energy and carbon by project.",
        [p.project_variable()],
        {"": _headline() + _by_project() + [_runs()]},
        since="now-7d",
        refresh="5m",
    )


def _headline() -> list[Any]:
    simulated = _with_names(
        f"group by (run_id) ({ALL.last(m.RUN_METHOD, method='simulated')})", _in_range()
    )
    live = "Of the runs that are heard from now."
    return [
        p.number("Running", live, f"count({now(m.RUN_ATTEMPT)}) or vector(0)", "locale"),
        p.number("GPUs in use", live, f"sum({now(m.RUN_GPUS)}) or vector(0)", "locale"),
        p.number("IT power", live, f"sum({now(m.RUN_WATTS)})", "watt"),
        p.number("Runs", "Active in this range.", f"count({_in_range()}) or vector(0)", "locale"),
        p.number("Facility energy", _WHOLE, f"sum({whole(m.RUN_FACILITY_JOULES)}) / 3600", "watth"),
        p.number(
            "Carbon", f"{_WHOLE} An estimate.", f"sum({whole(m.RUN_GRAMS)}) / 1000", p.KILOGRAMS
        ),
        p.number("GPU-hours", _WHOLE, f"sum({whole(m.RUN_GPU_SECONDS)}) / 3600", "short"),
        p.number(
            "Simulated runs",
            "Their energy was never drawn, yet it is in these totals.",
            f"count({simulated}) or vector(0)",
            "locale",
            steps=[(None, "text"), (1, "orange")],
        ),
    ]


def _by_project() -> list[Any]:
    def ranked(title: str, metric: m.Metric, per_unit: int, unit: str, color: str) -> Any:
        query = f"sort_desc({_per_project(whole(metric))} / {per_unit})"
        return p.bars(
            title,
            _WHOLE,
            query,
            "{{project}}",
            unit,
            width=7,
            steps=[(None, color)],
            missing="No runs in this range",
        )

    power = Line("{{project}}", _per_project(now(m.RUN_WATTS)))
    return [
        ranked("Energy by project", m.RUN_FACILITY_JOULES, 3600, "watth", "blue"),
        ranked("Carbon by project", m.RUN_GRAMS, 1000, p.KILOGRAMS, "orange"),
        p.graph("IT power by project", "GPUs and hosts, without PUE.", "watt", [power], width=10)
        .fill_opacity(30)
        .stacking(p.common.StackingConfig().mode("normal")),
    ]


def _runs() -> Any:
    def column(query: str) -> str:
        return f"({query}) and on (run_id) {_in_range()}"

    method = f"topk by (run_id) (1, {ALL.last(m.RUN_METHOD, part='gpu')})"
    described = _with_names(ALL.status(), _in_range())
    # The second half keeps the runs that have no GPU.
    described = (
        f"({described}) * on (run_id) group_left (method) "
        f"({method} or on (run_id) {ALL.last(m.RUN_ATTEMPT)} ^ 0)"
    )
    return p.rows(
        "Runs in this range",
        "The largest first. A row opens its run's dashboard.",
        {"name": "Name", "project": "Project", "run_id": "Run", "status": "Status"}
        | {"method": "GPU figures"},
        [
            Column("GPUs", f"{described} * on (run_id) group_left () {ALL.last(m.RUN_GPUS)}"),
            Column("Work done (%)", column(f"100 * {ALL.last(m.RUN_PROGRESS)}")),
            Column(
                "Budget used (%)",
                column(f"100 * max by (run_id) ({ALL.last(m.BUDGET_USED)})"),
                [(90, "orange"), (100.00001, "red")],
            ),
            Column("Energy (kWh)", column(f"{ALL.last(m.RUN_FACILITY_JOULES)} / 3.6e6")),
            Column("CO₂e (kg)", column(f"{ALL.last(m.RUN_GRAMS)} / 1000")),
            Column("Last heard", column(f"{ALL.last(m.RUN_UPDATED)} * 1000"), is_time=True),
        ],
        sort_by="Energy (kWh)",
        height=12,
    ).data_links([p.link("Open the run", "/d/greentrain-run?var-run_id=${__data.fields.Run}")])
