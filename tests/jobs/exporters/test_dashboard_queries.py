"""Every panel, from its queries on a real Prometheus to what Grafana's own code makes of them."""

import json
import re

import pytest
from pytest import approx

from greentrain.ledger.records import Stall
from greentrain.settings import Settings
from greentrain_exporters.bundled import NAMES, load_dashboard
from greentrain_exporters.metrics.exposition import series_name
from greentrain_exporters.metrics.samples import samples_of
from tests.jobs.exporters import front_end, servers
from tests.jobs.exporters.boards import View, panels
from tests.jobs.exporters.cluster import LATER, NOW, history
from tests.jobs.exporters.panel_checks import faults, table_rows, with_gaps
from tests.unit.exporters.snapshots import job_state, snapshot


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.back_filled(
        tmp_path_factory.mktemp("boards"), "".join(history()) + "# EOF\n"
    ) as up:
        yield up


def read(server, name, run_id="run-1", **choices):
    return View(server, NOW - 3600, NOW, run_id, "n1", **choices).read(name)


def check(shown, expected):
    """Each panel must be expected. A plain number stands for a panel's one series."""
    assert shown.keys() == expected.keys()
    for title, values in expected.items():
        if not isinstance(values, dict):
            [name] = shown[title]
            values = {name: values}
        assert shown[title] == approx(values, rel=1e-9), title


def spread(low, mean, high):
    return {"Lowest": low, "Mean": mean, "Highest": high}


def test_the_run_dashboard(server):
    losses = {"Training": 2.5, "Held-out": 2.75}
    expected = {
        "Status": {"running": 1},
        "Budget used": 0.3,
        "Forecast": 0.75,
        "Work done": 0.4,
        "Time left": 15,
        "Facility energy": 6000 / 3600,
        "Carbon": 0.0006,
        "Energy figures": {"gpu: counter": 1, "host: estimated": 1},
        "Budget burn-down": {"Energy budget left": 0.7, "Carbon budget left": 0.9, "Work left": 0.6}
        | {"At worst": 0.15, "Forecast left at the end": 0.25, "At best": 0.3},
        "Power against cap": {
            "GPUs": 900,
            "Cap": 1000,
            "Cap as found": 1600,
            "GPUs and hosts": 1160,
        },
        "Energy per token or sample": {"Token": 0.15},
        "Throughput": {"Tokens": 4000},
        "Loss against energy (kWh)": losses | {"Facility energy": 6000 / 3.6e6},
        "Loss against carbon (kg CO₂e)": losses | {"Carbon": 0.0006},
        "Loss over time": losses,
        "MFU": 0.4,
        "Energy per step": 150,
        "Time per step": 0.25,
        "Steps": {"Done": 40, "Planned": 100},
        "Energy so far": {"Facility": 6000 / 3600, "GPUs": 4000 / 3600, "Hosts": 1000 / 3600},
        "Carbon so far": {"Emitted": 0.0006, "Forecast for all the work": 0.0015, "Budget": 0.006},
        "Grid intensity": 360,
        "Actions taken": {
            ("power_cap", "Times"): 1,
            ("power_cap", "Last at step"): 20,
            ("power_cap", "When"): (NOW - 5) * 1000,
        },
        "Cap or clock ceiling": {"power_cap": 0.625},
        "Precision": {"bf16": 1},
        "Silent nodes": 0,
        "Warnings": 2,
        "Failed sensor reads": 3,
        "Energy filled in": 7,
        "Agent restarts": 1,
        "Largest agent": 4e7,
    }
    check(read(server, "run"), expected)


def test_a_job_without_tokens_is_shown_in_samples(tmp_path):
    job = job_state(NOW, tokens=0, tokens_per_second=None, samples=320, samples_per_second=32)
    samples = samples_of(snapshot(time=NOW, job=job), Settings())
    lines = (f"{series_name(metric, labels)} {value} {NOW}\n" for metric, labels, value in samples)
    with servers.back_filled(tmp_path, "".join(lines) + "# EOF\n") as server:
        shown = read(server, "run")
    assert shown["Throughput"] == {"Samples": 32}
    assert shown["Energy per token or sample"] == {"Sample": 150 / 8}


