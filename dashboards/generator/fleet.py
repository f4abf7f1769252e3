"""All the runs of a group. A run that was active in the range counts whole, as in its report."""

from __future__ import annotations

from typing import Any

from grafana_foundation_sdk.builders import dashboard as builders

from dashboards.generator import allowances
from dashboards.generator import panels as p
from dashboards.generator.panels import Column, Line
from dashboards.generator.promql import Selection, relabel
from greentrain_exporters.metrics import catalog as m

ALL = Selection('run_id!=""')
CHOSEN = 'project=~"$project"'
_NAMES = "name, project, user, account"
_OPEN_RUN = "/d/greentrain-run?var-run_id=${__data.fields.Run}"
_WHOLE = "Of the runs that were active in this range, each counted whole."


def _named(info: str) -> str:
    """1 for each run of the chosen projects, with its name and whose it is."""
    return f"topk by (run_id) (1, group by (run_id, {_NAMES}) ({info}))"


def _per(label: str, query: str) -> str:
    return relabel(f"sum by ({label}) ({query})", label, {"": f"(no {label})"})


def _in_range() -> str:
    # A gateway serves an old run for ever, so having samples in the range is not enough.
    updated = ALL.seen(m.RUN_UPDATED)
    newest = f"topk by (run_id) (1, {updated}) >= time() - $__range_s"
    info = Selection(CHOSEN).seen(m.RUN_INFO)
    return _named(f"{info} and on (run_id, job, instance) {newest}")


def _with_names(query: str, runs: str) -> str:
    return f"({query}) * on (run_id) group_left ({_NAMES}) {runs}"


def whole(metric: m.Metric) -> str:
    return _with_names(ALL.last(metric), _in_range())


def now(metric: m.Metric) -> str:
    return _with_names(ALL.live(metric), _named(Selection(CHOSEN).raw(m.RUN_INFO)))


def build() -> builders.Dashboard:
    return p.dashboard(
        "Fleet",
        "All runs of a group, their energy and carbon by project and user, and their allowances.",
        [p.project_variable()],
        {"": _headline() + _shares() + [_runs()], "Allowances": _allowances()},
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


def _shares() -> list[Any]:
    def ranked(what: str, label: str) -> Any:
        metric, per_unit, unit, color = {
            "Energy": (m.RUN_FACILITY_JOULES, 3600, "watth", "blue"),
            "Carbon": (m.RUN_GRAMS, 1000, p.KILOGRAMS, "orange"),
        }[what]
        return p.bars(
            f"{what} by {label}",
            _WHOLE,
            f"sort_desc({_per(label, whole(metric))} / {per_unit})",
            f"{{{{{label}}}}}",
            unit,
            width=8,
            steps=[(None, color)],
            missing="No runs in this range",
        )

    power = Line("{{project}}", _per("project", now(m.RUN_WATTS)))
    return [
        ranked("Energy", "project"),
        ranked("Carbon", "project"),
        p.graph("IT power by project", "GPUs and hosts, without PUE.", "watt", [power])
        .fill_opacity(30)
        .stacking(p.common.StackingConfig().mode("normal")),
        ranked("Energy", "user"),
        ranked("Carbon", "user"),
        ranked("Energy", "account"),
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
        {"name": "Name", "project": "Project", "user": "User", "run_id": "Run"}
        | {"status": "Status", "method": "GPU figures"},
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
        key=("run_id",),
        sort_by="Energy (kWh)",
        height=12,
    ).data_links([p.link("Open the run", _OPEN_RUN)])


def _allowances() -> list[Any]:
    # 1 for each chosen run that has an allowance, with its folder.
    folders = f"group by (run_id, allowance) ({ALL.seen(m.ALLOWANCE_UPDATED)})"
    drawing = f"(topk by (run_id) (1, {folders}) and on (run_id) {_in_range()})"
    return [allowances.table(drawing), allowances.history(), _drawing_runs(drawing)]


def _drawing_runs(drawing: str) -> Any:
    described = _with_names(ALL.status(), _in_range())
    described = f"{described} * on (run_id) group_left (allowance) {drawing}"
    hours = f"{described} * on (run_id) group_left () {ALL.last(m.RUN_GPU_SECONDS)} / 3600"
    unseen = f"(time() - max by (run_id) ({ALL.raw(m.ALLOWANCE_UPDATED)})) / 60"
    return p.rows(
        "Runs on an allowance",
        f"{_WHOLE} A run that cannot reach the allowance's folder stops at the end of its slice.",
        {"allowance": "Allowance", "name": "Name", "user": "User", "run_id": "Run"}
        | {"status": "Status"},
        [
            Column("GPU-hours", hours),
            Column(
                "Energy (kWh)",
                f"{ALL.last(m.RUN_FACILITY_JOULES)} / 3.6e6 and on (run_id) {drawing}",
            ),
            Column(
                "Out of reach (min)",
                f"{unseen} and on (run_id) {ALL.live(m.ALLOWANCE_REACHABLE)} == 0 "
                f"and on (run_id) {drawing}",
                [(0.001, "red")],
            ),
        ],
        key=("run_id",),
        sort_by="Energy (kWh)",
        width=17,
        height=9,
    ).data_links([p.link("Open the run", _OPEN_RUN)])
