"""What a rank has done since its Monitor started, and the marks that tell its agent."""

from __future__ import annotations

import copy
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from greentrain.agent.ipc.marks import MARK, MAX_PHASE_BYTES, RING_BYTES, SLOTS
from greentrain.training.gpu.deferred import DeviceSum, is_on_device
from greentrain.training.gpu.device_queue import DeviceQueue

NEVER = 1 << 62  # a step that no run reaches


class Counters:
    """Owns one rank's counts of steps, tokens and work, and the ring that it writes marks to.

    Only the training thread changes them, apart from `check_soon`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self, ring: mmap.mmap | None = None) -> None:
        self.marks = self.steps = 0
        self.tokens = self.work_seconds = 0.0
        self.device_tokens: DeviceSum | None = None  # not yet in `tokens`
        self.phase = b""
        self.check_due = 0  # the next step at which to look at the budget
        self.attach(ring)

    def attach(self, ring: mmap.mmap | None) -> None:
        """Write marks to `ring` from now on. With None, no agent sees them."""
        self.ring = bytearray(RING_BYTES) if ring is None else ring
        self.queue = DeviceQueue(self.ring)
        self.next_check = 0  # the next step that does more than write a mark

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Keep the counts and the phase across a start, which resets them."""
        old = copy.copy(self)
        yield
        self.steps, self.tokens, self.device_tokens = old.steps, old.tokens, old.device_tokens
        self.work_seconds, self.phase = old.work_seconds, old.phase
        if self.phase:
            self.mark()

    def mark(self) -> None:
        self.marks = n = self.marks + 1
        values = (n, self.steps, monotonic(), self.tokens, self.phase, n)
        MARK.pack_into(self.ring, n % SLOTS * MARK.size, *values)

    def add_tokens(self, tokens: Any) -> None:
        """Any number or tensor. One on a GPU is added up there, so that nothing waits for it."""
        if is_on_device(tokens) and self.device_tokens:
            self.device_tokens.add(tokens)
        elif is_on_device(tokens):
            self.device_tokens = DeviceSum(tokens)
        elif 0 <= (number := float(tokens)) < NEVER:
            self.tokens += number
        else:
            raise ValueError(tokens)

    def check_soon(self) -> None:
        """Make the next step look at the budget. Any thread may call it."""
        self.check_due = self.next_check = 0


def phase_label(phase: str) -> bytes:
    return str(phase).encode(errors="backslashreplace")[:MAX_PHASE_BYTES]
