"""The one rule that picks meters to cover a node without overlap, and the job's share of them.

Each of the job's GPU packages has its own meter. For the rest, the first of these is used:
1. a meter of the whole node, around the GPUs' meters, if the job holds the whole node;
2. a meter of the node without its GPUs;
3. the GPUs' own packages or modules, where those hold the CPUs;
4. for the CPU and for memory apart, one source's meters, or else an estimate.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from greentrain.energy import Covers
from greentrain.hardware.interface import RankView
from greentrain.hardware.job import JobProcesses
from greentrain.hardware.selection import Selection
from greentrain.hardware.sensor import Sensor
from greentrain.hardware.sources.cray import WITHOUT_GPUS
from greentrain.hardware.sources.estimate import CpuEstimate, MemoryEstimate
from greentrain.hardware.sysfs import driver_devices
from greentrain.processes import can_inspect

_DRIVERS = {"cuda": ("nvidia",), "hip": ("amdgpu",), "xpu": ("i915", "xe")}


class Share(Struct, frozen=True):
    ratio: float
    basis: str  # what it is a part of


def _packages_on_node(gpus: Sequence[Sensor]) -> float:
    """Counting those that a cgroup hides, which the kernel's driver still lists."""
    addresses = {device.pci for gpu in gpus for device in gpu.devices}
    hidden = driver_devices(*_DRIVERS.get(gpus[0].kind, ())).keys() - addresses
    if gpus[0].kind != "hip":
        return len(gpus) + len(hidden)
    # An MI250 has an address for each die.
    seen = sum(device.fraction for gpu in gpus for device in gpu.devices)
    return seen * (1 + len(hidden) / len(addresses))


def node_share(selection: Selection, ranks: Sequence[RankView], job: JobProcesses) -> Share:
    """A job with GPUs has the part of the host that it has of them; any other, of the CPUs."""
    held = [
        gpu for gpu in selection.held if gpu.kind not in ("simulated", "unseen") and gpu.devices
    ]
    if held:
        alike = [gpu for gpu in selection.gpus if gpu.kind == held[0].kind]
        unseen = sum(gpu.kind == "unseen" for gpu in selection.held)
        packages = sum(map(selection.share, held)) + unseen * held[0].devices[0].fraction
        ratio = packages / _packages_on_node(alike)
        return Share(1.0 if ratio > 0.999 else ratio, "GPUs")
    devices = sum(len(gpu.devices) for gpu in selection.gpus if gpu.kind != "simulated")
    if devices and any(rank.will_tell for rank in ranks):
        return Share(min(1.0, len(ranks) / devices), "GPUs")  # one a rank, until they tell
    return Share(job.allowed_cpu_ratio(), "CPUs")


def contains_gpus(sensor: Sensor) -> bool:
    return sensor.covers == "node" and sensor.id != WITHOUT_GPUS


def host_sensors(
    offered: Sequence[Sensor], selection: Selection, share: Share, job: JobProcesses
) -> list[Sensor]:
    """The meters for all but the GPUs. `offered` is in order of preference."""
    nodes = [sensor for sensor in offered if sensor.covers == "node"]
    around = [sensor for sensor in nodes if contains_gpus(sensor)]
    without = [sensor for sensor in nodes if not contains_gpus(sensor)]
    holds_all = share.ratio == 1 and bool(selection.held)
    if around and (holds_all or not (selection.gpus or without)):
        return around[:1]
    if without:
        return without[:1]
    expected = selection.held or (selection.gpus if share.basis == "GPUs" else ())
    if any(gpu.includes_host or gpu.module for gpu in expected):
        return []
    cpus, memory = _first_source(offered, "cpu"), _first_source(offered, "memory")
    if not can_inspect():  # an estimate is made from the job's processes
        return cpus + memory
    return (cpus or [CpuEstimate(job, share.ratio)]) + (memory or [MemoryEstimate(job)])


def _first_source(offered: Sequence[Sensor], covers: Covers) -> list[Sensor]:
    sensors = [sensor for sensor in offered if sensor.covers == covers]
    return [sensor for sensor in sensors if sensor.source == sensors[0].source]
