"""A rank's steps and phases, as a ring in memory that it shares with the agent.

Writing a mark needs no lock and no system call, and the marks outlive a killed rank. A second ring
says when the GPU got to some of them, and a third holds samples of the loss.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
from typing import NamedTuple

MAX_PHASE_BYTES = 32
# The sequence number stands at both ends, so that a half-written mark can be told.
MARK = struct.Struct(f"<qqddd{MAX_PHASE_BYTES}sq")
# A row of the second ring: its number, a mark's number, when the GPU passed that mark, its number.
FINISHED = struct.Struct("<qqdq")
LOSS = struct.Struct("<qqddqq")  # a row of the third: a `LossRow` between its number, twice
ALL_MARKS = 1 << 62  # in place of a mark's number: the rank no longer follows its GPU
SLOTS = 2048
LOSS_OFFSET = SLOTS * (MARK.size + FINISHED.size)
RING_BYTES = LOSS_OFFSET + SLOTS * LOSS.size


class Mark(NamedTuple):
    """The end of a step, or a change of phase, in one rank."""

    step: int = 0  # steps ended so far
    monotonic: float = 0.0
    tokens: float = 0.0
    phase: bytes = b""  # in force from here on
    samples: float = 0.0


class LossRow(NamedTuple):
    step: int
    monotonic: float
    value: float
    held_out: bool  # of an evaluation after that step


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


def write_loss(ring: mmap.mmap | bytearray, number: int, row: LossRow) -> None:
    LOSS.pack_into(ring, LOSS_OFFSET + number % SLOTS * LOSS.size, number, *row, number)
