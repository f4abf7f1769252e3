"""Checking the meters themselves: against each other, the vendor's tool and a known load."""

from __future__ import annotations

import random
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from greentrain.core.formatting import format_number, format_power
from greentrain.doctor.findings import Check
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.metering.accumulator import PowerIntegral
from greentrain.hardware.metering.sampler import INTEGRATING_SECONDS, jittered
from greentrain.hardware.selection import visibility
from greentrain.hardware.sensor import Sensor, attempt
from greentrain.hardware.threads import run_all

SPARE_SECONDS = 20.0
TOOL_SECONDS = 15.0
AGREEMENT_RATIO = 0.1
LEAST_RISE_WATTS = 10.0
# Each tool's command for one GPU's power, and where the watts are in what it prints.
_TOOLS = {
    "cuda": ("nvidia-smi -i {pci} --query-gpu=power.draw --format=csv,noheader", r"([\d.]+) W"),
    "hip": ("amd-smi metric --gpu {pci} --power", r"SOCKET_POWER: *([\d.]+)"),
    "xpu": ("xpu-smi stats -d {pci}", r"GPU Power \(W\) *\| *([\d.]+)"),
}
Load = Callable[[], AbstractContextManager[object]]


@dataclass
class MeterTrace:
    """One meter, read as quickly as is safe."""

    # Such as "power_call", the seconds of each call, and "power_cpu", its CPU seconds.
    timings: dict[str, list[float]] = field(default_factory=dict)
    ticks: list[tuple[float, float]] = field(default_factory=list)  # times and joules
    integrated_watts: float | None = None

    @property
    def counter_watts(self) -> float | None:
        if len(self.ticks) < 3:
            return None
        (began, first), (ended, last) = self.ticks[1], self.ticks[-1]  # the first is mid-tick
        return (last - first) / (ended - began)

    @property
    def watts(self) -> float | None:
        return self.counter_watts or self.integrated_watts

    def timed(self, name: str, call: Callable[[], float]) -> float | None:
        began, cpu_began = time.monotonic(), time.thread_time()
        value = attempt(call)
        if value is not None:
            self.timings.setdefault(f"{name}_call", []).append(time.monotonic() - began)
            self.timings.setdefault(f"{name}_cpu", []).append(time.thread_time() - cpu_began)
        return value


def _trace(sensor: Sensor, seconds: float) -> MeterTrace:
    trace, generator = MeterTrace(), random.Random()
    began = time.monotonic()
    integral = PowerIntegral(began)
    while True:
        joules = trace.timed("counter", sensor.read_joules)
        if joules is not None and (not trace.ticks or joules != trace.ticks[-1][1]):
            trace.ticks.append((time.monotonic(), joules))
        if watts := trace.timed("power", sensor.read_watts):
            integral.add(time.monotonic(), watts)
        if time.monotonic() - began >= seconds:
            break
        time.sleep(jittered(INTEGRATING_SECONDS, generator))
    if integral.watts is not None:
        trace.integrated_watts = sum(integral.at(integral.time)) / (integral.time - began)
    return trace


def trace_all(sensors: Sequence[Sensor], seconds: float) -> list[MeterTrace]:
    results = run_all([partial(_trace, s, seconds) for s in sensors], seconds + SPARE_SECONDS)
    return [MeterTrace() if isinstance(result, Exception) else result for result in results]


def tool_watts(sensor: Sensor) -> float | None:
    if sensor.kind not in _TOOLS or sensor.pci is None:
        return None
    command, pattern = _TOOLS[sensor.kind]
    name, *arguments = command.format(pci=f"{sensor.pci}.0").split()
    if (program := shutil.which(name)) is None:
        return None
    run = partial(subprocess.check_output, text=True, timeout=TOOL_SECONDS)
    match = re.search(pattern, attempt(lambda: run([program, *arguments])) or "")
    return attempt(lambda: float(match[1])) if match else None


def timing_check(sensor: Sensor, trace: MeterTrace) -> Check:
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(trace.ticks[1:])]
    usual = {name: statistics.median(values) for name, values in trace.timings.items()}
    if gaps:
        usual["counter_tick"] = statistics.fmean(gaps)  # each gap is only as exact as a poll
    parts = [f"{key.replace('_', ' ')} {format_number(s * 1e3)} ms" for key, s in usual.items()]
    if gaps and len(trace.ticks) > 0.9 * len(trace.timings["counter_call"]):
        parts[-1] += " or less"
    figures = {f"{name}_seconds": seconds for name, seconds in usual.items()}
    return Check(f"timing of {sensor.id}", bool(usual), ", ".join(parts) or "no reading", figures)


def agreement_check(sensor: Sensor, trace: MeterTrace, tool: float | None) -> Check:
    given = {"counter": trace.counter_watts, "integrated": trace.integrated_watts, "tool": tool}
    watts = {name: value for name, value in given.items() if value is not None}
    if trace.ticks:
        watts.setdefault("counter", 0.0)  # it answers, but does not move
    text = ", ".join(f"{name} {format_power(value)}" for name, value in watts.items())
    figures = {f"{name}_watts": value for name, value in watts.items()}
    name = f"agreement on {sensor.id}"
    if len(watts) < 2:
        return Check(name, None, f"nothing to compare: {text or 'no reading'}", figures)
    agree = min(watts.values()) >= (1 - AGREEMENT_RATIO) * max(watts.values())
    return Check(name, agree, text, figures)


def check_meters(gpus: Sequence[Sensor], seconds: float) -> Iterator[Check]:
    """Under whatever load the GPUs have now."""
    for gpu, trace in zip(gpus, trace_all(gpus, seconds), strict=True):
        yield timing_check(gpu, trace)
        yield agreement_check(gpu, trace, tool_watts(gpu))


def check_device(
    label: str, ref: DeviceRef, load: Load, gpus: Sequence[Sensor], seconds: float
) -> Iterator[Check]:
    """Load one of the framework's devices: the meter matched to it must be the one that rises."""
    name = f"meter of {label}"
    devices = visibility.by_ref(ref, gpus)
    matched = next((gpu for gpu in gpus if devices and devices[0] in gpu.devices), None)
    if matched is None:
        yield Check(name, False, f"no meter has UUID {ref.uuid} or PCI address {ref.pci}")
        return
    idle = trace_all(gpus, seconds / 2)
    with load():
        time.sleep(seconds / 2)  # some power readings are a mean over the last second
        busy = trace_all(gpus, seconds)
        tool = tool_watts(matched)
    rises = [(b.watts or 0.0) - (a.watts or 0.0) for a, b in zip(idle, busy, strict=True)]
    index = gpus.index(matched)
    rise, others = rises[index], max(rises[:index] + rises[index + 1 :], default=0.0)
    text = f"under load {matched.id} rose by {rise:.0f} W, and no other by over {others:.0f} W"
    passed = rise > max(LEAST_RISE_WATTS, others)
    yield Check(name, passed, text, {"rise_watts": rise, "other_rise_watts": others})
    yield timing_check(matched, busy[index])
    yield agreement_check(matched, busy[index], tool)
