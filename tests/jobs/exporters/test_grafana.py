import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from msgspec.structs import replace

from greentrain.cli.main import main
from greentrain.core.io import http
from greentrain.ledger.records import Action
from greentrain.settings import Settings
from greentrain_exporters import annotations, background
from greentrain_exporters.bundled import NAMES, load_dashboard
from tests.jobs.exporters import remotes
from tests.tools import need_package
from tests.unit.exporters.snapshots import Warnings, snapshot

need_package("grafana_api")
UIDS = {f"greentrain-{name}" for name in NAMES}


@pytest.fixture
def grafana(enter, monkeypatch):
    monkeypatch.setenv("GREENTRAIN_GRAFANA_TOKEN", remotes.EDITOR)
    monkeypatch.setattr(background, "CLOSE_SECONDS", 60.0)
    fake = remotes.FakeGrafana()
    fake.url = enter(remotes.serving(fake)) + "/grafana"
    return fake


def dashboards(*arguments):
    return CliRunner().invoke(main, ["dashboards", *arguments])


def refusal(*arguments):
    result = dashboards("push", *arguments)
    assert result.exit_code == 2, result.output
    [line] = result.output.splitlines()
    return line


def test_a_push_is_safe_to_repeat(grafana):
    for _ in range(2):
        result = dashboards("push", grafana.url + "/")
        assert result.exit_code == 0, result.output
        assert f"{grafana.url}/d/greentrain-run\n" in result.output
    assert list(grafana.folders) == ["greentrain"]
    assert grafana.dashboards == {
        f"greentrain-{name}": ("greentrain", load_dashboard(name) | {"id": None}) for name in NAMES
    }


def test_a_push_into_a_nested_folder_with_a_chosen_data_source(grafana, monkeypatch):
    grafana.folders["theirs"] = {"uid": "theirs", "title": "ML team"}
    monkeypatch.setenv("GREENTRAIN_GRAFANA", grafana.url)
    title = "Énergie & carbon, " * 4 + "2027"
    for _ in range(2):
        result = dashboards("push", "--folder", f"ML team/{title}", "--datasource", "Cluster")
        assert result.exit_code == 0, result.output
    _, made = grafana.folders.values()
    assert (made["title"], made["parentUid"]) == (title, "theirs")
    folder, dashboard = grafana.dashboards["greentrain-fleet"]
    assert folder == made["uid"]
    assert dashboard["templating"]["list"][0]["current"]["value"] == "abc123"


def test_a_folder_that_was_renamed_is_used_again(grafana):
    grafana.folders["greentrain"] = {"uid": "greentrain", "title": "Energy"}
    assert dashboards("push", grafana.url).exit_code == 0
    assert {folder for folder, _ in grafana.dashboards.values()} == {"greentrain"}


@pytest.mark.parametrize(
    ("token", "words"),
    [
        ("", "should hold the token"),
        ("two\nlines", "should hold the token"),
        ("glsa_expired", "does not accept the token (401)"),
        (remotes.VIEWER, "Editor role"),
    ],
)
def test_a_bad_token_is_one_message(grafana, monkeypatch, token, words):
    monkeypatch.setenv("GREENTRAIN_GRAFANA_TOKEN", token)
    line = refusal(grafana.url)
    assert words in line and "glsa" not in line
    assert not grafana.dashboards


@pytest.mark.parametrize(
    ("server", "words"),
    [
        (remotes.refusing, "Connection refused"),
        (remotes.stalling, "does not answer in time"),
        (lambda: remotes.always(200, remotes.LOGIN_PAGE), "login page"),
        (lambda: remotes.always(302, "", ("Location", "/login")), "login page"),
        (lambda: remotes.always(200, {"ok": True}), "another service"),
        (lambda: remotes.always(200, []), "another service"),
        (lambda: remotes.always(502, remotes.LOGIN_PAGE), "answers 502."),
        (lambda: remotes.always(500, {"message": "database is locked"}), "database is locked"),
    ],
)
def test_a_server_that_is_no_working_grafana_is_one_message(grafana, monkeypatch, server, words):
    if server is remotes.stalling:
        monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.1)
    with server() as url:
        assert words in refusal(url)


def test_mistakes_in_the_command_name_the_fix(grafana):
    assert "Give Grafana's URL" in refusal()
    assert "base URL" in refusal(grafana.url + "/d/abc/some-dashboard")
    assert "Did you mean 'Cluster'?" in refusal(grafana.url, "--datasource", "clustr")
    assert "It has: Cluster" in refusal(grafana.url, "--datasource", "Logs")


def test_export_writes_what_grafana_imports_and_provisions():
    assert dashboards("export", "a: b").exit_code == 0
    [provider] = yaml.safe_load(Path("a: b/provider.yaml").read_text())["providers"]
    found = Path(provider["options"]["path"]).glob("*.json")
    assert {json.loads(path.read_text())["uid"] for path in found} == UIDS
    assert dashboards("export", "a: b/provider.yaml").exit_code == 2


def annotate(grafana, *shots):
    warnings = Warnings()
    exporter = annotations.open_exporter(Settings.parse({"grafana": grafana.url}), warnings)
    for shot in shots:
        exporter.publish(shot)
    exporter.close()
    assert warnings == []
    return grafana.annotations


def test_the_lead_marks_the_start_each_action_and_the_end_once(grafana):
    assert annotate(grafana, snapshot("n1", lead=False)) == []
    running = snapshot(name="<b>gpt", time=1000.0)
    marks = annotate(grafana, running, running, replace(running, status="budget_exhausted"))
    assert [(mark["time"], *mark["tags"]) for mark in marks] == [
        (990_000, "greentrain", "run:run-1", "start"),
        (995_000, "greentrain", "run:run-1", "power_cap"),
        (1_000_000, "greentrain", "run:run-1", "end"),
    ]
    assert marks[0]["text"] == "&lt;b&gt;gpt started."
    assert "250 W" in marks[1]["text"] and "1.667 Wh" in marks[2]["text"]


def test_routine_moves_of_the_cap_are_thinned_out(grafana):
    moves = [Action(time=1000.0 + 10 * n, step=n, kind="power_cap", reason="") for n in range(40)]
    moves.append(Action(time=1400.0, step=40, kind="precision", reason="", value="bf16"))
    marks = annotate(grafana, *(snapshot(time=1000.0, actions=(move,)) for move in moves))
    assert [mark["time"] / 1000 for mark in marks[1:]] == [1000, 1010, 1020, 1030, 1040, 1340, 1400]
