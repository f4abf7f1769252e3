"""Picks meters that cover a node without overlap, and works out the job's share of them.

Each of the job's GPU packages has its own meter. For the rest, the first of these is used:
1. a meter of the whole node, around the GPUs' meters, if the job holds the whole node;
2. a meter of the node without its GPUs;
3. the GPUs' own packages or modules, where those hold the CPUs;
4. for the CPU and for memory apart, one source's meters.
`host.py` adds what rules 3 and 4 leave out.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from greentrain.core.energy import Covers
from greentrain.core.gpus import find_gpu
from greentrain.hardware.job_processes import JobProcesses
from greentrain.hardware.selection.job_gpus import JobGpus
from greentrain.hardware.sensor import Sensor
from greentrain.hardware.sources.cray import WITHOUT_GPUS
from greentrain.hardware.sysfs import driver_devices

_DRIVERS = {"cuda": ("nvidia",), "hip": ("amdgpu",), "xpu": ("i915", "xe")}


class HostShare(Struct, frozen=True):
    ratio: float
    basis: str  # "GPUs" or "CPUs"


def _packages_on_node(gpus: Sequence[Sensor]) -> float:
    """Includes those that a cgroup hides, which the kernel's driver still lists."""
    addresses = {device.pci for gpu in gpus for device in gpu.devices}
    hidden = driver_devices(*_DRIVERS.get(gpus[0].kind, ())).keys() - addresses
    if gpus[0].kind != "hip":
        return len(gpus) + len(hidden)
    # An MI250 has an address for each die.
    seen = sum(device.fraction for gpu in gpus for device in gpu.devices)
    return seen * (1 + len(hidden) / len(addresses))


def sees_all(gpus: Sequence[Sensor]) -> bool:
    return not gpus or _packages_on_node(gpus) < len(gpus) + 0.001


def devices_on_node(selection: JobGpus, like: Sensor) -> int:
    """The node's devices of that kind as torch counts them, but a partitioned GPU as one."""
    alike = [gpu for gpu in selection.gpus if gpu.kind == like.kind]
    known = find_gpu(like.name)
    each = known.devices_per_package if known else 2 if "MI250" in like.name else 1
    return max(1, round(_packages_on_node(alike) * each))


def node_share(selection: JobGpus, job: JobProcesses) -> HostShare:
    """The job's part of the node's GPUs or, if it uses none, of the node's CPUs."""
    held = [
        gpu for gpu in selection.held if gpu.kind not in ("simulated", "unseen") and gpu.devices
    ]
    seen = held or [gpu for gpu in selection.gpus if gpu.kind != "simulated" and gpu.devices]
    if not held and not (seen and selection.expects_more):
        return HostShare(job.allowed_cpu_ratio(), "CPUs")
    alike = [gpu for gpu in selection.gpus if gpu.kind == seen[0].kind]
    if held:
        unseen = sum(gpu.kind == "unseen" for gpu in selection.held)
        packages = sum(map(selection.share, held)) + unseen * held[0].devices[0].fraction
    else:  # until the ranks name their devices, assume the smallest for each
        count = max(1, job.rank_count)
        packages = sum(sorted(d.fraction for gpu in alike for d in gpu.devices)[:count])
    ratio = packages / _packages_on_node(alike)
    return HostShare(1.0 if ratio > 0.999 else ratio, "GPUs")


def contains_gpus(sensor: Sensor) -> bool:
    return sensor.covers == "node" and sensor.id != WITHOUT_GPUS


def gpus_hold_cpus(selection: JobGpus, share: HostShare) -> bool:
    expected = selection.held or (selection.gpus if share.basis == "GPUs" else ())
    return any(gpu.includes_host or gpu.module for gpu in expected)


def host_sensors(offered: Sequence[Sensor], selection: JobGpus, share: HostShare) -> list[Sensor]:
    """The meters for all but the GPUs. `offered` is in order of preference."""
    nodes = [sensor for sensor in offered if sensor.covers == "node"]
    around = [sensor for sensor in nodes if contains_gpus(sensor)]
    without = [sensor for sensor in nodes if not contains_gpus(sensor)]
    holds_all = share.ratio == 1 and bool(selection.held)
    if around and (holds_all or not (selection.gpus or without)):
        return around[:1]
    if without:
        return without[:1]
    if gpus_hold_cpus(selection, share):
        return []
    return _first_source(offered, "cpu") + _first_source(offered, "memory")


def _first_source(offered: Sequence[Sensor], covers: Covers) -> list[Sensor]:
    sensors = [sensor for sensor in offered if sensor.covers == covers]
    return [sensor for sensor in sensors if sensor.source == sensors[0].source]
