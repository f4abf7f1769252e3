"""The host's energy where no meter can be read, from the job's CPU time and resident memory."""

from __future__ import annotations

import math
import os
import platform
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from greentrain.data import read_rows
from greentrain.hardware.job_processes import JobProcesses
from greentrain.hardware.sensor import Sensor, attempt, driver_name

DEFAULT_THREAD_WATTS = 4.0  # CodeCarbon's figure for a CPU that its table lacks
IDLE_RATIO = 0.1  # of TDP, as in CodeCarbon's load model
MEMORY_WATTS_PER_BYTE = 3 / (8 * 2**30)  # CodeCarbon's rule of thumb: 3 W for 8 GB
MEMORY_SECONDS = 2.0
CPU_TICK_SECONDS = 0.1  # each process's CPU time moves by 10 ms, so no shorter time gives a power
UNCERTAINTY_RATIO = 0.5


class Cpu(Struct, frozen=True):
    name: str
    threads: int
    sockets: int = 1
    virtual: bool = False


def this_cpu() -> Cpu:
    threads = psutil.cpu_count() or 1
    name = ""
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.check_output(query, text=True, timeout=1).strip()
        else:
            text = os.fsdecode(Path("/proc/cpuinfo").read_bytes())
            model = re.search(r"^model name\s*: *(.*)", text, re.MULTILINE)
            sockets = len(set(re.findall(r"^physical id.*", text, re.MULTILINE))) or 1
            name = driver_name(model and model[1], f"{platform.machine()} CPU")
            return Cpu(name, threads, sockets, " hypervisor" in text)
    return Cpu(driver_name(name, f"{platform.machine()} CPU"), threads)


def model_key(name: str) -> str:
    """A CPU's name without the words that vendors and tables add or leave out."""
    noise = r"\((r|tm)\)|@.*|\bw(/|ith) .*|\b\w+-cores?\b|\b\d+th gen\b|\b(cpu|processor|0)\b"
    return " ".join(re.sub(noise, " ", name.lower()).split())


def table_tdp_watts(name: str) -> float | None:
    rows = read_rows("cpus", model_key(name))
    return float(rows[0][0]) if rows else None


def thread_watts(cpu: Cpu) -> tuple[float, str]:
    """The power of one busy logical CPU, and where the figure comes from."""
    tdp = attempt(lambda: table_tdp_watts(cpu.name))
    if tdp is None:
        return DEFAULT_THREAD_WATTS, "a default, since the table of CPUs lacks this one"
    watts = tdp * cpu.sockets / cpu.threads
    source = f"from a TDP of {tdp:g} W, via CodeCarbon"
    if not cpu.virtual:
        return watts, source
    # A virtual machine has an unknown part of the chip.
    if cores := re.search(r"([1-9]\d*)-Core", cpu.name):
        return min(watts, tdp / (2 * int(cores[1]))), source
    if watts > 2 * DEFAULT_THREAD_WATTS:
        return DEFAULT_THREAD_WATTS, "a default, since this virtual machine has part of a CPU"
    return watts, source


class EstimatedSensor(Sensor):
    def __init__(self, id: str, name: str, job: JobProcesses) -> None:
        super().__init__(id, name, "cpu" if id == "cpu" else "memory", "estimate")
        self.method = "estimated"
        self.uncertainty_ratio = UNCERTAINTY_RATIO
        self.max_watts, self.tick_seconds = math.inf, 0.0
        self._job = job
        self._time = time.monotonic()


class CpuEstimate(EstimatedSensor):
    def __init__(self, job: JobProcesses, node_share: float) -> None:
        cpu = this_cpu()
        super().__init__("cpu", cpu.name, job)
        watts, source = thread_watts(cpu)
        self._busy_watts = watts * (1 - IDLE_RATIO)
        self._idle_watts = watts * IDLE_RATIO * cpu.threads * node_share
        self._tree_seconds: dict[int, float] = {}
        self.tick_seconds = CPU_TICK_SECONDS
        self.note = f"the job's CPU time at {watts:.3g} W a thread ({source}), and idle power"

    def read_joules(self) -> float:
        for root, tree in self._job.trees().items():
            # A child's time moves into its parent's children_* when it is reaped.
            times = (attempt(process.cpu_times) for process in tree)
            seconds = sum(sum(item[:4]) for item in times if item)
            self._tree_seconds[root] = max(seconds, self._tree_seconds.get(root, 0.0))
        idle_joules = self._idle_watts * (time.monotonic() - self._time)
        return idle_joules + self._busy_watts * sum(self._tree_seconds.values())


class MemoryEstimate(EstimatedSensor):
    def __init__(self, job: JobProcesses) -> None:
        super().__init__("memory", "Memory", job)
        self.note = "the job's resident memory at 3 W for 8 GiB"
        self._installed_bytes = psutil.virtual_memory().total
        self._joules = self._watts = 0.0
        self._measured = -math.inf

    def read_joules(self) -> float:
        now = time.monotonic()
        if now - self._measured >= MEMORY_SECONDS:
            sizes = (attempt(p.memory_info) for tree in self._job.trees().values() for p in tree)
            resident = min(self._installed_bytes, sum(size.rss for size in sizes if size))
            # After the ranks have exited, the last figure is kept.
            self._watts = resident * MEMORY_WATTS_PER_BYTE or self._watts
            self._measured = now
        self._joules += self._watts * (now - self._time)
        self._time = now
        return self._joules
