"""Runs inside awkward hosts: their signal handlers, threads, broken packages and file systems."""

import threading
import time
from pathlib import Path

import psutil
import pytest

from greentrain import Monitor, load_run
from tests.jobs.harness.jobs import busy_gpus, python, snapshots, wait_for_agents
from tests.tools import ROOT, wait_until

HANDLES_SIGNALS = """
import asyncio, os, signal, sys, threading
from greentrain import Monitor

monitor = Monitor(run_dir="run", budget="1 kWh", total_steps=100)

def save_and_leave(number, frame):
    with monitor.phase("checkpoint"):
        print("saved at step", monitor.state_dict()["steps"])
    monitor.stop()
    sys.exit(7)

async def train():
    monitor.start()
    for _ in range(5):
        await asyncio.sleep(0)
        monitor.step()

number = getattr(signal, sys.argv[1])
signal.signal(number, save_and_leave)
worker = threading.Thread(target=asyncio.run, args=(train(),))
worker.start()
worker.join()
signal.raise_signal(number)
"""
TRAINS = """
from greentrain import Monitor
with Monitor(run_dir="run", budget="1 kWh") as monitor:
    for _ in range(5):
        monitor.step()
"""
NO_LOCKS = """
import errno, fcntl
def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")
plain = fcntl.fcntl
fcntl.flock = fcntl.lockf = refuse
fcntl.fcntl = lambda *given: (refuse if given[1] == fcntl.F_OFD_SETLK else plain)(*given)
"""


def train(script, *arguments, env):
    """The folder's own modules come first, for the agent too."""
    Path("first").mkdir(exist_ok=True)
    path = f"{ROOT}:{Path('first').absolute()}"
    result = python("-c", script, *arguments, env={**env, "PYTHONPATH": path})
    wait_for_agents("run")
    return result, load_run("run")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_the_hosts_handler_saves_and_stops_a_run_that_another_thread_began(tmp_path, name):
    gpus = busy_gpus(tmp_path)
    found = gpus.caps()

    result, report = train(HANDLES_SIGNALS, name, env=gpus.env)

    assert (result.returncode, result.stdout) == (7, "saved at step 5\n"), result.stderr
    assert (report.steps, gpus.caps()) == (5, found)


@pytest.mark.parametrize("error", ["RuntimeError('no driver')", "SystemExit('no driver')"])
def test_a_vendors_package_that_raises_when_imported_costs_only_its_gpus(tmp_path, error):
    Path("first").mkdir()
    Path("first/pynvml.py").write_text(f"raise {error}")

    result, report = train(TRAINS, env=busy_gpus(tmp_path).env)

    assert (result.returncode, report.status, report.steps) == (0, "completed", 5), result.stderr
    assert report.energy.gpu_joules is None and "no driver" in " ".join(report.warnings)


def test_without_file_locks_it_still_measures_and_changes_no_gpu(tmp_path):
    Path("first").mkdir()
    Path("first/sitecustomize.py").write_text(NO_LOCKS)
    gpus = busy_gpus(tmp_path)

    result, report = train(TRAINS, env=gpus.env)

    assert (result.returncode, report.status, report.steps) == (0, "completed", 5), result.stderr
    assert [device.joules is not None for device in report.devices] == [True, True]
    assert gpus.writes == 0 and "No locks available" in " ".join(report.warnings)


def test_a_run_shorter_than_a_counters_tick_has_energy_and_a_mean_power(tmp_path):
    gpus = busy_gpus(tmp_path)

    _, report = train(TRAINS, env=gpus.env)

    energy = report.energy
    assert 0 < energy.gpu_joules < sum(gpus.true_joules())
    assert energy.mean_it_watts == pytest.approx(energy.it_joules / report.duration_seconds)


def cpu_seconds(agent):
    """Of our threads in this process, and of the agent."""
    ours = {item.native_id for item in threading.enumerate() if item.name.startswith("greentrain")}
    threads = [thread for thread in psutil.Process().threads() if thread.id in ours]
    return sum(thread.user_time + thread.system_time for thread in threads) + sum(
        psutil.Process(agent).cpu_times()[:2]
    )


def test_nothing_spins_while_the_loop_is_idle():
    with Monitor(run_dir="run", budget="1 kWh", sensors="simulated:a100"):
        (snapshot,) = wait_until(lambda: snapshots("run"), "the side file")
        began, before = time.monotonic(), cpu_seconds(snapshot.pid)
        time.sleep(1.5)  # a busy machine can only lower the share of a core
        assert cpu_seconds(snapshot.pid) - before < 0.6 * (time.monotonic() - began)
