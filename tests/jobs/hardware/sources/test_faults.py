"""Drivers that fail, hang and lie."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.hardware.remote import BUDGET, child_env
from tests.jobs.hardware.sources.fault_sweep import SOURCES
from tests.standins import StandInNode, machines
from tests.tools import wait_until

ENERGY, POWER = "nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetPowerUsage"


def run_python(arguments, env):
    result = subprocess.run(
        [sys.executable, *arguments], env=child_env() | env, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{result.stdout[-100:]}\n{result.stderr}"
    return result.stdout


@pytest.mark.timeout(900)
def test_every_call_fails_hangs_and_lies_in_turn(tmp_path):
    def sweep(vendor, env):
        return run_python(
            ["-m", "tests.jobs.hardware.sources.fault_sweep", vendor, tmp_path / vendor], env
        )

    envs = [StandInNode(tmp_path, vendor).env for vendor in SOURCES]
    with ThreadPoolExecutor() as pool:  # a sweep mostly waits for calls that hang
        for tried in pool.map(sweep, SOURCES, envs):
            assert len(tried.splitlines()) >= 4 * 14


TRAINING = """
import json, sys, time
from greentrain import Monitor
from tests.standins import StandInNode, build
from tests.standins.state import MODES

node = StandInNode.attach()
faults = [(call, mode) for mode in MODES for call in build.vendor_calls(sys.argv[1])]
with Monitor(run_dir="run", budget="1 kWh", total_steps=len(faults) + 1, quiet=True) as monitor:
    for call, mode in faults:
        node.heal()
        node.inject(call, mode)
        time.sleep(0.02)
        monitor.step()
    for call in build.vendor_calls(sys.argv[1]):
        node.inject(call, "hang")
    monitor.step()
    node.heal()
print(json.dumps([len(faults) + 1, monitor.summary()]))
"""


@pytest.mark.parametrize("vendor", SOURCES)
def test_training_is_unharmed(tmp_path, vendor):
    node = StandInNode(tmp_path, vendor, gpus=2)
    steps, report = json.loads(run_python(["-c", TRAINING, SOURCES[vendor][1]], node.env))
    assert (report["status"], report["steps"]) == ("completed", steps)
    assert 0 < report["energy"]["gpu_joules"] <= sum(node.true_joules())
    assert node.caps() == [350, 350]


def test_a_hang_costs_one_gpu_its_readings_and_is_reconciled(machine, start):
    sysfs = machine(machines.plain, gpus=2)
    node, hardware = sysfs.node, start(sysfs)

    def hang_for_a_while():
        node.inject(ENERGY, "hang", gpu=0)
        node.inject(POWER, "hang", gpu=0)
        wait_until(lambda: node.hanging() == 2, "both calls to hang")
        node.set_load(0, 350)
        wait_until(lambda: hardware.read() and "last known" in str(hardware.notices()), "a warning")
        wait_until(lambda: hardware.read()[0].method == "estimated", "most of it to be a guess")
        silent, well = hardware.read()[:2]
        assert (silent.filled_joules > 600, well.method) == (True, "counter")
        node.heal()
        wait_until(lambda: hardware.read()[0].filled_joules == 0, "the counter to account for it")

    hardware.assert_follows(
        lambda s: s[0].joules, lambda: node.true_joules()[0], 0, hang_for_a_while
    )


def test_a_stuck_counter_gives_way_to_power_and_a_reset_loses_nothing(machine, start):
    sysfs = machine(machines.plain, gpus=2)
    node = sysfs.node
    node.freeze_counter(0)
    hardware = start(sysfs)

    def reset_and_wait():
        node.reset_counter(1)
        wait_until(lambda: hardware.read() and "integrated" in str(hardware.notices()), "a notice")

    hardware.assert_follows(
        lambda s: s[0].joules + s[1].joules, lambda: sum(node.true_joules()), 0.1, reset_and_wait
    )
    assert hardware.read()[0].method == "integrated"


def test_a_counter_that_reads_low_is_corrected_from_the_start(machine, start):
    sysfs = machine(machines.plain, gpus=2)
    node = sysfs.node
    node.configure(0, counter_scale=0.57)
    began = node.true_joules()[0]
    hardware = start(sysfs)
    opened, key = node.true_joules()[0], f"meter-counter-low-{node.uuids[0]}"
    wait_until(lambda: hardware.read() and key in hardware.notices(), "a warning")
    before, (low, well, *_), after = node.true_joules()[0], hardware.read(), node.true_joules()[0]
    assert 0.995 * (before - opened) <= low.joules <= 1.005 * (after - began)
    assert low.uncertainty_joules > 0.43 * (before - opened)
    assert (low.method, well.method) == ("integrated", "counter")


def test_a_driver_that_hangs_at_the_start_costs_only_its_gpus(machine, start):
    sysfs = machine(machines.polaris)
    sysfs.node.inject("nvmlInitWithFlags", "hang")
    hardware = start(sysfs, constants={"discovery.DISCOVERY_SECONDS": 0.3}, **BUDGET)
    assert (hardware.gpus, bool(hardware.meters)) == ([], True)
    assert "no answer" in hardware.notices()["source-nvml"]


def test_a_write_that_returns_late_is_still_undone(machine, start):
    sysfs = machine(machines.plain, gpus=2)
    node, hardware = (
        sysfs.node,
        start(sysfs, constants={"capping.actuator.DRIVER_SECONDS": 2}, **BUDGET),
    )
    node.inject("nvmlDeviceSetPowerManagementLimit", "hang", gpu=1)
    hardware.ask("set_level", 0.6)
    wait_until(lambda: node.hanging() and node.caps() == [210, 350], "one write to hang")
    hardware.ask("close", 0.1)
    assert "greentrain restore" in hardware.notices()["restore-late"]
    wait_until(lambda: hardware.lever is None, "it to give up on the call")
    writes = node.writes
    threading.Timer(0.3, node.heal).start()
    hardware.close()
    assert (node.writes - writes, node.caps()) == (2, [350, 350])


def test_putting_back_is_tried_again_while_the_agent_lives(machine, start):
    sysfs = machine(machines.plain, gpus=1)
    node, hardware = sysfs.node, start(sysfs, **BUDGET)
    hardware.settle(0.6)
    node.inject("nvmlDeviceSetPowerManagementLimit", "fail")
    hardware.ask("set_level", 0.8)
    wait_until(lambda: "lever-lost" in hardware.notices(), "the lever to go")
    assert node.caps() == [210]
    node.heal()
    wait_until(lambda: f"back-{node.uuids[0]}" in hardware.notices(), "another try")
    assert node.caps() == [350]
