"""Real jobs, seen through a real Prometheus, against their own reports."""

import os
import signal
import time
from pathlib import Path

import pytest
from pytest import approx

from greentrain import Monitor, SettingError, load_run
from greentrain.ledger.reader import read_run
from greentrain_exporters.metrics.catalog import METRICS
from greentrain_exporters.metrics.exposition import render
from greentrain_exporters.metrics.samples import samples_of
from tests.jobs.exporters import remotes, servers
from tests.jobs.exporters.boards import View
from tests.jobs.exporters.servers import fetch, promtool, scrape_job
from tests.jobs.harness.jobs import busy_gpus, snapshots
from tests.tools import ROOT, greentrain, need_package, wait_until
from tests.unit.exporters.snapshots import Page

ROUTES = ("scrape", "greentrain", "textfile")  # a push names its own job
LIVE = "|".join(metric.name for metric in METRICS if metric.live)


@pytest.fixture
def routes(tmp_path, enter):
    """One Prometheus that is fed by all three routes, and the settings that use them."""
    textfiles, targets = tmp_path / "textfiles", tmp_path / "targets"
    textfiles.mkdir()
    gateway = enter(servers.pushgateway(tmp_path / "gateway"))
    node_exporter = enter(servers.node_exporter(tmp_path / "node_exporter", textfiles))
    jobs = (
        scrape_job("scrape", sd_dir=targets),
        scrape_job("push", gateway),
        scrape_job("textfile", node_exporter),
    )
    rules = [ROOT / "exporters/prometheus/rules.yml"]
    server = enter(
        servers.prometheus(tmp_path / "prometheus", *jobs, interval="2s", rule_files=rules)
    )
    return server, {
        "prometheus": "127.0.0.1:0",
        "prometheus_sd_dir": str(targets),
        "prometheus_linger": "60s",
        "pushgateway": gateway,
        "textfile_dir": str(textfiles),
    }


def on_nodes(*names):
    return {
        "ranks": len(names),
        "rank_env": dict(enumerate({"GREENTRAIN_NODE_NAME": n} for n in names)),
    }


def wait_until_scraped(job, server, attempt, nodes):
    """Until every route has shown this attempt running, on all its nodes."""
    began = f"greentrain_run_attempt == {attempt}"
    running = f"count by (job) (greentrain_node_running == 1) == {nodes} and on (job) {began}"
    job.wait_for(lambda: set(server.by("job", running)) == set(ROUTES), "scrapes")


def unheard_joules(run_dir):
    """What the lead missed or guessed of the other nodes. It is zero unless the machine stalls."""
    *earlier, last = (
        item.lead.job.attempt_energy.it_joules - sum(node.energy.it_joules for node in item.nodes)
        for item in read_run(run_dir)
    )
    return abs(last) + sum(max(0.0, excess) for excess in earlier)  # a resume makes up a shortfall


def assert_agrees(server, route, report, slack_joules=0.0):
    def last(name, by="run_id"):
        selector = f'greentrain_{name}{{run_id="{report.run_id}", job="{route}"}}'
        return server.by(by, f"max by ({by}) (last_over_time({selector}[1h]))")

    energy, close = report.energy, 1e-5 + slack_joules / report.energy.host_joules
    for name, expected in {
        "run_gpu_energy_joules_total": energy.gpu_joules,
        "run_host_energy_joules_total": energy.host_joules,
        "run_it_energy_joules_total": energy.it_joules,
        "run_facility_energy_joules_total": energy.facility_joules,
        "run_emissions_grams_total": report.emissions.operational_grams,
        "budget_spent_joules_total": report.budgets[0].spent,
        "run_tokens": report.tokens,
    }.items():
        assert last(name) == {report.run_id: approx(expected, rel=close + 1e-4)}, (route, name)
    assert last("run_steps") == {report.run_id: report.steps}
    assert last("run_attempt") == {report.run_id: report.attempts}
    # Each node has one GPU. Simulated ones are named by rank, so two nodes can share a name.
    gpus = {device.node: device.joules for device in report.devices}
    assert last("gpu_energy_joules_total", "node") == approx(gpus, abs=0.1)
    assert set(last("gpu_energy_joules_total", "uuid")) == {item.uuid for item in report.devices}
    nodes = {node.name: node.gpu_joules for node in report.nodes}
    assert last("node_gpu_energy_joules_total", "node") == approx(nodes, abs=0.1)
    assert (
        server.query(f'resets({{__name__=~"greentrain_gpu_energy.*", job="{route}"}}[1h]) > 0')
        == []
    )


