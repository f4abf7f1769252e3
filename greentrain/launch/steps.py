"""The wrapper's end of step counting; `injected/sitecustomize.py` is the command's."""

from __future__ import annotations

import os
import struct
import tempfile
from pathlib import Path

_MAX_WORKERS = 4096


class StepCount:
    """A file in memory: the count, and then the pid of each process that steps."""

    def __init__(self) -> None:
        memory = Path("/dev/shm")
        folder = memory if os.access(memory, os.W_OK) else None
        try:
            self._descriptor, self._path = tempfile.mkstemp(prefix="greentrain-steps-", dir=folder)
        except OSError:  # no folder can be written to
            self._descriptor = os.memfd_create("greentrain-steps")
            self._path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        os.write(self._descriptor, bytes(8))

    def environ(self) -> dict[str, str]:
        paths = (str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH"))
        return {
            "GREENTRAIN_STEP_FILE": self._path,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }

    def read(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0), "little")

    def workers(self) -> list[int]:
        """The pids of the processes that have stepped an optimizer."""
        pids = os.pread(self._descriptor, 8 * _MAX_WORKERS, 8)
        return [pid for (pid,) in struct.iter_unpack("<q", pids)]

    def close(self) -> None:
        os.close(self._descriptor)
        Path(self._path).unlink(missing_ok=True)  # under /proc it is gone by now