def test_a_stalled_run_is_shown_as_that_and_still_counts_as_running(tmp_path):
    job = job_state(NOW, stall=Stall(time=NOW - 40, start=NOW - 100, step=40))
    samples = samples_of(snapshot(time=NOW, job=job), Settings())
    lines = (f"{series_name(metric, labels)} {value} {NOW}\n" for metric, labels, value in samples)
    with servers.back_filled(tmp_path, "".join(lines) + "# EOF\n") as server:
        run, fleet = read(server, "run"), read(server, "fleet")
    assert run["Status"] == {"stalled": 1}
    assert [row[4] for row in fleet["Runs in this range"] if row[-1] == "GPUs"] == ["stalled"]
    assert fleet["Running"] == {"Running": 1}


def test_the_gpus_dashboard(server):
    def ranked(odd, usual):
        return {"n1 / 1": odd} | dict.fromkeys(("n0 / 0", "n0 / 1", "n1 / 0"), usual)

    columns = ("Off median (%)", "Power (W)", "Cap (W)", "Clock (MHz)", "Heat (°C)", "Busy (%)")
    rows = dict.fromkeys((("n0", "0"), ("n0", "1"), ("n1", "0")), (0, 240, 250, 1200, 60, 90))
    rows["n1", "1"] = (50, 180, 250, 600, 92, 2)
    expected = {
        "GPUs reporting": 4,
        "GPU power": 900,
        "Idle": 1,
        "Slowed by heat": 1,
        "At their cap": 3,
        "Silent nodes": 0,
        "Slowest clocks": ranked(0.6e9, 1.2e9),
        "Hottest": ranked(92, 60),
        "Least busy": ranked(0.02, 0.9),
        "Most power": ranked(180, 240),
        "Clock": spread(0.6e9, 1.05e9, 1.2e9),
        "Temperature": spread(60, 68, 92),
        "Utilisation": spread(0.02, 0.68, 0.9),
        "Power per GPU": spread(180, 225, 240),
        "Every GPU": {
            (node, gpu, f"GPU-{node}-{gpu}", column): value
            for (node, gpu), values in rows.items()
            for column, value in [*zip(columns, values, strict=True), ("Energy (kWh)", 1 / 3600)]
        },
        "Clock of each GPU": {"GPU 0": 1.2e9, "GPU 1": 0.6e9},
        "Temperature of each GPU": {"GPU 0": 60, "GPU 1": 92},
        "Power of each GPU": {"GPU 0": 240, "GPU 1": 180, "Cap": 250},
        "Energy of each GPU": {"GPU 0": 1000 / 3600, "GPU 1": 1000 / 3600},
    }
    shown = read(server, "gpus")
    check(shown, expected)
    for title in ("Slowest clocks", "Hottest", "Least busy"):
        assert next(iter(shown[title])) == "n1 / 1"


