"""The manual's pods, each as the first process of namespaces of its own."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from greentrain import load_run
from greentrain.core.units import parse_seconds
from tests.jobs.harness.jobs import snapshots
from tests.tools import ROOT, need_root
from tests.unit.exporters.snapshots import Page

PAGE = (ROOT / "docs/guides/cloud/kubernetes.md").read_text()
JOB, MONITOR, WATCHER = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))
[ENDPOINT] = MONITOR["spec"]["podMetricsEndpoints"]
POD = "exec unshare --pid --net --uts --fork --mount-proc --kill-child"
FETCH = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", sys.argv[2])
sys.stdout.buffer.write(connection.getresponse().read())
"""


def spec(manifest):
    return manifest["spec"]["template"]["spec"]


def container(manifest):
    [only] = spec(manifest)["containers"]
    return only


def variables(manifest):
    return {item["name"]: item["value"] for item in container(manifest)["env"]}


def start(shell, manifest, host, **more):
    """Its volumes are folders of the test's, and its image is this repository."""
    settings = [f"{name}={value}" for name, value in (variables(manifest) | more).items()]
    command = shlex.join(["env", *settings, *container(manifest)["command"]])
    for mount in (*container(JOB)["volumeMounts"], *container(WATCHER)["volumeMounts"]):
        Path(mount["name"]).mkdir(exist_ok=True)
        command = command.replace(mount["mountPath"], str(Path(mount["name"]).resolve()))
    inside = f"ip link set lo up; hostname {host}; cd {ROOT}; exec {command}"
    path = f"{Path(sys.executable).parent}:$PATH"
    return shell(f'PATH="{path}" {POD} sh -ec {shlex.quote(inside)}')


def first_process(pod):
    [first] = psutil.Process(pod.process.pid).children()
    return first.pid


def scrape(pod):
    """At the PodMonitor's port and path, and not at 127.0.0.1, as the pod's address is not."""
    ports = {port["name"]: port["containerPort"] for port in container(JOB)["ports"]}
    enter = ["nsenter", f"--net=/proc/{first_process(pod)}/ns/net", sys.executable, "-Sc", FETCH]
    address = f"127.0.0.2:{ports[ENDPOINT['port']]}"
    return Page(subprocess.check_output([*enter, address, ENDPOINT["path"]]))


def last_scrape(pod):
    """The pod stays until its final figures have been fetched."""
    pages = []
    with suppress(subprocess.CalledProcessError, psutil.Error, ValueError):  # it has gone
        while True:
            pages.append(scrape(pod))
    return pages[-1]


def test_the_manifests_fit_each_other():
    for selecting, selected in ((MONITOR, JOB), (WATCHER, WATCHER)):
        labels = selected["spec"]["template"]["metadata"]["labels"]
        assert selecting["spec"]["selector"]["matchLabels"] == labels
    for pod in (JOB, WATCHER):
        mounted = [mount["name"] for mount in container(pod)["volumeMounts"]]
        assert mounted == [volume["name"] for volume in spec(pod)["volumes"]]
    command = container(JOB)["command"]
    save = parse_seconds(command[command.index("--grace") + 1])
    linger = parse_seconds(variables(JOB)["GREENTRAIN_PROMETHEUS_LINGER"])
    assert linger >= 2 * parse_seconds(ENDPOINT["interval"])
    job, watcher = (spec(pod)["terminationGracePeriodSeconds"] for pod in (JOB, WATCHER))
    assert save + linger < job < watcher


def test_a_preempted_pod_saves_and_the_next_one_resumes_its_run(shell, gpus):
    need_root()
    run_dir = "data/runs/gpt"
    [spent] = JOB["spec"]["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
    watcher = start(shell, WATCHER, "restore")
    watcher.wait_for(lambda: "Watching" in watcher.output, "the watcher")
    capping = {"GREENTRAIN_LEASE_DIR": variables(WATCHER)["GREENTRAIN_LEASE_DIR"]}
    capping |= {"GREENTRAIN_POWER_LIMIT": "400 W", "GREENTRAIN_SCOPE": "gpu"}
    steps = 0

    def has_stepped():
        return any(shot.job and shot.job.steps > steps for shot in snapshots(run_dir))

    for host in ("gpt-x7k2p", "gpt-m4q9d"):
        pod = start(shell, JOB, host, **capping)
        pod.wait_for(has_stepped, "a step")
        pod.wait_for(lambda: max(gpus.caps()) < 350, "a cap")
        pod.wait_for(lambda pod=pod: scrape(pod).value("run_info", user="ml-team"), "metrics")
        assert f"Starting at step {steps}." in pod.output

        os.kill(first_process(pod), signal.SIGTERM)

        pod.wait_for(lambda: load_run(run_dir).status == "interrupted", "the record's end")
        steps = int(re.search(r"Saved step (\d+)", pod.output)[1])
        final = last_scrape(pod)
        assert final.value("run_status", status="interrupted") == 1
        assert final.value("run_steps") == steps
        assert pod.process.wait(60) == spent
        assert gpus.caps() == [350, 350]
    run = load_run(run_dir)
    assert (run.attempts, run.steps) == (2, steps)
    assert final.value("run_it_energy_joules_total") == pytest.approx(run.energy.it_joules)
