"""The wrapper's end of the file that it shares with the workers; `injected/` is the command's."""

from __future__ import annotations

import os
import tempfile
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from greentrain.launch.injected import shared


class Worker(NamedTuple):
    """A process that has stepped an optimizer."""

    slot: int
    pid: int
    begun: int  # steps
    in_group: int  # of torch.distributed
    has_monitor: int
    way: int
    state: int


class StepFile:
    """Owns the shared file in which workers count steps, and learn where to stop."""

    def __init__(self, stop_signal: int) -> None:
        memory = Path("/dev/shm")
        folder = memory if os.access(memory, os.W_OK) else None
        try:
            self._descriptor, self._path = tempfile.mkstemp(prefix="greentrain-steps-", dir=folder)
        except OSError:  # no folder can be written to
            self._descriptor = os.memfd_create("greentrain-steps")
            self._path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        os.write(self._descriptor, bytes(shared.SIZE))
        self._file = shared.SharedFile(self._descriptor)
        self._file.lock(shared.WRAPPER)
        self._numbers = self._file.numbers
        self._numbers[shared.SIGNAL] = stop_signal

    def environ(self) -> dict[str, str]:
        paths = (str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH"))
        return {shared.VARIABLE: self._path, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    @property
    def count(self) -> int:
        return self._numbers[shared.COUNT]

    @property
    def has_torch(self) -> bool:
        return bool(self._numbers[shared.HAS_TORCH])

    @property
    def has_trainer(self) -> bool:
        return bool(self._numbers[shared.HAS_TRAINER])

    @property
    def was_refused(self) -> bool:
        """Whether a script was ended as a Trainer began, since the run had been stopped."""
        return bool(self._numbers[shared.WAS_REFUSED])

    def workers(self) -> list[Worker]:
        """Those that are alive."""
        numbers, size = self._numbers, shared.SLOTS.step
        used = takewhile(lambda slot: numbers[slot + shared.PID], shared.SLOTS)
        return [Worker(at, *numbers[at : at + size]) for at in used if self._file.is_alive(at)]

    def hold(self, unmonitored_only: bool = False) -> int:
        """Let no step begin. Returns the furthest that a rank may already have begun.

        `unmonitored_only` leaves out the workers that have a Monitor.
        """
        self._numbers[shared.UNMONITORED_ONLY] = unmonitored_only
        self._numbers[shared.STOP_AT] = shared.HOLD
        held = [
            worker for worker in self.workers() if not (unmonitored_only and worker.has_monitor)
        ]
        return max((worker.begun for worker in held if worker.in_group), default=0)

    def stop_before(self, step: int, folder: Path) -> None:
        self._file.folder = str(folder)
        self._numbers[shared.STOP_AT] = step

    def release(self, signalled: list[Worker] | None = None) -> None:
        for worker in signalled or ():
            self._numbers[worker.slot + shared.STATE] = shared.SIGNALLED
        self._numbers[shared.STOP_AT] = 0

    def close(self) -> None:
        self.release()
        os.close(self._descriptor)
        Path(self._path).unlink(missing_ok=True)  # under /proc it is gone by now
