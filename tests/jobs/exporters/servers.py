"""Debian's Prometheus, Pushgateway and node_exporter, on loopback."""

import json
import re
import signal
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.tools import need_program, wait_until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, data=None, headers=None):
    with _direct.open(urllib.request.Request(url, data, headers or {}), timeout=60) as reply:
        return reply.read().decode()


def answers(url):
    try:
        fetch(url)
    except OSError:
        return False
    return True


def promtool(*arguments, text=None):
    """What promtool printed. It must succeed."""
    command = [need_program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def _server(folder, program, *arguments, ready="/-/ready"):
    """Yields its address and process. It picks its own port, so none can take that first."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / f"{program}.log"
    command = [need_program(program), "--web.listen-address=127.0.0.1:0", *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)

    def listening():
        assert process.poll() is None, log.read_text()
        return re.search(r"(?i)listening on.*address=(127\.0\.0\.1:[1-9]\d*)", log.read_text())

    try:
        address = wait_until(listening, f"{program} to listen")[1]
        wait_until(lambda: answers(f"http://{address}{ready}"), f"{program} to be ready")
        yield address, process
    finally:
        process.kill()
        process.wait()


class Prometheus:
    def __init__(self, address, process):
        self.url = f"http://{address}"
        self._process = process

    @contextmanager
    def missing_scrapes(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def api(self, path, **parameters):
        query = urllib.parse.urlencode(parameters)
        try:
            if path.startswith("query"):
                return json.loads(fetch(f"{self.url}/api/v1/{path}", query.encode()))["data"]
            return json.loads(fetch(f"{self.url}/api/v1/{path}?{query}"))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, expression, at=None):
        """An instant query's result, as (labels, value) pairs."""
        result = self.api("query", query=expression, **({"time": at} if at else {}))["result"]
        return [(item["metric"], float(item["value"][1])) for item in result]

    def value(self, expression, at=None):
        """The value of the one series that matches, or None if none does."""
        result = self.query(expression, at)
        assert len(result) <= 1, result
        return result[0][1] if result else None

    def by(self, label, expression, at=None):
        return {labels[label]: value for labels, value in self.query(expression, at)}


def scrape_job(name, *addresses, sd_dir=None):
    job = {"job_name": name, "honor_labels": True}
    if sd_dir:
        Path(sd_dir).mkdir(parents=True, exist_ok=True)
        return job | {
            "file_sd_configs": [{"files": [f"{sd_dir}/*.json"], "refresh_interval": "1s"}]
        }
    return job | {"static_configs": [{"targets": list(addresses)}]}


@contextmanager
def prometheus(folder, *jobs, interval="250ms", rule_files=()):
    """Its data is in `folder`/data. The first scrape comes some seconds after the start."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "rule_files": [str(path) for path in rule_files],
        "scrape_configs": list(jobs),
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    with _server(folder, "prometheus", *flags, "--storage.tsdb.retention.time=100y") as started:
        yield Prometheus(*started)


def back_filled(folder, text):
    """A Prometheus that holds this OpenMetrics text, and scrapes nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "history").write_text(text, encoding="utf-8")
    promtool("tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data")
    return prometheus(folder)


@contextmanager
def pushgateway(folder):
    with _server(folder, "prometheus-pushgateway", "--persistence.file=") as (address, _):
        yield address


@contextmanager
def node_exporter(folder, textfile_dir):
    flags = (
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={textfile_dir}",
    )
    with _server(folder, "prometheus-node-exporter", *flags, ready="/metrics") as (address, _):
        yield address