def test_every_route_gives_the_reports_totals_after_a_kill_a_resume_and_missed_scrapes(
    routes, start_job, tmp_path, enter, monkeypatch
):
    need_package("grafana_api")
    server, settings = routes
    grafana = remotes.FakeGrafana()
    monkeypatch.setenv("GREENTRAIN_GRAFANA_TOKEN", remotes.EDITOR)
    settings |= {"grafana": enter(remotes.serving(grafana)) + "/grafana", "budget": "1 kWh"}
    settings |= {"sensors": "simulated:a100@20ms", "pue": 1.25, "intensity": 400, "project": "llm"}
    assert greentrain("allowance", "create", tmp_path / "lab", "--budget", "1 MWh").returncode == 0
    settings |= {"allowance": str(tmp_path / "lab"), "user": "user-1"}

    job = start_job(**on_nodes("a", "b"), **settings)
    wait_until_scraped(job, server, attempt=1, nodes=2)
    job.wait_for(lambda: server.value("run:greentrain_it_power_watts:max"), "a recorded rule")
    for target in server.api("targets")["activeTargets"]:
        if target["labels"]["job"] == "scrape":
            page = Page(fetch(target["scrapeUrl"]))
            assert promtool("check", "metrics", text=page.text) == ""
            assert page.value("agent_resident_memory_bytes") > 1e6
    job.signal_ranks(signal.SIGKILL)
    job.wait()

    job = start_job(**on_nodes("c", "b"), **settings)  # another lead, and a node that is new
    wait_until_scraped(job, server, attempt=2, nodes=2)
    with server.missing_scrapes():
        job.wait_for_step(job.steps + 250)
    job.finish()

    report = load_run(job.run_dir)
    assert (report.attempts, report.status, len(report.devices)) == (2, "completed", 3)
    done = 'last_over_time(greentrain_run_status{status="completed"}[1h]) == 1'
    wait_until(lambda: set(server.by("job", done)) == set(ROUTES), "the last totals")
    wait_until(lambda: not server.query(f'{{__name__=~"{LIVE}"}}'), "live series to go")
    slack = unheard_joules(job.run_dir)
    for route in ROUTES:
        assert_agrees(server, route, report, slack)
    assert server.value("node_textfile_scrape_error") == 0
    assert not list(Path(settings["prometheus_sd_dir"]).iterdir())
    assert [mark["tags"][2] for mark in grafana.annotations] == ["start", "end"] * 2

    exported = greentrain("export", "openmetrics", job.run_dir)
    offline = enter(servers.back_filled(tmp_path / "offline", exported.stdout))
    assert_agrees(offline, "", report)

    for source in (server, offline):  # the first holds everything three times
        view = View(source, time.time() - 3600, time.time(), report.run_id, "b")
        run, fleet = view.read("run"), view.read("fleet")
        watt_hours = approx(report.energy.facility_joules / 3600, rel=1e-4, abs=slack / 2000)
        assert run["Status"] == {"completed": 1}
        assert run["Facility energy"] == {"Facility energy": watt_hours}
        assert "gpu: simulated" in run["Energy figures"]
        assert run["Power against cap"] == {}
        assert fleet["Energy by project"] == {"llm": watt_hours}
        assert fleet["Energy by user"] == {"user-1": watt_hours}
        assert fleet["Runs on an allowance"][report.run_id, "Energy (kWh)"] * 1000 == watt_hours
        used_percent = fleet["Allowances"][settings["allowance"], "1 MWh", "Used (%)"]
        assert 0 < used_percent < 1
        assert (fleet["Running"], fleet["Simulated runs"]) == (
            {"Running": 0},
            {"Simulated runs": 1},
        )


