import json
import os
import subprocess
import sys
import time
from itertools import pairwise

import pytest

from greentrain.doctor.findings import _package_advice
from greentrain.doctor.harness import Harness
from greentrain.doctor.sensor_checks import trace_all
from greentrain.hardware.sensor import Sensor
from greentrain.settings import Settings
from tests.jobs.hardware.remote import child_env
from tests.standins import doctored, machines
from tests.tools import greentrain, need_package


def doctor(*arguments, env=None, status=0):
    result = greentrain("doctor", "--json", *arguments, env=env)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def test_it_tells_which_gpu_is_which_and_writes_nothing(machine):
    node = machine(machines.frontier).node
    variables = {"ROCR_VISIBLE_DEVICES": "5,4", "SLURM_JOB_ACCOUNT": "secret"}
    found = doctor(env=node.env | variables | {"GREENTRAIN_BUDGET": "1 kWh"})
    assert [(gpu["tool_indices"], gpu["framework_indices"]) for gpu in found["gpus"]] == [
        ([0, 1], []), ([2, 3], []), ([4, 5], [0, 1]), ([6, 7], [])
    ]  # fmt: skip
    assert [item["meter"]["id"] for item in found["meters"]] == ["0000:d1:00", "host"]
    assert {s["name"]: s["status"] for s in found["sources"]}["cray"] == "ok"
    assert "secret" not in str(found)
    assert (node.writes, found["lever"]) == (0, None)


def test_the_table_shows_names_as_they_are_and_a_probe_changes_nothing(machine):
    node = machine(machines.plain, gpus=1, name="[bold]A100[/red]").node
    text = greentrain("doctor", "--probe", env=node.env | {"COLUMNS": "120"}).stdout
    assert "[bold]A100[/red] at 0000:17:00" in text
    assert "GPU power caps can be set (nvml), from 100 W to 350 W." in text
    assert node.caps() == [350]


def test_it_says_how_to_get_what_is_missing(machine):
    sysfs = machine(machines.polaris)
    found = doctor(env=sysfs.node.env | {"LD_LIBRARY_PATH": ""})
    if found["sources"][0]["status"] != "ok":  # it is on a machine with a real driver
        assert "LD_LIBRARY_PATH" in found["advice"][0]
    assert greentrain("doctor", "--sensors", "nvlm").returncode == 2


def test_it_points_out_a_codecarbon_that_transformers_would_start():
    old, tracker = {"transformers": "4.57.6"}, {"codecarbon": "3.3.3"}
    assert "pip uninstall codecarbon" in _package_advice(old | tracker)[0]
    assert not any(map(_package_advice, (old, tracker, tracker | {"transformers": "5.0.0"})))


def test_torchs_numbers_are_not_guessed_among_unlike_cards(machine):
    env = machine(machines.workstation).node.env
    for order, numbers in (("FASTEST_FIRST", [[], []]), ("PCI_BUS_ID", [[0], [1]])):
        found = doctor(env=env | {"CUDA_DEVICE_ORDER": order})
        assert [gpu["framework_indices"] for gpu in found["gpus"]] == numbers


def test_the_json_is_whole_although_amdsmi_prints_its_failure(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamd_smi.so").write_text("not a library")
    found = doctor("--sensors", "amdsmi", env={"ROCM_HOME": str(tmp_path)})
    assert "cannot be imported" in found["sources"][0]["detail"]


CHECKS = """
import json, sys
from contextlib import contextmanager
from functools import partial
import msgspec
from greentrain.doctor.sensor_checks import check_device
from greentrain.hardware import discovery
from greentrain.hardware.interface import DeviceRef
from tests.standins import StandInNode

node, gpus = StandInNode.attach(), discovery.distinct_gpus(discovery.survey(["nvml"]))

@contextmanager
def load(index):
    node.set_load(index, 330)
    yield
    node.set_load(index, 50)

node.configure(None, low=50, high=50, has_counter=False)
ref = DeviceRef("cuda", node.uuids[1][4:])
checks = [list(check_device("cuda:0", ref, partial(load, i), gpus, 0.2)) for i in (1, 0)]
print(msgspec.json.encode(checks).decode())
"""


def test_a_device_matched_to_the_wrong_meter_fails_its_check(machine, tmp_path):
    node = machine(machines.plain, gpus=2).node
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$2" = 0000:27:00.0 ] && echo 328.51 W\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = child_env() | node.env | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    right, wrong = json.loads(subprocess.check_output([sys.executable, "-c", CHECKS], env=env))
    assert [check["passed"] for check in right] == [True, True, True]
    assert [check["passed"] for check in wrong] == [False, True, False]
    timing = right[1]["figures"]
    assert 0 < timing["power_cpu_seconds"] <= timing["power_call_seconds"] + 1e-3
    assert right[2]["figures"]["tool_watts"] == 328.51


def test_measure_fails_a_counter_that_disagrees_with_power(machine):
    node = machine(machines.plain, gpus=1).node
    node.configure(0, counter_scale=0.01)
    env = node.env | {"CUDA_VISIBLE_DEVICES": ""}
    checks = doctor("--measure", "--seconds", 1, env=env, status=1)["checks"]
    assert [check["passed"] for check in checks] == [None, None, True, False]
    assert node.writes == 0


def test_a_meter_is_polled_no_faster_than_nvml_answers():
    sensor, times = Sensor("GPU-1", "", "gpu", "nvml"), []
    sensor.read_watts = lambda: times.append(time.monotonic()) or 300.0
    assert trace_all([sensor], 0.3)[0].watts == pytest.approx(300)
    assert min(later - earlier for earlier, later in pairwise(times)) >= 0.05


def test_a_loop_that_never_waits_passes_only_if_the_monitor_follows_the_queue(machine):
    jobs = []
    for view in ("seen", "hidden"):
        node = machine(machines.plain, gpus=1).node
        node.configure(0, tick=0.1)
        command = [sys.executable, "-m", "tests.standins.doctored", view]
        jobs.append(subprocess.Popen(command, env=child_env() | node.env, stdout=subprocess.PIPE))
    seen, hidden = (json.loads(job.communicate()[0]) for job in jobs)
    assert hidden["text"].endswith("Wrong: energy, phase, budget")
    assert (hidden["passed"], seen["figures"]["ahead_steps"]) == (False, doctored.DEPTH)
    assert node.writes == 0
    assert seen["passed"], seen["text"]


def test_throughput_is_measured_in_ranks_of_their_own():
    need_package("torch")
    from greentrain.doctor.overhead import check_overhead

    check = check_overhead("throughput", Harness(Settings.parse({}), 0.01), "cpu", ranks=2)
    assert "2 ranks under gloo" in check.text
    assert check.figures["throughput_ratio"] > 0  # a busy CPU is too noisy for the verdict
