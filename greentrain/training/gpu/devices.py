"""Which GPU this rank uses, asked in a way that never initialises one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from greentrain.hardware.interface import DeviceRef, RankView, describes_hardware
from greentrain.training.observers.events import gpus_in_use


def hardware_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {name: value for name, value in environ.items() if describes_hardware(name)}


def rank_view(simulated: DeviceRef | None) -> RankView:
    environ = hardware_variables()
    if simulated:
        return RankView(os.getpid(), environ, (simulated,))
    torch: Any = sys.modules.get("torch")
    builds = ("cuda", "hip", "xpu")
    will_tell = torch is not None and any(getattr(torch.version, name, None) for name in builds)
    return RankView(os.getpid(), environ, devices_in_use(), will_tell)


def devices_in_use() -> tuple[DeviceRef, ...]:
    """The devices on which this process holds memory. Call it on the training thread.

    The current device would mislead: it is 0 on every rank that never called set_device.
    """
    kind, backend, used = gpus_in_use()
    return tuple(_identify(kind, backend.get_device_properties(index)) for index in used)


def _identify(kind: str, properties: Any) -> DeviceRef:
    uuid = getattr(properties, "uuid", None)
    address: list[Any] = [
        getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")
    ]
    pci = None if None in address else "{:04x}:{:02x}:{:02x}".format(*address)
    return DeviceRef(kind, None if uuid is None else str(uuid), pci)
