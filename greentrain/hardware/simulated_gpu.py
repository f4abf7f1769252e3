"""A simulated GPU as its rank drives it. The agent's side is `sources/simulated.py`.

As on a real one, a step's work is only queued, and the host waits when the queue is full. A GPU
with nothing queued draws idle power.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
import time
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from greentrain.core.gpus import GPUS, SPEEDUPS, Gpu
from greentrain.core.sweeps import A40, A100_300W, TYPICAL, V100, Measured, Sweep
from greentrain.hardware.interface import DeviceRef

MEASURED_STEPS = 15  # after this many, a step's work is fixed at their median


class GpuModel(NamedTuple):
    """A kind of simulated GPU: its limits, and its response to caps and precisions."""

    name: str
    gpu: Gpu
    sweep: Sweep
    speedups: Mapping[str, float] = SPEEDUPS


# The A100 was measured from 175 W to 300 W. These points extend that to the range of a 400 W one.
_A100_POINTS = (
    Measured(100, 4.4, 100),
    Measured(150, 2.3, 144),
    *A100_300W.points,
    Measured(362, 0.971, 331),
)
MODELS = {
    "a100": GpuModel("A100", GPUS["a100-80gb"], replace(A100_300W, points=_A100_POINTS)),
    "a40": GpuModel("A40", GPUS["a40"], A40, {"tf32": 1.6, "bf16": 2.6}),  # assumed speed-ups
    "h100": GpuModel("H100", GPUS["h100"], TYPICAL.scaled(GPUS["h100"].limit_watts)),
    "v100": GpuModel("V100", GPUS["v100-pcie"], V100, {}),
}


class BusySpan(NamedTuple):
    """From `start` on the GPU is busy for `seconds`, and then idle."""

    start: float
    joules: float  # the counter at `start`
    seconds: float
    watts: float

    def joules_at(self, now: float, idle_watts: float) -> float:
        elapsed = max(0.0, now - self.start)
        busy = min(elapsed, self.seconds)
        return self.joules + busy * self.watts + (elapsed - busy) * idle_watts


def shared_clock() -> float:
    """The same in every process, which time.monotonic is not on older macOS."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class SharedState:
    """The agent writes the cap and the rank its span. A checksum stands in for a lock."""

    SIZE = 64
    _CAP, _SPAN = struct.Struct("d"), struct.Struct("4d")

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, self.SIZE)

    def _put(self, offset: int, data: bytes) -> None:
        self._memory[offset : offset + len(data) + 4] = data + zlib.crc32(data).to_bytes(4, "big")

    def _get(self, offset: int, layout: struct.Struct) -> tuple[float, ...] | None:
        for _ in range(3):
            data = self._memory[offset : offset + layout.size + 4]
            if zlib.crc32(data[:-4]).to_bytes(4, "big") == data[-4:]:
                return layout.unpack(data[:-4])
        return None

    def cap_watts(self) -> float | None:
        values = self._get(0, self._CAP)
        return values[0] if values else None

    def set_cap(self, watts: float) -> None:
        self._put(0, self._CAP.pack(watts))

    def span(self) -> BusySpan | None:
        values = self._get(16, self._SPAN)
        return BusySpan(*values) if values else None

    def set_span(self, span: BusySpan) -> None:
        self._put(16, self._SPAN.pack(*span))


def _state_file() -> tuple[int, str]:
    """On Linux it has no name on any disk. Elsewhere the agent removes it once it is open."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            file = os.memfd_create("greentrain-simulated")
            return file, f"/proc/{os.getpid()}/fd/{file}"
    import tempfile

    return tempfile.mkstemp(prefix="greentrain-simulated-")


class _Launch:
    """A step's work, which is also the event behind it."""

    def __init__(self, finish: float) -> None:
        self.finish = finish

    def query(self) -> bool:
        return shared_clock() >= self.finish

    def elapsed_time(self, end_event: _Launch) -> float:
        return 1000 * (end_event.finish - self.finish)


class SimulatedGpu:
    """One rank's GPU. It owns the queue of steps, and publishes its energy to the agent."""

    def __init__(self, key: str, work_seconds: float | None, queue_steps: int, rank: int) -> None:
        self._model = MODELS[key]
        self._work_seconds = work_seconds
        self._queue_steps = queue_steps
        self._queue: deque[_Launch] = deque()
        self._slowdown, self._busy_watts = 1.0, self._model.sweep.top.watts
        self._host_seconds: list[float] = []
        self._returned: float | None = None
        self._pid = os.getpid()
        self._file, path = _state_file()
        os.ftruncate(self._file, SharedState.SIZE)
        self._state = SharedState(self._file)
        self._cap_watts = self._model.gpu.limit_watts
        self._state.set_cap(self._cap_watts)
        self._span = BusySpan(shared_clock(), 0.0, 0.0, 0.0)
        self._state.set_span(self._span)
        self.name = f"simulated {self._model.name}"
        self.has_fp8 = self._model.gpu.peak_flops("fp8") is not None
        self.ref = DeviceRef("simulated", f"SIM-{key}-{rank}", path=path)

    def end_step(self, precision: str | None) -> None:
        """Queue the step that the host has just done in `precision`. A full queue waits."""
        if self._file < 0:
            return
        now = shared_clock()
        speedup = self._model.speedups.get(precision or "", 1.0)
        speedup = 1.0 if precision == "fp8" and not self.has_fp8 else speedup
        work_seconds = self._measure_work(now) / speedup
        while self._queue and self._queue[0].finish <= now:
            self._queue.popleft()
        if (cap_watts := self._state.cap_watts()) and cap_watts != self._cap_watts:
            self._apply_cap(cap_watts, now)
        finish = (self._queue[-1].finish if self._queue else now) + work_seconds * self._slowdown
        self._queue.append(_Launch(finish))
        self._publish(now, finish - now)
        if len(self._queue) > self._queue_steps:
            time.sleep(self._queue[-1 - self._queue_steps].finish - now)
        self._returned = shared_clock()

    def record(self) -> _Launch:
        """An event behind all that is queued."""
        is_busy = self._queue and not self._queue[-1].query()
        return self._queue[-1] if is_busy else _Launch(shared_clock())

    def close(self) -> None:
        if self._file < 0 or os.getpid() != self._pid:
            return
        self._publish(shared_clock(), 0.0)
        if self.ref.path and not self.ref.path.startswith("/proc/"):
            Path(self.ref.path).unlink(missing_ok=True)
        os.close(self._file)
        self._file = -1

    def _apply_cap(self, cap_watts: float, now: float) -> None:
        """A new cap acts on the steps already queued too."""
        sweep = self._model.sweep
        slowdown = sweep.slowdown(cap_watts)
        for launch in self._queue:
            launch.finish = now + (launch.finish - now) * slowdown / self._slowdown
        self._cap_watts, self._slowdown = cap_watts, slowdown
        self._busy_watts = sweep.at(cap_watts).watts

    def _measure_work(self, now: float) -> float:
        if self._work_seconds is not None:
            return self._work_seconds
        if self._returned is None:
            return 0.0
        self._host_seconds.append(now - self._returned)
        median = sorted(self._host_seconds)[(len(self._host_seconds) - 1) // 2]
        if len(self._host_seconds) >= MEASURED_STEPS:
            self._work_seconds = median
        return median

    def _publish(self, now: float, busy_seconds: float) -> None:
        joules = self._span.joules_at(now, self._model.gpu.idle_watts)
        self._span = BusySpan(now, joules, busy_seconds, self._busy_watts)
        self._state.set_span(self._span)
