"""The dashboards as files."""

from __future__ import annotations

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.generator import fleet, gpus, run


def dashboard_files() -> dict[str, str]:
    built = [module.build().build() for module in (run, gpus, fleet)]
    plain = json.loads(json.dumps(built, cls=JSONEncoder), object_hook=_in_plain_view)
    return {
        f"{item['uid']}.json": json.dumps(item, indent=2, sort_keys=True) + "\n" for item in plain
    }


def _in_plain_view(item: dict[str, object]) -> dict[str, object]:
    """The SDK puts every link and annotation switch into a menu, which some Grafanas hide."""
    if item.get("placement") == "inControlsMenu":
        del item["placement"]
    return item
