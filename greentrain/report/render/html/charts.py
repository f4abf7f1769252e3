"""The page's charts, drawn from a report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, groupby

from greentrain.core.energy import add_known
from greentrain.core.formatting import ENERGY_UNITS, POWER_UNITS, format_energy, percent, plural
from greentrain.report.model import Interval, Report
from greentrain.report.render.html.geometry import XY, Axis, Bar, Chart, Label, bars
from greentrain.report.text.advice import point_name
from greentrain.report.text.figures import describe_action, describe_sources, energy_like
from greentrain.report.text.waste import waste_label

MAX_BARS = 8
FLAG_SPACING_PERCENT = 8.0
_PRECISION_STYLES = ("gpu", "cap", "host")
_STEP_TIME_UNITS = {"s per step": 1.0, "ms per step": 1e-3}
_STEP_ENERGY_UNITS = {f"{name} per step": size for name, size in ENERGY_UNITS.items()}


class ReportCharts:
    """Time runs through the attempts one after another, without the waits between them."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._rows = [row for row in report.series if row.end_time > row.start_time]
        self._time = Axis.for_time(report.duration_seconds)
        attempts = report.attempt_list
        elapsed = accumulate((item.end_time - item.start_time for item in attempts), initial=0.0)
        pairs = zip(attempts, elapsed, strict=False)
        self._offsets = {item.number: before - item.start_time for item, before in pairs}

    def burn_downs(self) -> Iterator[Chart]:
        report = self._report
        planned = report.total_steps
        if not planned and report.total_tokens and report.tokens:
            planned = round(report.total_tokens * report.steps / report.tokens)
        for index, use in enumerate(report.budgets if self._rows else ()):
            if use.kept is None:
                continue  # nobody knows what was left
            limit = use.budget.value
            left = [(0.0, limit)]
            left += [(self._end(row), limit - row.spent[index]) for row in self._rows]
            axis = Axis.around([limit, *(y for _, y in left)], dict([use.budget.unit]))
            chart = self._over_time(f"What was left of {use.budget}", axis)
            chart.area(left, "good")
            chart.line(left, "good", f"Left ({use.basis})")
            if planned:
                steps = [(0.0, report.attempt_list[0].first_step)]
                steps += [(self._end(row), row.step) for row in self._rows]
                plan = [(x, limit * max(0.0, 1 - step / planned)) for x, step in steps]
                chart.line(plan, "plan", "Plan: an equal share for each step")
            yield chart

    def gpu_power(self) -> Chart | None:
        watts = self._steps(self._report.gpu_watts)
        if not watts:
            return None
        caps = self._steps(lambda row: row.cap_watts)
        axis = Axis.around((y for _, y in (*watts, *caps)), POWER_UNITS)
        chart = self._over_time("Power and cap of one GPU, on average", axis)
        chart.area(watts, "gpu")
        chart.line(watts, "gpu", f"Power ({self._report.energy.gpu_basis})")
        chart.line(caps, "cap", "Cap")
        self._mark_actions(chart)
        return chart

    def job_power(self) -> Chart | None:
        it = self._steps(lambda row: _watts(row, add_known((row.gpu_joules, row.host_joules))))
        if not it:
            return None
        energy = self._report.energy
        gpu = self._steps(lambda row: _watts(row, row.gpu_joules))
        axis = Axis.around((y for _, y in it), POWER_UNITS)
        chart = self._over_time("Power of the whole job", axis)
        if energy.host_joules is not None:
            chart.area(it, "host solid", f"Hosts ({energy.host_basis})")
        chart.area(gpu, "gpu solid", f"GPUs ({energy.gpu_basis})")
        if not gpu:
            self._mark_actions(chart)
        return chart

    def intensity(self) -> Chart | None:
        """None for a constant, which the table states."""
        values = self._steps(lambda row: row.grams_per_kwh)
        if len({y for _, y in values}) < 2:
            return None
        axis = Axis.around((y for _, y in values), {"g CO2e/kWh": 1.0})
        chart = self._over_time("Grid intensity", axis)
        groups = groupby(self._rows, lambda row: row.intensity_filled)
        runs = (list(rows) for is_filled, rows in groups if is_filled)
        chart.bands(((self._start(r[0]), self._end(r[-1])) for r in runs), "gap", "Filled in")
        chart.line(values, "grid", "Intensity")
        chart.caption = describe_sources(self._report)
        return chart

    def gpu_spread(self) -> Chart | None:
        report = self._report
        gpus = [(gpu, gpu.mean_watts) for gpu in report.devices if gpu.mean_watts is not None]
        if len(gpus) < 3:
            return None
        odd = {(item.node, item.uuid) for item in report.outliers}
        usual: list[XY] = []
        outliers: list[XY] = []
        for number, (gpu, watts) in enumerate(gpus, start=1):
            (outliers if (gpu.node, gpu.uuid) in odd else usual).append((number, watts))
        across = Axis(0, max(len(gpus) + 1, 7), "GPUs, in the order of their nodes")
        power = Axis.around((watts for _, watts in gpus), POWER_UNITS)
        chart = Chart("Mean power of each GPU", across, power)
        chart.dots(usual, "gpu" if len(gpus) <= 128 else "gpu fine", plural(len(usual), "GPU"))
        chart.dots(outliers, "bad", plural(len(outliers), "outlier"))
        return chart

    def curve(self) -> Chart | None:
        points = self._report.curve
        if len(points) < 2:
            return None
        times = Axis.around((p.step_seconds for p in points), _STEP_TIME_UNITS, from_zero=False)
        joules = Axis.around((p.step_joules for p in points), _STEP_ENERGY_UNITS, from_zero=False)
        chart = Chart("Time and energy of a step at each setting", times, joules)
        for index, (name, group) in enumerate(groupby(points, lambda point: point.precision)):
            xy = [(point.step_seconds, point.step_joules) for point in group]
            style = _PRECISION_STYLES[index % len(_PRECISION_STYLES)]
            chart.line(xy, f"{style} thin")
            chart.dots(xy, style, f"{name or 'Steps'} ({self._report.energy.it_basis})")
        cheapest = min(points, key=lambda point: point.step_joules)
        for point in (points[0], cheapest, *sorted(points, key=lambda point: -point.steps)):
            x, y = times.percent(point.step_seconds), joules.percent(point.step_joules)
            if all(abs(x - other.x) > 22 or abs(y - other.y) > 12 for other in chart.labels):
                chart.labels.append(Label(x, y, point.setting, point_name(point)))
        return chart

    def breakdowns(self) -> dict[str, list[Bar]]:
        report, energy = self._report, self._report.energy
        if not energy.it_joules or not energy.facility_joules:
            return {}
        components = [
            ("GPUs", energy.gpu_joules, "gpu"),
            ("Hosts", energy.host_joules, "host"),
            ("Facility overhead", energy.facility_joules - energy.it_joules or None, "plan"),
        ]
        phases = [(phase.name, phase.it_joules, "gpu") for phase in report.phases[:MAX_BARS]]
        by_phase = "By phase" + " (estimated)" * any(phase.estimated for phase in report.phases)
        nodes = [
            (node.name, add_known((node.gpu_joules, node.host_joules)), node.state)
            for node in report.nodes
        ]
        nodes.sort(key=lambda node: -(node[1] or 0.0))
        title = "By node"
        if len(nodes) > MAX_BARS:
            title = f"By node: extremes of {len(nodes):,}"
            nodes = nodes[: MAX_BARS // 2] + nodes[-MAX_BARS // 2 :]
        shown = [
            (name, joules, "gpu") if state == "recorded" else (f"{name} ({state})", joules, "plan")
            for name, joules, state in nodes
        ]
        return {
            "By component": bars(components, with_share(energy.facility_joules)),
            by_phase: bars(phases, with_share(energy.it_joules)),
            title: bars(shown, with_share(energy.it_joules)),
        }

    def saving(self) -> list[Bar]:
        if (saving := self._report.saving) is None:
            return []
        own = saving.uncontrolled_joules - saving.joules
        items = [("Uncontrolled", saving.uncontrolled_joules, "plan"), ("This run", own, "good")]
        return bars(items, format_energy)

    def waste(self) -> list[Bar]:
        items = [(waste_label(waste), waste.joules, "good") for waste in self._report.waste]
        return bars(items, with_share(self._report.energy.facility_joules or 1.0))

    def _over_time(self, title: str, y: Axis) -> Chart:
        chart = Chart(title, self._time, y)
        later = self._report.attempt_list[1:]
        starts = (item.start_time + self._offsets[item.number] for item in later)
        chart.rules(starts, "restart", "Restart")
        return chart

    def _mark_actions(self, chart: Chart) -> None:
        """Every action gets a tick, and a number where there is room for it."""
        actions = self._report.actions
        xs = [min(self._time.high, item.time + self._offsets[item.attempt]) for item in actions]
        chart.rules(xs, "action", "Action", 1000 if len(xs) <= 20 else 50)
        for number, (x, action) in enumerate(zip(xs, actions, strict=True), start=1):
            place = self._time.percent(x)
            if not chart.flags or place - chart.flags[-1].x >= FLAG_SPACING_PERCENT:
                title = f"Step {action.step:,}: {describe_action(action)}. {action.reason}"
                chart.flags.append(Label(place, 100, str(number), title))

    def _steps(self, value_of: Callable[[Interval], float | None]) -> list[XY]:
        """Each row's value, level from its start to its end."""
        known = ((row, value) for row in self._rows if (value := value_of(row)) is not None)
        return [(x, value) for row, value in known for x in (self._start(row), self._end(row))]

    def _start(self, row: Interval) -> float:
        return row.start_time + self._offsets[row.attempt]

    def _end(self, row: Interval) -> float:
        return row.end_time + self._offsets[row.attempt]


def _watts(row: Interval, joules: float | None) -> float | None:
    return None if joules is None else joules / (row.end_time - row.start_time)


def with_share(whole: float) -> Callable[[float], str]:
    return lambda joules: f"{energy_like(joules, whole)}, {percent(joules / whole)}"