def test_a_job_killed_with_its_agent_stops_looking_alive(routes, start_job):
    server, settings = routes
    job = start_job(sensors="simulated:a100@20ms", node_name="a", **settings)
    wait_until_scraped(job, server, attempt=1, nodes=1)
    [last] = snapshots(job.run_dir)

    def shown(seconds_later):
        end = time.time() + seconds_later
        return View(server, end - 3600, end, last.header.run_id, "a").read("run")

    job.wait_for(lambda: shown(0)["Power against cap"].get("GPUs"), "power")
    assert shown(0)["Status"] == {"running": 1}
    job.signal_ranks(signal.SIGSTOP)  # or one would outlive the other long enough to react
    os.kill(last.pid, signal.SIGKILL)
    job.kill()
    # The gateway and the textfile still say that it runs, and Prometheus looks back five minutes.
    assert server.query('greentrain_node_running{job="greentrain"} == 1', at=time.time() + 130)
    later = shown(130)
    assert later["Status"] == {"silent": 1}
    assert later["Power against cap"] == {}


@pytest.mark.parametrize("hardware", ["nvml", "simulated"])
def test_caps_that_were_put_back_do_not_look_left_behind(hardware, start_job, tmp_path):
    source = (
        {"gpus": busy_gpus(tmp_path)} if hardware == "nvml" else {"sensors": "simulated:a100@20ms"}
    )
    job = start_job(
        total_steps=10**6,
        budget="1 kWh",
        on_exhausted="warn",
        textfile_dir="metrics",
        prometheus_linger="60s",
        node_name="a",
        **source,
    )

    def value(name):
        pages = [Page(path.read_bytes()) for path in Path("metrics").glob("*@a.prom")]
        return pages[0].value(name) if pages else None

    job.wait_for(lambda: value("node_lowered_gpus"), "a cap")
    job.signal_ranks(signal.SIGKILL)
    job.wait()
    assert (value("node_running"), value("node_lowered_gpus")) == (0, 0)


def test_a_taken_port_a_stalled_gateway_and_a_bad_token_cost_one_message_each(
    start_job, enter, monkeypatch
):
    need_package("grafana_api")
    monkeypatch.setenv("GREENTRAIN_GRAFANA_TOKEN", "glsa_expired")
    taken = enter(remotes.stalling())
    job = start_job(
        sensors="simulated:a100@20ms",
        prometheus=taken,
        pushgateway=enter(remotes.stalling()).replace("//", "//user:secret@"),
        grafana=enter(remotes.serving(remotes.FakeGrafana())) + "/grafana",
    )
    job.wait_for(lambda: "token" in job.output, "a warning")
    job.wait_for_step(job.steps + 20)
    job.finish()
    for words in ("is taken", "does not answer in time", "does not accept the token"):
        assert job.output.count(words) == 1, job.output
    assert load_run(job.run_dir).status == "completed"
    written = job.output + "".join(path.read_text() for path in job.run_dir.glob("*/*"))
    assert "secret" not in written and "glsa_expired" not in written
    assert "Traceback" not in written


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"textfile_dir": "file/below"}, "textfile_dir: cannot write"),
        ({"prometheus_sd_dir": "targets"}, "needs prometheus too"),
        ({"grafana": "http://127.0.0.1:3000"}, "GREENTRAIN_GRAFANA_TOKEN|pip install"),
    ],
)
def test_an_export_that_cannot_work_fails_before_the_first_step(settings, words):
    Path("file").touch()
    with pytest.raises(SettingError, match=words), Monitor(run_dir="run", **settings):
        pytest.fail("training began")


def test_a_runs_last_report_of_its_allowance_has_its_slice_returned(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENTRAIN_SENSORS", "simulated:a100@20ms")
    greentrain("allowance", "create", tmp_path / "lab", "--budget", "1 kWh")
    with Monitor(allowance=tmp_path / "lab") as monitor:
        for _ in range(20):
            monitor.step()

    page = Page(render(samples_of(snapshots(monitor.run_dir)[0], monitor.settings)))
    assert page.value("allowance_reserved_ratio") == 0
    used = load_run(monitor.run_dir).energy.facility_joules / 3.6e6
    assert page.value("allowance_used_ratio") == approx(used, rel=0.01)
