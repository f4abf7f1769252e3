"""How far the GPU has got. The CPU only queues work, so its marks can be many steps early.

An event is recorded behind a mark now and then, and asked about later. All of it happens on the
training thread: a query from another one would break the capture of a CUDA graph.
"""

from __future__ import annotations

import mmap
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from greentrain.agent.ipc.marks import ALL_MARKS, write_finished

MAX_EVENTS = 4096
POLL_SECONDS = 0.001
# A wait ends once no event has come for this long beyond what the queued steps should take.
HUNG_SECONDS = 60.0


class Event(Protocol):
    def query(self) -> bool: ...
    def elapsed_time(self, end_event: Any, /) -> float: ...


Recorder = Callable[[], Event | None]  # None while a graph is being captured


class _MarkEvent(NamedTuple):
    sequence: int  # of the mark
    step: int
    earliest: float  # the GPU had not got here before this time; once it has, the time itself
    event: Event


class DeviceQueue:
    """Owns the timing events that are on the GPU's stream, and tells the agent of each passed."""

    def __init__(self, ring: mmap.mmap | bytearray) -> None:
        self.record: Recorder | None = None  # None: there is no GPU, or none is known yet
        self._ring = ring
        self._pending: deque[_MarkEvent] = deque()
        self._reached: _MarkEvent | None = None
        self._is_capturing = False
        self._written = 0
        self._step_seconds = 0.0
        self._stride = 1

    def follow(self, record: Recorder, sequence: int) -> None:
        """Begin to follow the GPU, from the mark with this number on."""
        self.record = record
        self._write(sequence - 1, time.monotonic())

    def note(self, sequence: int, step: int) -> None:
        """Put an event behind the newest mark, and see which earlier ones the GPU has passed."""
        if self.record is None:
            return
        with self._giving_up_on_errors():
            event = self.record()
        self._is_capturing = event is None
        if event is not None:
            if len(self._pending) == MAX_EVENTS:
                self._pending.pop()
            self._pending.append(_MarkEvent(sequence, step, time.monotonic(), event))
            self.is_empty()

    def is_empty(self) -> bool:
        """Whether the GPU has passed the newest event. It never waits."""
        with self._giving_up_on_errors():
            while self._pending and not self._is_capturing:  # capturing waits for the GPU first
                item, now = self._pending.popleft(), time.monotonic()
                if not item.event.query():
                    self._pending.appendleft(item._replace(earliest=now))
                    return False
                self._reach(item)
        return True

    def wait(self) -> None:
        """Until the GPU has passed the newest event. It polls, so that Ctrl-C still works."""
        reached, since = self._reached, time.monotonic()
        while not self.is_empty():
            if self._reached is not reached:
                reached, since = self._reached, time.monotonic()
            steps = self._pending[0].step - (reached.step if reached else 0)
            if time.monotonic() - since > HUNG_SECONDS + 2 * (steps + 1) * self._step_seconds:
                return
            time.sleep(POLL_SECONDS)

    def steps_within(self, seconds: float) -> int:
        """How many steps may go by until the next event. It at most doubles each time."""
        steps = int(seconds / self._step_seconds) if self._step_seconds else 1
        self._stride = max(1, min(steps, 2 * self._stride))
        return self._stride

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """After an error, the agent goes by the times at which the marks were written."""
        try:
            yield
        except Exception:
            self.record = lambda: None
            self._pending.clear()
            self._write(ALL_MARKS, 0.0)
            raise

    def _reach(self, item: _MarkEvent) -> None:
        """Events give only the time between them, so the polls tie them to the CPU's clock."""
        when = item.earliest
        if before := self._reached:
            seconds = before.event.elapsed_time(item.event) / 1000
            when = min(time.monotonic(), max(when, before.earliest + seconds))
            if item.step > before.step:
                self._step_seconds = seconds / (item.step - before.step)
        self._reached = item._replace(earliest=when)
        self._write(item.sequence, when)

    def _write(self, sequence: int, when: float) -> None:
        self._written += 1
        write_finished(self._ring, self._written, sequence, when)
