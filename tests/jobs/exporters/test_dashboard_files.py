"""What can be told about the dashboards and their deployment without a Grafana."""

import json
import os
import re
import subprocess
import sys
import zipfile
from itertools import product
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from greentrain_exporters.bundled import NAMES, dashboard_file, load_dashboard, provider_config
from greentrain_exporters.metrics.catalog import METRICS
from tests.jobs.exporters.boards import panels
from tests.jobs.exporters.servers import promtool
from tests.tools import ROOT, need_package

each_dashboard = pytest.mark.parametrize("dashboard", [*map(load_dashboard, NAMES)], ids=NAMES)
PROMETHEUS = ROOT / "exporters/prometheus"


@pytest.fixture(scope="module")
def schemas():
    folder = os.environ.get("GRAFANA_SCHEMA_DIR")
    if not folder:
        pytest.skip("set GRAFANA_SCHEMA_DIR to grafana-foundation-sdk's jsonschema/ folder")
    paths = Path(folder).glob("*.jsonschema.json")
    return {path.name.split(".")[0]: json.loads(path.read_text("utf-8")) for path in paths}


def errors(schema, definition, value):
    validator = Draft7Validator(schema | {"$ref": f"#/definitions/{definition}"})
    return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]


@each_dashboard
def test_it_passes_grafanas_schemas(dashboard, schemas):
    assert errors(schemas["dashboard"], "Dashboard", dashboard) == []
    assert errors(schemas["dashboard"], "Dashboard", dashboard | {"typo": 1})
    units = set(re.findall(r'"const": "(.*?)"', json.dumps(schemas["units"])))
    for panel in panels(dashboard):
        kind, options, config = panel["type"], dict(panel["options"]), panel["fieldConfig"]
        if kind == "trend":  # a time series, but for the field on its x axis
            assert isinstance(options.pop("xField"), str)
            kind = "timeseries"
        schema = schemas[kind]
        assert errors(schema, "Options", options) == []
        changes = [
            item for override in config.get("overrides", ()) for item in override["properties"]
        ]
        if "FieldConfig" in schema["definitions"]:
            custom = config["defaults"].get("custom", {})
            changed = {c["id"][7:]: c["value"] for c in changes if c["id"].startswith("custom.")}
            for value in filter(None, (custom, changed and custom | changed)):
                assert errors(schema, "FieldConfig", value) == []
        unit = config["defaults"]["unit"]
        assert unit in units or unit.startswith("suffix:")
        for target in panel["targets"]:
            assert errors(schemas["prometheus"], "Dataquery", target) == []


@each_dashboard
def test_it_needs_no_edit_to_load(dashboard):
    assert dashboard.get("id") is None and len(dashboard["uid"]) <= 40
    assert "__inputs" not in dashboard
    first, *others = dashboard["templating"]["list"]
    assert (first["name"], first["type"], first["query"]) == (
        "datasource",
        "datasource",
        "prometheus",
    )
    assert first["current"] == {"text": "default", "value": "default"}  # or the first listed wins
    assert "inControlsMenu" not in json.dumps(dashboard)  # where some versions hide a link
    targets = [target for panel in panels(dashboard) for target in panel["targets"]]
    for user in (*others, *panels(dashboard), *targets):
        assert user["datasource"] == {"type": "prometheus", "uid": "${datasource}"}
    assert all(variable["refresh"] == 2 for variable in others)
    used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(dashboard)))
    assert used == {variable["name"] for variable in (first, *others)}


@each_dashboard
def test_panels_are_described_and_laid_out_without_overlap(dashboard):
    for panel in panels(dashboard):
        assert panel["title"] and panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["type"] in ("stat", "timeseries", "trend", "bargauge", "table")
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    cells = [
        cell
        for box in (panel["gridPos"] for panel in dashboard["panels"])
        for cell in product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    assert sorted(cells) == list(product(range(24), range(len(cells) // 24)))


def test_queries_and_rules_name_only_metrics_that_exist():
    known = {metric.name for metric in METRICS}
    for path in (*map(dashboard_file, NAMES), PROMETHEUS / "rules.yml"):
        text = path.read_text("utf-8")
        assert set(re.findall(r"(?<!:)\bgreentrain_\w+", text)) <= known
        assert not re.search(r"\b(increase|rate)\(", text)


@pytest.mark.filterwarnings(
    "ignore:Prefer using dashboardv2"
)  # which Grafana 10 and 11 cannot load
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
def test_the_committed_json_is_what_the_generator_builds():
    need_package("grafana_foundation_sdk")
    from dashboards.generator.build import dashboard_files

    committed = {path.name: path.read_text("utf-8") for path in map(dashboard_file, NAMES)}
    assert committed == dashboard_files(), "run: python -m dashboards.generator"


def test_the_wheel_holds_the_dashboards(tmp_path):
    need_package("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    code = (
        "from greentrain_exporters.bundled import *; print(*map(dashboard_file, NAMES), sep='\\n')"
    )
    found = subprocess.check_output(
        [sys.executable, "-c", code], cwd="site", text=True
    ).splitlines()
    assert [Path(path).is_file() and tmp_path in Path(path).parents for path in found] == [True] * 3


def test_the_compose_file_is_wired_up_and_stays_on_loopback():
    folder = ROOT / "dashboards"
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"]
    mounts = {
        inside: folder / outside
        for service in services.values()
        for outside, inside, *_ in (item.split(":") for item in service.get("volumes", ()))
        if outside.startswith(".")
    }
    listening = {
        name: re.search(r"listen-address=(127\.0\.0\.1:\d+)", str(services[name]["command"]))[1]
        for name in ("prometheus", "pushgateway")
    }
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    config = mounts["/etc/prometheus"] / "prometheus.yml"
    promtool("check", "config", config)
    assert listening["pushgateway"] in config.read_text()
    provisioning = mounts["/etc/grafana/provisioning"]
    [source] = yaml.safe_load((provisioning / "datasources/prometheus.yaml").read_text())[
        "datasources"
    ]
    assert source["url"] == f"http://{listening['prometheus']}"
    inside = "/etc/greentrain/dashboards"
    assert (provisioning / "dashboards/greentrain.yaml").read_text() == provider_config(
        Path(inside)
    )
    assert mounts[inside] == folder / "json"


def test_the_rules_pass_their_tests_and_each_alert_has_one():
    promtool("test", "rules", PROMETHEUS / "rules_test.yml")
    groups = yaml.safe_load((PROMETHEUS / "rules.yml").read_text())["groups"]
    cases = yaml.safe_load((PROMETHEUS / "rules_test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    rules = [rule for group in groups for rule in group["rules"]]
    assert fired == {rule["alert"] for rule in rules if "alert" in rule}