def test_the_fleet_dashboard(server):
    columns = ("Work done (%)", "Budget used (%)", "Energy (kWh)", "CO₂e (kg)", "Last heard")
    rows = {
        "run-1": (40, 30, 6 / 3600, 0.0006, NOW * 1000),
        "dead": (40, 30, 0.001, 0.001, (NOW - 600) * 1000),
        "done": (40, 30, 0.001, 0.001, (NOW - 30) * 1000),
    }
    table = {
        (run, column): value
        for run, values in rows.items()
        for column, value in zip(columns, values, strict=True)
    }
    table["gpt", "llm", "user-1", "run-1", "running", "counter", "GPUs"] = 4
    table["dead", "llm", "user-2", "dead", "silent", "simulated", "GPUs"] = 4
    table["done", "user-2", "done", "completed", "GPUs"] = 4
    expected = {
        "Running": 1,
        "GPUs in use": 4,
        "IT power": 1160,
        "Runs": 3,
        "Facility energy": 6000 / 3600 + 2,
        "Carbon": 0.0026,
        "GPU-hours": 1 + 40 / 3600,
        "Simulated runs": 1,
        "Energy by project": {"llm": 6000 / 3600 + 1, "(no project)": 1},
        "Carbon by project": {"llm": 0.0016, "(no project)": 0.001},
        "IT power by project": {"llm": 1160},
        "Energy by user": {"user-1": 6000 / 3600, "user-2": 2},
        "Carbon by user": {"user-1": 0.0006, "user-2": 0.002},
        "Energy by account": {"csc123": 6000 / 3600, "(no account)": 2},
        "Runs in this range": table,
        "Allowance used": {"/lab/llm: 100 kWh": 0.5}
        | {"/lab/vision: 40 kg CO2e": 0.95, "/lab/vision: 2000 GPU-hours": 0.95},
    }
    shown = read(server, "fleet")
    del shown["Allowances"], shown["Runs on an allowance"]  # checked below, as Grafana shows them
    check(shown, expected)
    of_project = read(server, "fleet", project="llm")
    assert of_project["Runs"] == {"Runs": 2}
    assert {cell[0] for cell in of_project["Allowances"]} == {"/lab/llm"}


@pytest.mark.parametrize(("run_id", "status"), [("dead", "silent"), ("done", "completed")])
def test_a_run_that_is_over_shows_its_totals_and_nothing_live(server, run_id, status):
    run, gpus = read(server, "run", run_id), read(server, "gpus", run_id)
    assert run["Status"] == {status: 1}
    assert run["Facility energy"] == {"Facility energy": 1}
    for title in ("Power against cap", "Forecast", "Throughput", "Cap or clock ceiling"):
        assert run[title] == {}
    assert {title: shown for title, shown in gpus.items() if shown} == {
        "GPUs reporting": {"GPUs reporting": 0}
    }


def test_variables_and_action_marks_find_their_values(server):
    view = View(server, NOW - 3600, NOW, "run-1", project="llm")
    found = {}
    for name in NAMES:
        for variable in load_dashboard(name)["templating"]["list"][1:]:
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            found[variable["name"]] = server.api(
                f"label/{label}/values", **{"match[]": view.fill(selector)}
            )
    assert found == {
        "project": ["llm"],
        "name": ["dead", "gpt", "last-month"],
        "run_id": ["dead", "last-month", "run-1"],
        "node": ["gone", "n0", "n1"],
    }
    [marks] = [item for item in load_dashboard("run")["annotations"]["list"] if "expr" in item]
    assert server.by("kind", view.fill(marks["expr"]), NOW) == {"power_cap": (NOW - 5) * 1000}


PANELS = {panel["title"]: panel for name in NAMES for panel in panels(load_dashboard(name))}


@pytest.fixture(scope="module")
def views(server):
    """One that has data for every panel, and one of a time before all data."""
    return View(server, NOW - 3600, NOW, "run-1", "n1"), View(server, 0, 3600, "run-1", "n1")


@pytest.fixture(scope="module")
def displayed(server, views):
    """{title: what it shows}, for NOW and for LATER."""
    both = views[0], View(server, NOW - 3600, LATER, "run-1", "n1")
    cases = [(panel, view.replies(panel)) for view in both for panel in PANELS.values()]
    shown = iter(front_end.display(cases))
    return [{title: next(shown) for title in PANELS} for _ in both]


def test_every_panel_displays_whichever_of_its_queries_find_nothing(views):
    every = [panel for name in NAMES for panel in panels(load_dashboard(name))]
    cases = [(panel, replies) for panel in every for replies in with_gaps(panel, *views)]
    assert len(cases) > 2 * len(every)
    assert faults(cases) == set()


