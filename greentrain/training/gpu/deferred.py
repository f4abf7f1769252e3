"""Reading a tensor's value without waiting for its device."""

from __future__ import annotations

import sys
from typing import Any


def is_on_device(value: Any) -> bool:
    """Whether turning `value` into a number would wait for an accelerator."""
    return getattr(getattr(value, "device", None), "type", "cpu") != "cpu"


def is_capturing(device: Any) -> bool:
    """Whether a graph is being captured on `device`, which a copy or a query would break."""
    backend: Any = device and getattr(sys.modules["torch"], device.type, None)
    ask = getattr(backend, "is_current_stream_capturing", None)
    # It asks about the current device, and would open a context on one that is not in use.
    return bool(ask and device.index in (None, backend.current_device()) and ask())


class Deferred:
    """The mean of a number or tensor. For a tensor on a device, the copy is only queued."""

    def __init__(self, value: Any) -> None:
        self._event: Any = None
        if hasattr(value, "detach"):
            value = value.detach()
            value = value.to_local() if hasattr(value, "to_local") else value
            value = value if value.numel() == 1 else value.float().mean()
        if is_on_device(value):
            backend = getattr(sys.modules["torch"], value.device.type)
            has_streams = hasattr(backend, "current_stream")  # Apple's GPUs have only one
            streams = [backend.current_stream(value.device)] if has_streams else []
            value = value.to("cpu", non_blocking=True)
            self._event = backend.Event()
            self._event.record(*streams)
            self._value = value
        else:
            self._value = float(value)

    def result(self) -> float | None:
        """None while the copy is still under way."""
        return float(self._value) if self._event is None or self._event.query() else None


class DeviceSum:
    """Adds up counts on their device, and hands the sum over in parts as their copies arrive."""

    def __init__(self, first: Any) -> None:
        self._waiting = first.detach().long().clone()
        self._copy: Deferred | None = None

    def add(self, count: Any) -> None:
        self._waiting = self._waiting + count.detach().long()

    def take_arrived(self) -> float:
        arrived = self._copy.result() if self._copy else 0.0
        if arrived is None:
            return 0.0
        self._copy, self._waiting = Deferred(self._waiting), self._waiting * 0
        return arrived

    def take_all(self) -> float:
        """Waits for the device."""
        total = float(self._waiting) + ((self._copy.result() or 0.0) if self._copy else 0.0)
        self._copy, self._waiting = None, self._waiting * 0
        return total
