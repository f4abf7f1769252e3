"""Panels, variables and the frame that the three dashboards share.

Grafana's published schema lets an override hold only objects. So colours and line styles are
overridden, but never a unit: a table names its units in its headers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    prometheus,
    stat,
    table,
    timeseries,
    trend,
)
from grafana_foundation_sdk.builders import dashboard as builders
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef

from greentrain_exporters.metrics import catalog as m

TAG = "greentrain"
DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
KILOGRAMS = "suffix:kg CO₂e"  # Grafana's own mass units show a tonne as "Mg"
FILLER = "(filler)"
POINTS_PER_COLUMN = 25  # of 24 columns: a point for every third pixel or so
STATUS_COLORS = {
    "running": "green",
    "completed": "blue",
    "budget_exhausted": "orange",
    "interrupted": "red",
    "stalled": "red",
    "silent": "purple",
}
Steps = Sequence[tuple[float | None, str]]
Properties = Mapping[str, Mapping[str, object]]
_TINTS = {"orange": "#ff983055", "red": "#f2495c66"}  # text stays readable in either theme
DASHED, DOTTED = (8, 6), (2, 4)
PLAIN: Steps = [(None, "text")]


@dataclass(frozen=True)
class Line:
    name: str
    query: str
    color: str | None = None
    dashes: tuple[int, int] | None = None


@dataclass(frozen=True)
class Column:
    name: str
    query: str
    colors: Steps = ()
    is_time: bool = False  # in milliseconds


def _target(index: int, query: str, legend: str, *, instant: bool) -> prometheus.Dataquery:
    target = prometheus.Dataquery().datasource(DATASOURCE).ref_id(ascii_uppercase[index])
    target = target.expr(query).legend_format(legend).editor_mode("code")
    return target.instant() if instant else target.range()


def _common(panel: Any, title: str, description: str, unit: str, width: int, height: int) -> Any:
    panel = panel.title(title).description(description).datasource(DATASOURCE)
    return panel.unit(unit).span(width).height(height)


def _override(panel: Any, name: str, properties: Properties) -> None:
    if properties:
        values = [models.DynamicConfigValue(key, value) for key, value in properties.items()]
        matcher = models.MatcherConfig("byNames", {"mode": "include", "names": [name]})
        panel.with_override(matcher, values)


def _fixed(color: str) -> Properties:
    return {"color": {"mode": "fixed", "fixedColor": color}}


def _colored(panel: Any, steps: Steps) -> Any:
    levels = [models.Threshold(value, color) for value, color in steps]
    panel.thresholds(builders.ThresholdsConfig().mode("absolute").steps(levels))
    panel.color_scheme(builders.FieldColor().mode("thresholds"))
    return panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]).values(False))


def number(
    title: str,
    description: str,
    query: str,
    unit: str,
    *,
    width: int = 3,
    steps: Steps = PLAIN,
    missing: str = "n/a",
) -> stat.Panel:
    panel = _colored(_common(stat.Panel(), title, description, unit, width, 3), steps)
    panel.with_target(_target(0, query, title, instant=True)).no_value(missing)
    return panel.graph_mode("none").color_mode("value").text_mode("value")


def word(
    title: str, description: str, query: str, legend: str, colors: Mapping[str, str], width: int = 3
) -> stat.Panel:
    """Shows labels, not values."""
    panel = _colored(_common(stat.Panel(), title, description, "none", width, 3), PLAIN)
    panel.with_target(_target(0, query, legend, instant=True)).no_value("n/a")
    for name, color in colors.items():
        _override(panel, name, _fixed(color))
    return panel.graph_mode("none").color_mode("value").text_mode("name").orientation("horizontal")


def graph(
    title: str,
    description: str,
    unit: str,
    lines: Sequence[Line],
    *,
    width: int = 8,
    height: int = 8,
    from_zero: bool = True,
    missing: str = "Not reported in this range",
    across: Line | None = None,
) -> Any:
    """Lines over time, or else against `across`."""
    panel = _common(
        trend.Panel() if across else timeseries.Panel(), title, description, unit, width, height
    )
    panel.max_data_points(POINTS_PER_COLUMN * width).line_width(2).show_points("never").no_value(
        missing
    )
    panel.color_scheme(builders.FieldColor().mode("palette-classic"))
    listed = len(lines) > 1 or "{{" in lines[0].name
    panel.legend(
        common.VizLegendOptions().show_legend(listed).display_mode("list").placement("bottom")
    )
    panel.tooltip(common.VizTooltipOptions().mode("multi").sort("desc"))
    if from_zero:
        panel.axis_soft_min(0)
    for index, line in enumerate(lines):
        panel.with_target(_target(index, line.query, line.name, instant=False))
        style = dict(_fixed(line.color)) if line.color else {}
        if line.dashes:
            style["custom.lineStyle"] = {"fill": "dash", "dash": line.dashes}
        _override(panel, line.name, style)
    if across:
        panel.with_target(_target(len(lines), across.query, across.name, instant=False))
        _one_row_for_each(panel, across.name, [line.name for line in lines])
        panel.x_field(across.name)
    return panel


def _one_row_for_each(panel: Any, across: str, names: Sequence[str]) -> None:
    """A trend panel draws nothing unless it gets one frame whose x rises strictly.

    A total repeats between two scrapes and after the run's end, and an estimate in it can fall.
    """
    known = {"fieldName": across, "config": {"id": "isNotNull", "options": {}}}
    groups = {name: {"operation": "aggregate", "aggregations": ["lastNotNull"]} for name in names}
    for kind, options in (
        ("joinByField", {"byField": "Time", "mode": "outer"}),
        ("filterByValue", {"type": "include", "match": "all", "filters": [known]}),
        ("groupBy", {"fields": {across: {"operation": "groupby", "aggregations": []}} | groups}),
        ("sortBy", {"sort": [{"field": across}]}),
        ("organize", {"renameByName": {f"{name} (lastNotNull)": name for name in names}}),
    ):
        panel.with_transformation(models.DataTransformerConfig(id_val=kind, options=options))


def bars(
    title: str,
    description: str,
    query: str,
    legend: str,
    unit: str,
    *,
    width: int,
    steps: Steps = ((None, "blue"),),
    missing: str = "Not running",
) -> bargauge.Panel:
    panel = _colored(_common(bargauge.Panel(), title, description, unit, width, 8), steps)
    panel.with_target(_target(0, query, legend, instant=True)).no_value(missing).min(0)
    # A lone bar is named only if it has a display name.
    panel.display_name(legend.replace("{{", "${__field.labels.").replace("}}", "}"))
    panel.legend(common.VizLegendOptions().show_legend(False))
    panel.name_placement("left").value_mode("text").max_viz_height(32).sizing("manual")
    return panel.orientation("horizontal").display_mode("basic").show_unfilled(True)


def rows(
    title: str,
    description: str,
    labels: Mapping[str, str],
    columns: Sequence[Column],
    *,
    key: Sequence[str],
    sort_by: str,
    width: int = 24,
    height: int = 10,
) -> table.Panel:
    """A row for each value of the labels in `key`, and a column for each query.

    `labels` names the labels shown. Grafana merges by the labels that all replies have, so after
    an empty reply it would compare each row with every other: 16 s for 3,072 GPUs. Each reply
    therefore gets a filler row, which is dropped after the merge.
    """
    filler = ", ".join(f'{label}="{FILLER}"' for label in key)
    is_filler = [
        {"fieldName": label, "config": {"id": "equal", "options": {"value": FILLER}}}
        for label in key
    ]
    panel = _common(table.Panel(), title, description, "none", width, height)
    panel.align("auto").inspect(False).min_width(110)  # at 150, a dozen columns need scrolling
    names, times = dict(labels), []
    for index, column in enumerate(columns):
        query = f"({column.query}) or absent(filler{{{filler}}})"
        panel.with_target(_target(index, query, "", instant=True).format("table"))
        value = f"Value #{ascii_uppercase[index]}"
        names[value] = column.name
        if column.is_time:
            times.append({"targetField": value, "destinationType": "time"})
        if column.colors:
            _override(panel, column.name, _marked(column.colors))
    for kind, options in (
        ("merge", {}),
        ("filterByValue", {"type": "exclude", "match": "all", "filters": is_filler}),
        ("filterFieldsByName", {"include": {"names": list(names)}}),
        ("convertFieldType", {"conversions": times}),
        ("organize", {"indexByName": dict(zip(names, count())), "renameByName": names}),
    ):
        panel.with_transformation(models.DataTransformerConfig(id_val=kind, options=options))
    return panel.sort_by([common.TableSortByFieldState().display_name(sort_by).desc(True)])


def _marked(steps: Steps) -> Properties:
    """Cells are coloured from each step's value on."""
    tints = [(None, "transparent"), *((value, _TINTS[color]) for value, color in steps)]
    levels = [{"value": value, "color": color} for value, color in tints]
    return {
        "thresholds": {"mode": "absolute", "steps": levels},
        "color": {"mode": "thresholds"},
        "custom.cellOptions": {"type": "color-background", "mode": "basic", "applyToRow": False},
    }


