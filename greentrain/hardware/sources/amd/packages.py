"""Which of the GPUs that an AMD driver lists share one package, and so one meter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from greentrain.hardware.sensor import Device, Sensor, format_pci
from greentrain.hardware.sysfs import optional_text, sys_path

H = TypeVar("H")
S = TypeVar("S", bound=Sensor)
_MI250_IDS, _MI300A_ID = (0x7408, 0x740C), 0x74A0
_PAIR_BUSES = 8  # an MI250's second die follows its first closely, as c6 follows c1 on Frontier


@dataclass(frozen=True)
class ListedGpu(Generic[H]):
    """A die, a partition or a whole GPU."""

    handle: H
    name: str
    model_id: int | None
    device: Device
    reports: bool

    @property
    def is_die(self) -> bool:
        return self.model_id in _MI250_IDS or "MI250" in self.name

    @property
    def bus_number(self) -> int:
        domain, bus, _ = (self.device.pci or "0:0:0").split(":")
        return int(domain, 16) << 16 | int(bus, 16)


def _shares_package(part: ListedGpu[H], package: Sequence[ListedGpu[H]]) -> bool:
    first = package[0]
    if part.device.pci is None:
        return False
    if part.device.pci == first.device.pci:
        return True  # partitions differ only in their PCI function
    second_die = part.is_die and not part.reports and len(package) == 1
    return second_die and first.reports and 0 < part.bus_number - first.bus_number < _PAIR_BUSES


def packages(parts: Sequence[ListedGpu[H]]) -> list[list[ListedGpu[H]]]:
    """Groups whose first part is the one to read. The others report nothing, or the same."""
    groups: list[list[ListedGpu[H]]] = []
    for part in sorted(parts, key=lambda part: (part.device.pci or "", part.device.index)):
        if groups and _shares_package(part, groups[-1]):
            groups[-1].append(part)
        else:
            groups.append([part])
    return groups


def package_sensor(kind: type[S], source: str, parts: Sequence[ListedGpu[H]]) -> S:
    first = parts[0]
    fraction = 0.5 if first.is_die else 1 / len(parts)
    pci = first.device.pci
    # The PCI address is the one name that every ROCm version, and sysfs, agree on.
    sensor = kind(pci or f"{source}-{first.device.index}", first.name, "gpu", source, pci, "hip")
    sensor.devices = tuple(replace(part.device, fraction=fraction) for part in parts)
    if first.is_die and not first.reports:
        sensor.note = (
            "only the first die of an MI250 has a meter, and it is not visible; "
            "ask the scheduler for both dies"
        )
    if first.model_id == _MI300A_ID or "MI300A" in first.name:
        sensor.includes_host = True
        sensor.note = "includes the CPU cores and memory of its package"
    return sensor


def runtime_places() -> dict[str, list[int]]:
    """Each PCI address's places in the kernel's compute topology, whose order HIP follows.

    A package that is partitioned has one for each partition.
    """
    places: dict[str, list[int]] = {}
    for path in sys_path("class/kfd/kfd/topology/nodes").glob("[0-9]*/properties"):
        pairs = (line.partition(" ") for line in optional_text(path).splitlines())
        values = {key: int(value) for key, _, value in pairs if value.isdigit()}
        if values.get("simd_count") and (location := values.get("location_id")):
            pci = format_pci(values.get("domain", 0), location >> 8, location >> 3 & 31)
            places.setdefault(pci, []).append(int(path.parent.name))
    return {pci: sorted(numbers) for pci, numbers in places.items()}
