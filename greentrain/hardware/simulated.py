"""A simulated GPU as its rank drives it. The agent's side is `sources/simulated.py`.

As on a real one, a step's work is only queued, and the host waits when the queue is full. A GPU
with nothing queued draws idle power. Ranks import this, so it stays light.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
import time
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.units import parse_seconds
from greentrain.hardware.interface import DeviceRef

if TYPE_CHECKING:
    from greentrain.settings import Settings

MEASURED_STEPS = 15  # after this many, a step's work is fixed at their median
MAX_WORK_SECONDS = 3600.0
QUEUE_STEPS, MAX_QUEUE_STEPS = 2, 1000


class Model(NamedTuple):
    """With x going from 0 at `knee_watts` to 1 at the lowest cap, a step takes 1 + a x + b x^p."""

    name: str
    default_cap_watts: float
    lowest_cap_watts: float
    knee_watts: float  # a cap above this changes nothing
    idle_watts: float
    slowdown: tuple[float, float, float]  # a, b, p
    draw: tuple[float, float]  # watts when busy: the first, plus the second times the cap
    speedups: dict[str, float]  # over fp32

    def step(self, work_seconds: float, cap_watts: float, precision: str | None) -> Burst:
        cap = max(self.lowest_cap_watts, min(cap_watts, self.knee_watts))
        x = (self.knee_watts - cap) / (self.knee_watts - self.lowest_cap_watts)
        a, b, p = self.slowdown
        seconds = work_seconds * (1 + a * x + b * x**p) / self.speedups.get(precision or "", 1.0)
        return Burst(seconds, self.draw[0] + self.draw[1] * cap)


class Burst(NamedTuple):
    seconds: float
    watts: float


# Fitted to the median cap sweeps of You et al. (Zeus, NSDI 2023) and Chung et al. (Perseus, SOSP
# 2024). Their A100 data ends at 300 W; above that, and the whole H100, are extrapolations. The
# A100's speed-ups are medians of NVIDIA's DeepLearningExamples, and the others are assumed.
_A100_SLOWDOWN, _A100_SPEEDUPS = (0.087, 1.284, 4.57), {"tf32": 2.2, "bf16": 4.1}
_A40_SPEEDUPS = {"tf32": 1.6, "bf16": 2.6}
MODELS = {
    "a100": Model("A100", 400, 150, 362, 60, _A100_SLOWDOWN, (12.4, 0.88), _A100_SPEEDUPS),
    "a40": Model("A40", 300, 100, 300, 30, (0.052, 2.886, 5.55), (27.8, 0.79), _A40_SPEEDUPS),
    "h100": Model("H100", 700, 262, 633, 70, _A100_SLOWDOWN, (21.7, 0.88), _A100_SPEEDUPS),
    "v100": Model("V100", 250, 100, 250, 40, (0.142, 0.616, 5.02), (14.8, 0.853), {}),
}


class Spec(NamedTuple):
    key: str
    work_seconds: float | None
    queue_steps: int = QUEUE_STEPS

    @property
    def model(self) -> Model:
        return MODELS[self.key]


def requested(settings: Settings) -> Spec | None:
    """The simulated GPU that `sensors` asks for, if any."""
    names = [name for name in settings.sensors if name.lower().startswith("simulated")]
    if not names:
        return None
    if len(settings.sensors) > 1:
        raise SettingError(f"sensors: {names[0]} cannot be combined with other sensors")
    rest, plus, queue = names[0].lower().partition("+")
    head, at, duration = rest.partition("@")
    key = "a100" if head == "simulated" else head.removeprefix("simulated:")
    if key not in MODELS:
        raise SettingError(
            f"sensors: {names[0]!r} should look like 'simulated:a100' or 'simulated:a100@50ms', "
            f"with one of {', '.join(MODELS)}.{did_you_mean(key, MODELS)}"
        )
    try:
        work_seconds = parse_seconds(duration) if at else None
    except SettingError as error:
        raise SettingError(f"sensors: in {names[0]!r}, {error}") from None
    if work_seconds is not None and not 0 < work_seconds <= MAX_WORK_SECONDS:
        raise SettingError(f"sensors: the step in {names[0]!r} must be above zero, and at most 1 h")
    if plus and not (queue.isdecimal() and len(queue) < 9 and 1 <= int(queue) <= MAX_QUEUE_STEPS):
        raise SettingError(
            f"sensors: the queue in {names[0]!r} should be from '+1' to '+{MAX_QUEUE_STEPS}'"
        )
    return Spec(key, work_seconds, int(queue) if plus else QUEUE_STEPS)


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
    """The agent writes the cap and the rank its stretch. A checksum stands in for a lock."""

    SIZE = 64
    _CAP, _STRETCH = struct.Struct("d"), struct.Struct("4d")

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

    def stretch(self) -> BusySpan | None:
        values = self._get(16, self._STRETCH)
        return BusySpan(*values) if values else None

    def set_stretch(self, stretch: BusySpan) -> None:
        self._put(16, self._STRETCH.pack(*stretch))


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
    def __init__(self, spec: Spec, rank: int) -> None:
        self._model = spec.model
        self._work_seconds = spec.work_seconds
        self._queue_steps = spec.queue_steps
        self._queue: deque[_Launch] = deque()
        self._slowdown = 1.0
        self._host_seconds: list[float] = []
        self._returned: float | None = None
        self._pid = os.getpid()
        self._file, path = _state_file()
        os.ftruncate(self._file, SharedState.SIZE)
        self._state = SharedState(self._file)
        self._cap_watts = self._model.default_cap_watts
        self._state.set_cap(self._cap_watts)
        self._publish(BusySpan(shared_clock(), 0.0, 0.0, 0.0))
        self.ref = DeviceRef("simulated", f"SIM-{spec.key}-{rank}", path=path)

    def end_step(self, precision: str | None) -> None:
        """Queue the step that the host has just done in `precision`. A full queue waits."""
        if self._file < 0:
            return
        now = shared_clock()
        work_seconds = self._measure_work(now) / self._model.speedups.get(precision or "", 1.0)
        while self._queue and self._queue[0].finish <= now:
            self._queue.popleft()
        # A new cap acts on all that is queued.
        self._cap_watts = self._state.cap_watts() or self._cap_watts
        slowdown, watts = self._model.step(1.0, self._cap_watts, None)
        for launch in self._queue if slowdown != self._slowdown else ():
            launch.finish = now + (launch.finish - now) * slowdown / self._slowdown
        self._slowdown = slowdown
        finish = (self._queue[-1].finish if self._queue else now) + work_seconds * slowdown
        self._queue.append(_Launch(finish))
        joules = self._stretch.joules_at(now, self._model.idle_watts)
        self._publish(BusySpan(now, joules, finish - now, watts))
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
        now = shared_clock()
        self._publish(BusySpan(now, self._stretch.joules_at(now, self._model.idle_watts), 0.0, 0.0))
        if self.ref.path and not self.ref.path.startswith("/proc/"):
            Path(self.ref.path).unlink(missing_ok=True)
        os.close(self._file)
        self._file = -1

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

    def _publish(self, stretch: BusySpan) -> None:
        self._stretch = stretch
        self._state.set_stretch(stretch)


def attach(settings: Settings, rank: int) -> SimulatedGpu | None:
    """This rank's simulated GPU, if `sensors` asks for one."""
    spec = requested(settings)
    return SimulatedGpu(spec, rank) if spec else None