def test_those_checks_find_a_broken_panel(views):
    breaks = {
        ("Every GPU", "merges in quadratic time"): (r" or absent\(filler.*?}\)", ""),
        ("Actions taken", "shows (filler)"): ('"exclude"', '"include"'),
        ("Runs in this range", "has a broken link"): (r"fields\.Run", "fields.run_id"),
        ("Allowances", "loses or adds cells"): ('"Value #B", ', ""),
        ("Loss against energy (kWh)", "has an x that does not rise"): ('"groupBy"', '"noop"'),
        ("Power against cap", "has an unknown unit"): ('"watt"', '"watts"'),
        ("Steps", "styles a field that it lacks"): (r'\["Planned"\]', '["Plan"]'),
        ("Hottest", "shows ${"): (r"labels\.node", "labels.host"),
    }
    broken = [
        json.loads(re.sub(*change, json.dumps(PANELS[title])))
        for (title, _), change in breaks.items()
    ]
    cases = [(panel, replies) for panel in broken for replies in with_gaps(panel, *views)]
    assert faults(cases) >= breaks.keys()


def test_numbers_get_their_units_and_colours(displayed):
    green, orange, red, text = "#73BF69", "#FF9830", "#F2495C", "#ccccdc"
    expected = {
        "Status": ("running", "1", green),
        "Budget used": ("Budget used", "30.0%", green),
        "Carbon by user": ("user-2", "0.00200 kg CO₂e", orange),
        "IT power": ("IT power", "1.16 kW", text),
        "Hottest": ("n1 / 1", "92 °C", red),
        "Slowest clocks": ("n1 / 1", "600 MHz", "#5794F2"),
    }
    first = {title: displayed[0][title]["reduced"][0] for title in expected}
    assert {key: (it["title"], it["text"], it["color"]) for key, it in first.items()} == expected
    [gpus] = displayed[0]["Every GPU"]["frames"]
    [heat] = [column for column in gpus if column["name"] == "Heat (°C)"]
    assert dict(zip(heat["texts"], heat["colors"], strict=True)) == {
        "60": "#00000000",
        "92": "#f2495c66",
    }


def test_loss_is_drawn_against_energy_that_has_stood_still_and_fallen(displayed):
    [frame] = displayed[1]["Loss against energy (kWh)"]["frames"]
    assert {column["name"]: column["values"] for column in frame} == {
        "Facility energy": approx([0.001, 6000 / 3.6e6]),
        "Training": [2.25, 2.5],
        "Held-out": [None, 2.75],
    }


def test_an_allowance_counts_once_by_its_newest_report(displayed):
    """Not by last month's, nor by one from before its budget was raised, nor as a sum."""
    # A tenth went in the 10 minutes since the oldest report, which is also all of the last day.
    runs_out = ["2026-09-21 15:03:20", "2026-09-26 14:13:20"]
    assert table_rows(displayed[0]["Allowances"]) == [
        ["/lab/llm", "100 kWh", "2026-09", "50", "10", "40", *runs_out, "0"],
        ["/lab/vision", "2000 GPU-hours", "", "95", "10", "0", "", "", "1"],
        ["/lab/vision", "40 kg CO2e", "", "95", "10", "0", "", "", "1"],
    ]


def test_the_runs_on_an_allowance_and_the_one_that_cannot_reach_it(displayed):
    now, later = (table_rows(shown["Runs on an allowance"]) for shown in displayed)
    assert now == [
        ["/lab/llm", "dead", "user-2", "dead", "silent", "0.500", "0.00100", ""],
        ["/lab/llm", "gpt", "user-1", "run-1", "running", "0.0111", "0.00167", ""],
        ["/lab/vision", "done", "user-2", "done", "completed", "0.500", "0.00100", ""],
    ]
    assert [row[-1] for row in later] == ["", "6", ""]
