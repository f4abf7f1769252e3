import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from greentrain.hardware import job_processes
from greentrain.hardware.metering.accumulator import Accumulator
from greentrain.hardware.sources import estimate
from greentrain.hardware.sources.estimate import Cpu
from tests.tools import wait_until


@pytest.mark.parametrize(
    ("cpu", "watts"),
    [
        (Cpu("AMD EPYC 7763 64-Core Processor", 256, sockets=2), 280 / 128),
        (Cpu("AMD EPYC 7763 64-Core Processor", 4, virtual=True), 280 / 128),
        (Cpu("Intel(R) Xeon(R) Gold 6148 CPU @ 2.40GHz", 80, sockets=2), 150 / 40),
        (Cpu("Intel(R) Xeon(R) Gold 6148 CPU @ 2.40GHz", 2, virtual=True), 4),
        (Cpu("Intel(R) Xeon(R) CPU E5-2680 0 @ 2.70GHz", 16), 130 / 16),
        (Cpu("Intel(R) Core(TM) i7-8700 CPU @ 3.20GHz", 12), 65 / 12),
        (Cpu("Apple M2 Pro", 10), 3.5),
        (Cpu("aarch64 CPU", 72), 4),
        (Cpu("", 1), 4),
    ],
)
def test_watts_of_a_thread(cpu, watts):
    assert estimate.thread_watts(cpu)[0] == pytest.approx(watts)


BURN = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"
RANK = f"""
import subprocess, sys
print(flush=True); input()
subprocess.run([sys.executable, "-S", "-c", {BURN!r}])
print(flush=True); input()
"""


def test_a_workers_cpu_time_counts_once_while_it_lives_and_after(monkeypatch):
    monkeypatch.setattr(job_processes, "RESCAN_SECONDS", 0.0)
    monkeypatch.setattr(estimate, "this_cpu", lambda: Cpu("unknown", 8))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", RANK], **pipes) as rank:
        rank.stdout.readline()
        processes = job_processes.JobProcesses([rank.pid])
        sensor = estimate.CpuEstimate(processes, node_share=0.0)
        before = sensor.read_joules()
        for _ in ("while it lives", "after it has ended"):
            rank.stdin.write(b"\n")
            rank.stdout.readline()
            assert 0.25 < (sensor.read_joules() - before) / 3.6 < 0.5
        assert processes.owns(rank.pid) and not processes.owns(os.getpid())
        rank.stdin.write(b"\n")
    assert sensor.read_joules() > before


def test_a_command_that_starts_after_the_first_scan_is_found_within_a_second(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(job_processes, "time", clock)
    processes = job_processes.JobProcesses([os.getpid()])
    processes.trees()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as command:
        clock.monotonic = lambda: 0.5
        assert command.pid in [process.pid for process in processes.trees()[os.getpid()]]


def test_one_tick_of_cpu_time_is_not_taken_for_a_high_power(monkeypatch):
    """The gap before a new agent is charged at the first power that it reads."""
    monkeypatch.setattr(estimate, "this_cpu", lambda: Cpu("unknown", 2))
    sensor = estimate.CpuEstimate(job_processes.JobProcesses([]), node_share=1.0)
    total = Accumulator(0.0, sensor.max_watts, sensor.tick_seconds)
    total.add_counter(0.0, 0.0)
    total.add_counter(0.004, 2 * 0.01 * estimate.DEFAULT_THREAD_WATTS)
    assert total.total(0.004).watts <= 2 * estimate.DEFAULT_THREAD_WATTS


def test_a_machine_without_sensors_gets_a_labelled_estimate(start):
    hardware = start()
    assert [meter.covers for meter in hardware.meters] == ["cpu", "memory", "node"]
    assert [state.method for state in hardware.read()] == ["estimated"] * 3
    wait_until(lambda: all(state.joules > 0.001 for state in hardware.read()), "all to grow")
    assert hardware.notices() == {}
