"""Timing events on the GPU that this process uses, found without initialising any."""

from __future__ import annotations

import sys
from typing import Any


class EventRecorder:
    """Records timing events on one GPU. It gives None while a graph is being captured."""

    def __init__(self, backend: Any, index: int) -> None:
        self._backend, self._index = backend, index
        self._is_capturing = getattr(backend, "is_current_stream_capturing", lambda: False)
        self._stream: Any = None

    def __call__(self) -> Any:
        """At a step's end, and so on the current stream."""
        return self._record() if self.note_step_stream() else None

    def behind_steps(self) -> Any:
        """On the stream that the steps run on, even if a prefetcher has made its own current."""
        return self._record() if self._stream is not None and self._may_record() else None

    def note_step_stream(self) -> bool:
        """Take the current stream for that of the steps, unless it is being captured."""
        if may_record := self._may_record():
            self._stream = self._backend.current_stream(self._index)
        return may_record

    def _may_record(self) -> bool:
        # is_capturing() asks about the current device, and would open a context on it.
        return not (self._backend.current_device() == self._index and self._is_capturing())

    def _record(self) -> Any:
        event = self._backend.Event(enable_timing=True)
        event.record(self._stream)
        return event


def event_recorder() -> EventRecorder:
    """For a GPU that this process is known to use."""
    _, backend, used = gpus_in_use()
    current = backend.current_device()
    return EventRecorder(backend, used[0] if used and current not in used else current)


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
