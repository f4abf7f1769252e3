"""The file in memory through which the wrapper and the processes that train talk.

It is a row of numbers: the wrapper's, then a slot for each worker; and at the end, a folder's name.
Each process locks a byte for as long as it lives, which tells the others that it does.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import signal
import sys
from contextlib import suppress

VARIABLE = "GREENTRAIN_STEP_FILE"
# The first numbers. STOP_AT is the step that must not begin: 0 for none, or HOLD.
COUNT, STOP_AT, SIGNAL, HAS_TORCH, HAS_TRAINER = range(5)
UNMONITORED_ONLY = 5  # a Monitor has the run, so the stop is only for workers that have none
# Of the Trainers that got our callback: their steps, if one was stopped, and if one was refused.
TRAINED, WAS_STOPPED, WAS_REFUSED = range(6, 9)
HOLD = -1  # begin no step until the wrapper has named one
# A slot's numbers:
PID, BEGUN, IN_GROUP, HAS_MONITOR, WAY, STATE = range(6)
# Its WAY of keeping its work:
SAVES, HANDLES_SIGNAL, HAS_NO_WAY = range(3)
# Its STATE. From KEPT on, it waits for the signal.
STEPPING, SAVING, KEPT, LOST, SIGNALLED = range(5)

SLOTS = range(WAS_REFUSED + 1, 6 * 1024, STATE + 1)  # where each begins
WRAPPER = 0  # the byte that the wrapper locks; a worker's is its slot's
_FOLDER_AT = 8 * (SLOTS.stop + SLOTS.step)
SIZE = _FOLDER_AT + 4096


class SharedFile:
    """Keep it for as long as a lock is needed: closing any copy of the file drops them all."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory = mmap.mmap(descriptor, SIZE)
        self.numbers = memoryview(self._memory).cast("q")

    @property
    def folder(self) -> str:
        return os.fsdecode(self._memory[_FOLDER_AT:].partition(b"\0")[0])

    @folder.setter
    def folder(self, path: str) -> None:
        self._memory[_FOLDER_AT:] = os.fsencode(path).ljust(SIZE - _FOLDER_AT, b"\0")

    def lock(self, place: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, place: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, place)

    def is_alive(self, place: int) -> bool:
        """Whether another process holds that lock."""
        os.lseek(self._descriptor, place, os.SEEK_SET)
        try:
            os.lockf(self._descriptor, os.F_TEST, 1)
        except (BlockingIOError, PermissionError):
            return True
        return False


_opened: list[SharedFile] = []


def opened() -> SharedFile:
    """In a process of the command. It raises on a node that has no wrapper."""
    if not _opened:
        _opened.append(SharedFile(os.open(os.environ[VARIABLE], os.O_RDWR)))
    return _opened[0]


def announce_torch() -> None:
    opened().numbers[HAS_TORCH] = 1


def announce_trainer() -> None:
    opened().numbers[HAS_TRAINER] = 1


def handles(number: int) -> bool:
    """Whether the script has made its own arrangements for a signal."""
    if number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        return True
    handler = signal.getsignal(number)
    # Lightning's own handlers end the training without a checkpoint.
    for each in getattr(handler, "signal_handlers", [handler]):
        is_stock = each in (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler)
        if not (is_stock or getattr(each, "__name__", "").startswith("_sigterm_")):
            return True
    return False


def say(text: str) -> None:
    with suppress(Exception):
        print(f"greentrain: {text}", file=sys.stderr, flush=True)
