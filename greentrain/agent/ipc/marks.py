"""A rank's steps and phases, as a ring in memory that it shares with the agent.

Writing a mark needs no lock and no system call, and the marks outlive a killed rank. A second ring
says when the GPU got to some of them.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
from typing import Any, NamedTuple

MAX_PHASE_BYTES = 32
# The sequence number stands at both ends, so that a half-written mark can be told.
MARK = struct.Struct(f"<qqdd{MAX_PHASE_BYTES}sq")
# A row of the second ring: its number, a mark's number, when the GPU passed that mark, its number.
FINISHED = struct.Struct("<qqdq")
ALL_MARKS = 1 << 62  # in place of a mark's number: the rank no longer follows its GPU
SLOTS = 2048
RING_BYTES = SLOTS * (MARK.size + FINISHED.size)


class Mark(NamedTuple):
    """The end of a step, or a change of phase, in one rank."""

    step: int = 0  # steps ended so far
    monotonic: float = 0.0
    tokens: float = 0.0
    phase: bytes = b""  # in force from here on


def create_ring() -> tuple[int, mmap.mmap]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("greentrain-marks")
    else:
        import tempfile

        descriptor, path = tempfile.mkstemp(dir="/dev/shm" if sys.platform == "linux" else None)
        os.unlink(path)  # noqa: PTH108
    # Written, not truncated: a lack of space then fails here, and not as SIGBUS in a step.
    os.write(descriptor, bytes(RING_BYTES))
    return descriptor, mmap.mmap(descriptor, RING_BYTES)


def write_finished(ring: mmap.mmap | bytearray, number: int, sequence: int, when: float) -> None:
    offset = SLOTS * MARK.size + number % SLOTS * FINISHED.size
    FINISHED.pack_into(ring, offset, number, sequence, when, number)


def map_rings(descriptor: int) -> mmap.mmap:
    """For reading. It closes the descriptor."""
    memory = mmap.mmap(descriptor, RING_BYTES, access=mmap.ACCESS_READ)
    os.close(descriptor)
    return memory


class RingReader:
    """Follows one of the two rings, and skips a row that is still being written."""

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
