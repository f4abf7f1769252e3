"""Resolves a name, a framework's device or a rank's *_VISIBLE_DEVICES to devices."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.sensor import Device, Sensor, attempt, format_pci, plain_pci, plain_uuid


def runtime_list(gpus: Sequence[Sensor]) -> list[Device]:
    """One vendor's devices in the order in which its runtime numbers them."""
    devices = [device for gpu in gpus for device in gpu.devices]
    if any(device.order is None for device in devices):
        return sorted(devices, key=lambda device: device.index)
    return sorted(devices, key=lambda device: (device.order, device.index))


def by_uuid(text: str, gpus: Sequence[Sensor]) -> list[Device]:
    """The devices with this UUID or this start of one, if they are all in one package."""
    start = plain_uuid(text)
    whole = [d for gpu in gpus for d in gpu.devices if start in map(plain_uuid, d.uuids)]
    if len(whole) == 1:
        return whole
    groups = []
    for gpu in gpus:
        matches = [d for d in gpu.devices if any(plain_uuid(u).startswith(start) for u in d.uuids)]
        if not matches and gpu.id != gpu.pci and plain_uuid(gpu.id).startswith(start):
            matches = list(gpu.devices)
        groups += [matches] if matches else []
    return groups[0] if start and len(groups) == 1 else []


def by_pci(text: str | None, gpus: Sequence[Sensor]) -> list[Device]:
    pci = plain_pci(text)
    return [device for gpu in gpus for device in gpu.devices if pci and device.pci == pci]


def by_name(name: str, gpus: Sequence[Sensor]) -> list[Device]:
    """An item of the `devices` setting. An index is the one that the vendor's tool shows."""
    if re.fullmatch(r"[0-9]{1,3}", name):
        main = [gpu for gpu in gpus if gpu.kind == gpus[0].kind]
        return [device for gpu in main for device in gpu.devices if device.index == int(name)]
    return by_pci(name, gpus) or by_uuid(name, gpus)


def by_ref(ref: DeviceRef, gpus: Sequence[Sensor]) -> list[Device]:
    """More than one if the name is of a whole card, or is shared by a package's partitions."""
    at_address = by_pci(ref.pci, gpus)
    named = by_uuid(ref.uuid or "", gpus)
    if ref.kind == "hip" and not named:  # HIP's UUID is the text of the GPU's serial number
        serial = attempt(lambda: bytes.fromhex(plain_uuid(ref.uuid or "")).decode("ascii"))
        named = by_uuid(serial or "", gpus)
    # The two dies of an MI250 can have one serial number, but never one address.
    matches = [device for device in named if device in at_address] or at_address or named
    return matches or (_by_intel_uuid(ref.uuid or "", gpus) if ref.kind == "xpu" else [])


def _by_intel_uuid(text: str, gpus: Sequence[Sensor]) -> list[Device]:
    """Intel's usual UUID spells out the vendor, the PCI address and the tile, from 1."""
    if not re.fullmatch(r"8680[0-9a-f]{28}", plain_uuid(text)):
        return []
    raw = bytes.fromhex(plain_uuid(text))
    tiles = by_pci(format_pci(int.from_bytes(raw[6:8], "little"), raw[8], raw[9]), gpus)
    return tiles[raw[15] - 1 : raw[15]] or tiles


def _filtered(value: str, devices: Sequence[Device], gpus: Sequence[Sensor]) -> list[Device]:
    """As CUDA reads its variable: up to the first bad entry, and nothing if one repeats."""
    chosen: list[Device] = []
    for item in (item.strip() for item in value.split(",")):
        if re.fullmatch(r"[0-9]{1,9}", item):
            matches = list(devices[int(item) : int(item) + 1])
        elif item.upper().startswith(("GPU-", "MIG-")):
            matches = [device for device in by_uuid(item, gpus) if device in devices]
        else:
            matches = []
        if not matches:
            break
        if matches[0] in chosen:
            return []
        chosen.append(matches[0])
    return chosen


