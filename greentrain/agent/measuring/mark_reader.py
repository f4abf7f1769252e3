"""A rank's marks, moved from when the CPU made them to when the GPU got there."""

from __future__ import annotations

import mmap
import os
import struct
from collections import deque
from typing import Any

from greentrain.agent.ipc.marks import (
    ALL_MARKS,
    FINISHED,
    LOSS,
    LOSS_OFFSET,
    MARK,
    RING_BYTES,
    SLOTS,
    LossRow,
    Mark,
)

# A rank says nothing of its GPU inside a phase. The change is then placed by the pace of the steps
# before it, once it is this much overdue.
OVERDUE_SECONDS = 1.0


class _RingReader:
    """Follows one of the rings, and skips a row that is still being written."""

    def __init__(self, memory: mmap.mmap, offset: int, row: struct.Struct) -> None:
        self._ring = memoryview(memory)[offset : offset + SLOTS * row.size]
        self._row = row
        self._sequence = 0

    def read(self) -> list[tuple[Any, ...]]:
        """The rows since the last call. If the rank has lapped the ring, the oldest are gone."""
        layout, first = self._row, self._sequence + 1
        if layout.unpack_from(self._ring, first % SLOTS * layout.size)[0] > first:
            every = layout.iter_unpack(bytes(self._ring))
            rows = sorted(row for row in every if first <= row[0] == row[-1])
        else:
            rows = []
            for sequence in range(first, first + SLOTS - 1):
                row = layout.unpack_from(self._ring, sequence % SLOTS * layout.size)
                if not row[0] == row[-1] == sequence:
                    break
                rows.append(row)
        self._sequence = rows[-1][0] if rows else self._sequence
        return rows


class MarkReader:
    """Reads one rank's rings, and holds each mark back until the GPU has passed it."""

    def __init__(self, descriptor: int) -> None:
        memory = mmap.mmap(descriptor, RING_BYTES, access=mmap.ACCESS_READ)
        os.close(descriptor)
        self._marks = _RingReader(memory, 0, MARK)
        self._finishes = _RingReader(memory, SLOTS * MARK.size, FINISHED)
        self._losses = _RingReader(memory, LOSS_OFFSET, LOSS)
        self._queued: deque[tuple[int, Mark]] = deque(maxlen=4 * SLOTS)
        self._follows_gpu = False
        self._step_seconds = 0.0
        self._ahead_seconds = 0.0  # how far the CPU runs ahead of the GPU
        self.newest = Mark()  # that the CPU has made
        self.finished = Mark()

    @property
    def known_until(self) -> float | None:
        """No mark that is still to be returned will lie before this time. None if there is none."""
        return self._queued[0][1].monotonic if self._queued else None

    def read(self, now: float, final: bool = False) -> list[Mark]:
        """The marks that the GPU has passed since the last call."""
        finishes = self._finishes.read()  # first, so that none speaks of a mark not yet read
        for sequence, step, monotonic, tokens, samples, phase, _ in self._marks.read():
            self.newest = Mark(step, monotonic, tokens, phase.rstrip(b"\0"), samples)
            self._queued.append((sequence, self.newest))
        marks = []
        for _, sequence, when, _ in finishes:
            is_timed, self._follows_gpu = self._follows_gpu, sequence != ALL_MARKS
            marks += self._take(sequence, when if is_timed and self._follows_gpu else None)
        if not self._follows_gpu:
            return marks + self._take(ALL_MARKS, None)
        while guess := self._overdue(now, final):
            marks += self._take(*guess)
        return marks

    def read_losses(self) -> list[LossRow]:
        rows = self._losses.read()
        return [LossRow(step, at, value, bool(kind)) for _, step, at, value, kind, _ in rows]

    def _take(self, sequence: int, when: float | None) -> list[Mark]:
        """Up to this mark, which the GPU passed at `when`. None: the marks' own times hold."""
        marks = []
        while self._queued and self._queued[0][0] <= sequence:
            marks.append(self._queued.popleft()[1])
        if not marks:
            return []
        before, last = self.finished, marks[-1]
        if when is not None:  # of the others, the time is unknown
            self._ahead_seconds = max(0.0, when - last.monotonic)
            marks = [last._replace(monotonic=when)]
        self.finished = marks[-1]
        if before.step < last.step and before.monotonic and before.phase == last.phase:
            seconds = self.finished.monotonic - before.monotonic
            self._step_seconds = seconds / (last.step - before.step)
        return marks

    def _overdue(self, now: float, final: bool) -> tuple[int, float] | None:
        """The next change of phase, or at the end the last mark, with a guess at its time."""
        before = self.finished
        changes = (pair for pair in self._queued if pair[1].phase != before.phase)
        pair = next(changes, self._queued[-1] if final and self._queued else None)
        if pair is None:
            return None
        sequence, mark = pair
        paced = before.monotonic + (mark.step - before.step) * self._step_seconds
        when = max(mark.monotonic, paced)
        has_pace = self._step_seconds > 0 or mark.step <= before.step + 1
        patience = OVERDUE_SECONDS + 2 * self._ahead_seconds + when - mark.monotonic
        return (sequence, min(now, when)) if final or (has_pace and now > when + patience) else None
