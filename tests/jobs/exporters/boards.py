"""Does to a dashboard what Grafana would: fills in its variables and runs its queries."""

import math
import re
from dataclasses import dataclass

from greentrain_exporters.bundled import load_dashboard

MIN_STEP_SECONDS = 15
FILLER = "(filler)"  # names a row that each table's transformations drop


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


@dataclass
class View:
    """A time range and a choice of variables."""

    server: object
    start: float
    end: float
    run_id: str = ""
    node: str = ""
    project: str = ".*"
    min_step: float = MIN_STEP_SECONDS

    def fill(self, query):
        seconds = math.ceil(self.end - self.start)
        values = {"__range": f"{seconds}s", "__range_s": seconds, "name": ".*"}
        values |= {"run_id": self.run_id, "node": self.node, "project": self.project}
        return re.sub(r"\$(\w+)", lambda match: _escaped(values[match[1]]), query)

    def run(self, panel, target):
        """The result as Prometheus gives it."""
        query = self.fill(target["expr"])
        if target["instant"]:
            return self.server.api("query", query=query, time=self.end)["result"]
        step = max(self.min_step, math.ceil((self.end - self.start) / panel["maxDataPoints"]))
        start = self.end - (self.end - self.start) // step * step
        reply = self.server.api("query_range", query=query, start=start, end=self.end, step=step)
        return reply["result"]

    def replies(self, panel):
        return [self.run(panel, target) for target in panel["targets"]]

    def read(self, name):
        """What the dashboard shows at the range's end: {panel: {series or cell: value}}."""
        return {panel["title"]: self._shown(panel) for panel in panels(load_dashboard(name))}

    def _shown(self, panel):
        shown = {}
        for target in panel["targets"]:
            for series in self.run(panel, target):
                if FILLER in series["metric"].values():
                    continue
                when, value = series.get("value") or series["values"][-1]
                name = _name(panel, target, series["metric"])
                assert name not in shown, f"{panel['title']} shows {name} twice"
                if when > self.end - 0.01:
                    shown[name] = float(value)
        return shown


def _escaped(value):
    return re.sub(r'[\\"]', r"\\\g<0>", str(value))


def _name(panel, target, labels):
    if panel["type"] != "table":
        return re.sub(r"{{(\w+)}}", lambda match: labels[match[1]], target["legendFormat"])
    options = panel["transformations"][-1]["options"]
    titles, order = options["renameByName"], options["indexByName"]
    row = [labels[label] for label in sorted(order, key=order.get) if label in labels]
    return *row, titles[f"Value #{target['refId']}"]
