"""What a rank has done since its Monitor started, and the marks that tell its agent."""

from __future__ import annotations

import copy
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, Literal

from greentrain.agent.ipc.marks import MARK, MAX_PHASE_BYTES, RING_BYTES, SLOTS
from greentrain.training.gpu.deferred import DeviceSum, is_on_device
from greentrain.training.gpu.device_queue import DeviceQueue

NEVER = 1 << 62  # a step that no run reaches
Unit = Literal["tokens", "samples"]


class Counters:
    """Owns one rank's counts of steps, tokens, samples and work, and its ring of marks.

    Only the training thread changes them, apart from `check_soon`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self, ring: mmap.mmap | None = None) -> None:
        self.marks = self.steps = 0
        self.tokens = self.samples = self.work_seconds = 0.0
        self.on_device: dict[Unit, DeviceSum] = {}  # not yet in `tokens` or `samples`
        self.phase = b""
        self.check_due = 0  # the next step at which to look at the budget
        self.attach(ring)

    def attach(self, ring: mmap.mmap | None) -> None:
        """Write marks to `ring` from now on. With None, no agent sees them."""
        self.ring = bytearray(RING_BYTES) if ring is None else ring
        self.queue = DeviceQueue(self.ring)
        self.next_check = 0  # the next step that does more than write a mark
        self.next_loss = 0  # the next step whose loss is sampled

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Keep the counts and the phase across a start, which resets them."""
        old = copy.copy(self)
        yield
        self.steps, self.tokens, self.samples = old.steps, old.tokens, old.samples
        self.on_device = old.on_device
        self.work_seconds, self.phase = old.work_seconds, old.phase
        if self.phase:
            self.mark()

    def mark(self) -> None:
        self.marks = n = self.marks + 1
        values = (n, self.steps, monotonic(), self.tokens, self.samples, self.phase, n)
        MARK.pack_into(self.ring, n % SLOTS * MARK.size, *values)

    def add(self, unit: Unit, count: Any) -> None:
        """Any number or tensor. One on a GPU is added up there, so that nothing waits for it."""
        if is_on_device(count) and unit in self.on_device:
            self.on_device[unit].add(count)
        elif is_on_device(count):
            self.on_device[unit] = DeviceSum(count)
        elif 0 <= (number := float(count)) < NEVER:
            setattr(self, unit, getattr(self, unit) + number)
        else:
            raise ValueError(count)

    def collect(self, wait: bool) -> None:
        """Take in the counts that have arrived from the GPU, or all if told to `wait`."""
        for unit, total in self.on_device.items():
            self.add(unit, total.take_all() if wait else total.take_arrived())

    def check_soon(self) -> None:
        """Make the next step look at the budget. Any thread may call it."""
        self.check_due = self.next_check = 0


def phase_label(phase: str) -> bytes:
    return str(phase).encode(errors="backslashreplace")[:MAX_PHASE_BYTES]
