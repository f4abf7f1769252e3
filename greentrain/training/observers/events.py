"""Timing events on the GPU that this process uses, found without initialising any."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def event_recorder() -> Callable[[], Any]:
    """Records a timing event on the current stream of a GPU that this process is known to use."""
    _, backend, used = gpus_in_use()
    index = used[0] if used and backend.current_device() not in used else backend.current_device()
    is_capturing = getattr(backend, "is_current_stream_capturing", lambda: False)

    def record() -> Any:
        # is_capturing() asks about the current device, and would open a context on it.
        if backend.current_device() == index and is_capturing():
            return None
        event = backend.Event(enable_timing=True)
        event.record(backend.current_stream(index))
        return event

    return record


def gpus_in_use() -> tuple[str, Any, list[int]]:
    """Their kind, torch's module for it, and the indices of those that hold memory."""
    torch: Any = sys.modules.get("torch")
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name, None)
        if backend is not None and backend.is_initialized():
            kind = "hip" if name == "cuda" and torch.version.hip else name
            indices = range(backend.device_count())
            return kind, backend, [index for index in indices if backend.memory_reserved(index)]
    return "", None, []