def _cuda(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> list[Device] | None:
    value = environ.get("CUDA_VISIBLE_DEVICES")
    return None if value is None else _filtered(value, runtime_list(gpus), gpus)


def _hip(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> list[Device] | None:
    """ROCr filters first, and HIP numbers what is left."""
    upper = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    layers = [
        environ.get("ROCR_VISIBLE_DEVICES"),
        next((environ[name] for name in upper if name in environ), None),
    ]
    if layers == [None, None]:
        return None
    if layers[0] == layers[1]:
        layers.pop()  # Slurm sets both to the same value, which must filter only once
    devices = runtime_list(gpus)
    for value in layers:
        devices = devices if value is None else _filtered(value, devices, gpus)
    return devices


def is_composite(environ: Mapping[str, str]) -> bool:
    """Whether Level Zero shows cards, and not tiles, as devices."""
    return environ.get("ZE_FLAT_DEVICE_HIERARCHY", "").strip().upper() == "COMPOSITE"


def _xpu(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> list[Device] | None:
    mask = environ.get("ZE_AFFINITY_MASK", "").strip()
    if not mask:
        return None
    roots = [gpu.devices for gpu in gpus]
    if not is_composite(environ):
        roots = [(tile,) for card in roots for tile in card]
    chosen: list[Device] = []
    for item in mask.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?", item.strip())
        if match and int(match[1]) < len(roots):
            tiles = roots[int(match[1])]
            chosen += tiles if match[2] is None else tiles[int(match[2]) : int(match[2]) + 1]
    return chosen


def allocated_devices(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> list[Device]:
    """All that a rank's variables, its scheduler or its container's runtime set aside for it."""
    if re.match(r"GPU-|[0-9]", environ.get("NVIDIA_VISIBLE_DEVICES", "")):  # as against "all"
        return runtime_list(gpus)  # the container shows no others
    of_the_job = {"SLURM_JOB_GPUS": environ.get("SLURM_JOB_GPUS", "")}
    views = (environ, of_the_job)
    return [device for view in views for device in visible_devices(view, gpus) or ()]


def _scheduled(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> list[Device] | None:
    """Slurm's numbers are the whole node's, even where a cgroup has renumbered the job's GPUs."""
    value = environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS") or ""
    if not re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3})*", value):
        return None
    numbers = sorted({int(item) for item in value.split(",")})
    devices = sorted(runtime_list(gpus), key=lambda device: device.index)
    if len(numbers) >= len(devices):
        return devices
    return [devices[number] for number in numbers] if numbers[-1] < len(devices) else None


def visible_devices(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> list[Device] | None:
    """What a rank's variables allow it, or None if they do not say."""
    readers = {"cuda": _cuda, "hip": _hip, "xpu": _xpu}
    answers = []
    for kind, reader in readers.items():
        if own := [gpu for gpu in gpus if gpu.kind == kind]:
            answer = reader(environ, own)
            answers.append(_scheduled(environ, own) if answer is None else answer)
    # A framework drives one vendor's GPUs, so the first that has any is taken.
    said = [answer for answer in answers if answer is not None]
    return next(filter(None, said), []) if said else None


def cuda_order_is_unknown(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> bool:
    """CUDA puts the fastest of unlike cards first, unless it is told an order."""
    unlike = len({gpu.name for gpu in gpus if gpu.kind == "cuda"}) > 1
    by_number = environ.get("CUDA_VISIBLE_DEVICES", "0").strip()[:1].isdigit()
    return unlike and by_number and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def numbers_are_uncertain(environ: Mapping[str, str], gpus: Sequence[Sensor]) -> bool:
    """Whether the runtime may number devices otherwise than `runtime_list` does."""
    if "CUDA_VISIBLE_DEVICES" in environ and cuda_order_is_unknown(environ, gpus):
        return True
    amd = [device for gpu in gpus if gpu.kind == "hip" for device in gpu.devices]
    chosen = _hip(environ, [gpu for gpu in gpus if gpu.kind == "hip"]) or []
    return any(device.order is None for device in amd) and 0 < len(chosen) < len(amd)
