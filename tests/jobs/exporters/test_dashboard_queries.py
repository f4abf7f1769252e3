"""Every panel's queries, on a real Prometheus that holds the traps of a real cluster."""

import re

import pytest
from msgspec.structs import replace
from pytest import approx

from greentrain.control.types import Range
from greentrain.core.energy import Energy, Totals
from greentrain.core.units import Amount
from greentrain.ledger.records import BudgetState, Stall
from greentrain.settings import Settings
from greentrain_exporters.bundled import NAMES, load_dashboard
from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.exposition import series_name
from greentrain_exporters.metrics.samples import MetricSample, samples_of
from tests.jobs.exporters import servers
from tests.jobs.exporters.boards import View
from tests.unit.exporters.snapshots import GPU, job_state, snapshot

NOW = 1_790_000_000.0
HOT = replace(
    GPU,
    watts=180.0,
    clock_hertz=0.6e9,
    temperature_celsius=92.0,
    utilization_ratio=0.02,
    throttle_reasons=("hardware_thermal",),
    failed_reads=3,
    filled_joules=7.0,
)


def live_run(when):
    job = job_state(when, samples=320, samples_per_second=32, loss=2.5, eval_loss=2.75)
    forecast = replace(job.forecast, spent=job.forecast.spent | {"grams": Range(1.4, 1.5, 1.7)})
    budgets = (*job.budgets, BudgetState(Amount("grams", 6.0), 0.6))
    other = snapshot("n1", lead=False, time=when, faults={"ledger": 2}, agent_restarts=1)
    return [
        snapshot(time=when, job=replace(job, forecast=forecast, budgets=budgets)),
        replace(other, states=(GPU, HOT, other.states[2])),
    ]


def other_run(run_id, project, when, status):
    totals = Totals.priced(Energy(3600.0), 1.0, 1000.0) + Totals(gpu_seconds=1800.0)
    job = job_state(when, totals=totals, methods=("simulated",) if project else ())
    shot = snapshot(run_id=run_id, name=run_id, time=when, status=status, job=job)
    return replace(shot, header=replace(shot.header, project=project))


def history():
    for when in (NOW - 60, NOW):
        killed_lead = snapshot("gone", time=NOW - 900, job=job_state(NOW - 900, steps=55))
        served = {
            "scrape": live_run(when),
            "second-route": live_run(when),
            "left-by-a-killed-attempt": [killed_lead],
            "gateway": [
                other_run("dead", "llm", NOW - 600, "running"),
                other_run("done", None, NOW - 30, "completed"),
                other_run("last-month", "llm", NOW - 3e6, "completed"),
            ],
        }
        for job, shots in served.items():
            samples = [s for shot in shots for s in samples_of(shot, Settings(total_steps=100))]
            samples += [MetricSample(m.AGENT_MEMORY, ("run-1", "n0"), 4e7)] * (job == "scrape")
            for metric, labels, value in samples:
                yield f'{series_name(metric, labels)[:-1]},job="{job}"}} {value} {when}\n'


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
    assert [row[3] for row in fleet["Runs in this range"] if row[-1] == "GPUs"] == ["stalled"]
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
    table["gpt", "llm", "run-1", "running", "counter", "GPUs"] = 4
    table["dead", "llm", "dead", "silent", "simulated", "GPUs"] = 4
    table["done", "done", "completed", "GPUs"] = 4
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
        "Runs in this range": table,
    }
    check(read(server, "fleet"), expected)
    assert read(server, "fleet", project="llm")["Runs"] == {"Runs": 2}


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
