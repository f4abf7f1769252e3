"""How long the GPU stands idle while the training thread waits for a DataLoader.

Every wait is timed on the CPU, but the GPU may spend it on queued work. So some waits get a timing
event before and after them, on the stream of the steps. The time between the two is what the GPU
had nothing to do: an event behind a kernel or a collective is not reached until that has ended.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

_SAMPLE_SECONDS = 1.0  # between two waits that get events, while the loader keeps up
# Each millisecond of idle time pays for the events of one more wait. They go to consecutive waits,
# since a fixed period can miss the long one in every round of the workers.
_PAIRS_PER_IDLE_SECOND, _MAX_PAIRS = 1000, 10_000
_ROUND_PAIRS = 64  # after a long wait without events, enough to reach the next such
_NOISE_SECONDS = 5e-4  # of a wait's length, and of what it takes to record two events
_MAX_PENDING, _MAX_PHASES = 256, 32
LONG_WAIT_SECONDS = 60.0  # a wait that may count as a stall too

_TORCH = "torch.utils.data.dataloader"
_HOOKED = (
    (_TORCH, "DataLoader", "__iter__"),
    (_TORCH, "_BaseDataLoaderIter", "__next__"),
    ("torchdata.stateful_dataloader", "StatefulDataLoader", "__iter__"),
)
_MARK = f"{__name__}.hook"  # under `greentrain run` there are two copies, each with its own hooks

Recorder = Callable[[], Any]  # gives an event, or None if none may be recorded now
_started: list[DataWaits] = []


class DataWaits:
    """Owns one thread's total of idle seconds, by the phase that they fell in."""

    def __init__(self, phase: Callable[[], str], recorder: Callable[[], Recorder | None]) -> None:
        """While there is no recorder, work is taken not to be queued."""
        self.seconds: dict[str, float] = {}
        self.long_seconds = 0.0  # outside phases, in waits of LONG_WAIT_SECONDS or more
        self._phase, self._recorder = phase, recorder
        self._thread: int | None = None  # None inside a wait too: a dataset may use a loader itself
        self._pending: deque[tuple[str, float, Any, Any]] = deque(maxlen=_MAX_PENDING)
        self._queued_seconds = 0.0  # the longest wait that the GPU's queue is taken to cover
        self._next_sample = self._paid_pairs = 0.0
        self._modules = 0  # how many were imported when the loaders were last hooked

    def start(self) -> None:
        """Count the calling thread's waits. A thread that prefetches keeps no GPU waiting."""
        self._thread = threading.get_ident()
        if self not in _started:
            _started.append(self)
        if self._modules != len(sys.modules):  # only an import can bring a new kind of loader
            self._modules = len(sys.modules)
            _hook_loaders(True)

    def close(self) -> None:
        if self in _started:
            _started.remove(self)
            _hook_loaders(bool(_started))
        self._modules = 0
        self._pending.clear()

    def time(self, fetch: Callable[[Any], Any], owner: Any, begins_epoch: bool) -> Any:
        thread = self._thread
        if thread != threading.get_ident():
            return fetch(owner)
        phase, record, began = self._phase(), self._recorder(), monotonic()
        self._thread = None
        before = self._event(record) if self._gets_events(began) or begins_epoch else None
        try:
            return fetch(owner)
        finally:
            self._thread, seconds = thread, monotonic() - began
            if record is None:
                self._add(phase, seconds)
            elif before is not None and (after := self._event(record)) is not None:
                self._pending.append((phase, seconds, before, after))
            elif seconds > self._queued_seconds:
                self._add(phase, seconds - self._queued_seconds)
                if seconds - self._queued_seconds > _NOISE_SECONDS:
                    self._paid_pairs = max(self._paid_pairs, _ROUND_PAIRS)

    def _gets_events(self, now: float) -> bool:
        if self._paid_pairs >= 1:
            self._paid_pairs -= 1
        elif now >= self._next_sample:
            self._next_sample = now + _SAMPLE_SECONDS
        else:
            return False
        return True

    def _event(self, record: Recorder | None) -> Any:
        """It also reads the pairs that the GPU has passed, which is safe whenever recording is."""
        try:
            # A simulated GPU has only one stream.
            event = getattr(record, "behind_steps", record)() if record else None
            while event is not None and self._pending and self._pending[0][-1].query():
                phase, seconds, before, after = self._pending.popleft()
                idle = min(seconds, before.elapsed_time(after) / 1000)
                known = self._queued_seconds if idle <= min(seconds / 2, _NOISE_SECONDS) else 0.0
                self._queued_seconds = max(known, seconds - idle)
                self._add(phase, idle)
        except Exception:  # the loop will meet the GPU's error by itself
            self._pending.clear()
            return None
        return event

    def _add(self, phase: str, idle: float) -> None:
        if phase in self.seconds or len(self.seconds) < _MAX_PHASES:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + idle
        if idle > _NOISE_SECONDS:
            self._paid_pairs = min(_MAX_PAIRS, self._paid_pairs + _PAIRS_PER_IDLE_SECOND * idle)
        if idle >= LONG_WAIT_SECONDS and not phase:
            self.long_seconds += idle


def _leave_to_parent() -> None:
    """A forked child must neither ask the GPU nor free its events."""
    for waits in _started:
        waits._thread = None


os.register_at_fork(after_in_child=_leave_to_parent)


def _hook_loaders(on: bool) -> None:
    """On the classes, so that it reaches the loaders of every trainer, and those in mid-epoch."""
    for module, kind_name, name in _HOOKED:
        kind = getattr(sys.modules.get(module), kind_name, None)
        method: Any = getattr(kind, name, None)
        if method is None:
            continue
        # Another library's wrapper around ours inherits the mark, and is left in place.
        ours, original = getattr(method, _MARK, (None, None))
        if on and ours is None:
            setattr(kind, name, _timed(method))
        elif not on and ours is method:
            setattr(kind, name, original)


def _timed(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(fetch)
    def timed(owner: Any) -> Any:
        for waits in _started[-1:]:
            # Workers start, and have nothing ready, at the beginning of an epoch.
            return waits.time(fetch, owner, not vars(owner).get("_num_yielded"))
        return fetch(owner)

    if "torch._dynamo" in sys.modules:  # compiled code may fetch, and must not trace the timing
        timed = sys.modules["torch"].compiler.disable(timed)
    vars(timed)[_MARK] = timed, fetch
    return timed
