"""The dashboards that ship with greentrain."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

NAMES = ("run", "gpus", "fleet")


def dashboard_file(name: str) -> Path:
    """From the wheel, or from the source tree of an editable install."""
    here = Path(__file__).resolve().parent
    packaged = here / "dashboards" / f"greentrain-{name}.json"
    return packaged if packaged.exists() else here.parents[1] / "dashboards/json" / packaged.name


def load_dashboard(name: str, datasource: dict[str, Any] | None = None) -> dict[str, Any]:
    """`datasource` is the one to select at first, instead of the default, as Grafana lists it."""
    dashboard: dict[str, Any] = json.loads(dashboard_file(name).read_bytes())
    for variable in dashboard["templating"]["list"]:
        if datasource and variable["type"] == "datasource":
            variable["current"] = {"text": datasource["name"], "value": datasource["uid"]}
    return dashboard


def provider_config(folder: Path) -> str:
    """A file for Grafana's provisioning/dashboards/ that loads the JSON files in `folder`."""
    return (
        "apiVersion: 1\n"
        "providers:\n"
        "  - name: greentrain\n"
        "    folder: greentrain\n"
        "    type: file\n"
        "    options:\n"
        f"      path: {json.dumps(str(folder).replace('$', '$$'), ensure_ascii=False)}\n"
    )
