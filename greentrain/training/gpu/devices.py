"""Which GPU this rank uses, asked in a way that never initialises one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, cast

from greentrain.hardware.interface import DeviceRef, RankView, describes_hardware
from greentrain.training.gpu.device_queue import Event, Recorder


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
    kind, backend, used = _in_use()
    return tuple(_identify(kind, backend.get_device_properties(index)) for index in used)


def event_recorder() -> Recorder:
    """Records a timing event on the current stream of a GPU that this process is known to use."""
    _, backend, used = _in_use()
    index = used[0] if used and backend.current_device() not in used else backend.current_device()
    is_capturing = getattr(backend, "is_current_stream_capturing", lambda: False)

    def record() -> Event | None:
        # is_capturing() asks about the current device, and would open a context on it.
        if backend.current_device() == index and is_capturing():
            return None
        event = backend.Event(enable_timing=True)
        event.record(backend.current_stream(index))
        return cast(Event, event)

    return record


def _in_use() -> tuple[str, Any, list[int]]:
    torch: Any = sys.modules.get("torch")
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name, None)
        if backend is not None and backend.is_initialized():
            kind = "hip" if name == "cuda" and torch.version.hip else name
            indices = range(backend.device_count())
            return kind, backend, [index for index in indices if backend.memory_reserved(index)]
    return "", None, []


def _identify(kind: str, properties: Any) -> DeviceRef:
    uuid = getattr(properties, "uuid", None)
    address: list[Any] = [
        getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")
    ]
    pci = None if None in address else "{:04x}:{:02x}:{:02x}".format(*address)
    return DeviceRef(kind, None if uuid is None else str(uuid), pci)
