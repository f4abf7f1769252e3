import json
import os
import socket
import threading
import urllib.error

import pytest

from greentrain.settings import Settings
from greentrain_exporters.metrics.catalog import METRICS
from greentrain_exporters.metrics.exposition import render
from greentrain_exporters.metrics.samples import MetricSample
from greentrain_exporters.scrape import open_exporter
from tests.jobs.exporters.servers import fetch, promtool
from tests.tools import wait_until
from tests.unit.exporters.snapshots import Page, Warnings, snapshot

AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


@pytest.fixture
def serve():
    opened = []

    def start(warn=None, **given):
        settings = Settings.parse({"prometheus": "0", **given})
        opened.append(open_exporter(settings, Warnings() if warn is None else warn))
        server = opened[-1].server
        return opened[-1], server and f"http://{server.address}/metrics"

    yield start
    for exporter in opened:
        exporter.close()


def test_a_scrape_shows_the_newest_snapshot_and_passes_promtool(serve):
    exporter, url = serve()
    assert url.startswith("http://127.0.0.1:")
    assert fetch(url) == ""
    exporter.publish(snapshot())
    exporter.publish(snapshot(step_seconds=3.0))
    page = Page(fetch(url))
    assert page.value("node_step_duration_seconds") == 3.0
    assert promtool("check", "metrics", text=page.text) == ""
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(url + "/other")


def test_a_taken_port_gives_one_warning_and_is_free_after_close(serve):
    first, url = serve()
    port = first.server.address.port
    fetch(url)
    warnings = Warnings()
    second, _ = serve(warnings, prometheus=port)
    for _ in range(3):
        second.publish(snapshot())
    second.close()
    [(_, text)] = warnings
    assert f"127.0.0.1:{port} is taken" in text

    first.close()
    third, url = serve(warnings, prometheus=port)
    third.publish(snapshot(run_id="next"))
    assert len(warnings) == 1
    assert {sample.labels["run_id"] for sample in Page(fetch(url)).samples} == {"next"}


def test_a_client_that_stalls_holds_up_neither_scrapes_nor_the_end(serve):
    exporter, url = serve()
    exporter.publish(snapshot())
    address = ("127.0.0.1", exporter.server.address.port)
    with socket.create_connection(address) as stalled:
        stalled.sendall(b"GET /met")
        assert Page(fetch(url)).value("run_steps") == 40
        exporter.close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_lingering_lasts_until_prometheus_has_the_final_totals(serve):
    exporter, url = serve(prometheus_linger="5min")
    exporter.publish(snapshot(status="completed"))
    closing = threading.Thread(target=exporter.close)
    closing.start()
    wait_until(lambda: exporter._final_page, "the end to begin")
    fetch(url)  # a person looking does not use up the last scrape
    assert Page(fetch(url, headers=AS_PROMETHEUS)).value("run_status", status="completed") == 1
    closing.join()


def test_the_node_is_listed_while_it_runs_and_old_listings_are_swept(serve, tmp_path):
    folder = tmp_path / "targets"
    folder.mkdir()
    dead, foreign = folder / "greentrain-dead@n0.json", folder / "site.json"
    for path in (dead, foreign):
        path.write_text("[]")
        os.utime(path, (0, 0))
    exporter, url = serve(prometheus_sd_dir=str(folder))
    exporter.publish(snapshot(node="../n 0"))
    wait_until(lambda: not dead.exists(), "the sweep")
    [listing] = folder.glob("greentrain-*.json")
    [group] = json.loads(listing.read_text())
    assert f"http://{group['targets'][0]}/metrics" == url
    assert group["labels"] == {"instance": "../n 0", "node": "../n 0", "run_id": "run-1"}
    assert listing.stat().st_mode & 0o044 == 0o044
    exporter.close()
    assert list(folder.iterdir()) == [foreign]


def test_a_port_that_nobody_could_guess_is_said(serve):
    warnings = Warnings()
    _, url = serve(warnings)
    [(_, text)] = warnings
    assert url in text


def test_every_metric_passes_promtool():
    samples = [MetricSample(metric, ("x",) * len(metric.label_names), 1.0) for metric in METRICS]
    assert len({metric.name for metric in METRICS}) == len(METRICS)
    assert promtool("check", "metrics", text=render(samples).decode()) == ""