def link(title: str, url: str) -> builders.DashboardLink:
    keep = "${datasource:queryparam}&${__url_time_range}"
    return builders.DashboardLink(title).type("link").url(f"{url}&{keep}")


def variable(name: str, label: str, selector: str, *, many: bool = False) -> builders.QueryVariable:
    query = f"label_values({selector}, {name})"
    built = builders.QueryVariable(name).label(label).datasource(DATASOURCE)
    built = built.query(query).definition(query).refresh(2).sort(7)  # on a new range; naturally
    if many:
        everything = models.VariableOption(text="All", value="$__all")
        built = built.multi(True).include_all(True).all_value(".*").current(everything)
    return built


def project_variable() -> builders.QueryVariable:
    return variable("project", "Project", m.RUN_INFO.name, many=True)


def run_variables() -> list[builders.QueryVariable]:
    of_project = f'{m.RUN_INFO.name}{{project=~"$project"'
    return [
        project_variable(),
        variable("name", "Name", of_project + "}", many=True),
        variable("run_id", "Run", of_project + ', name=~"$name"}'),
    ]


def dashboard(
    name: str,
    description: str,
    variables: Sequence[builders.QueryVariable],
    sections: Mapping[str, Sequence[Any]],
    *,
    since: str = "now-6h",
    refresh: str = "30s",
) -> builders.Dashboard:
    """`sections` are rows of panels by title. The one with an empty title has no heading."""
    board = builders.Dashboard(f"greentrain: {name}").uid(f"greentrain-{name.lower()}")
    board.description(description).tags([TAG]).time(since, "now").refresh(refresh).tooltip(1)
    board.timezone("browser").editable()
    others = builders.DashboardLink("greentrain").type("dashboards").tags([TAG])
    board.link(others.include_vars(True).keep_time(True))
    source = builders.DatasourceVariable("datasource").label("Data source").type("prometheus")
    # With no current value, Grafana takes the first source in its list.
    board.with_variable(source.current(models.VariableOption(text="default", value="default")))
    for item in variables:
        board.with_variable(item)
    ids = count(1)
    for title, panels in sections.items():
        if title:
            board.with_row(builders.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board
