"""A way between the agents through the run directory, for a job that stands still.

Their messages normally pass through a thread in each node's first rank. That thread cannot run if
the rank is suspended, has died or holds the GIL, which is just when the lead most needs to hear.
"""

from __future__ import annotations

import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from greentrain.agent.ipc.protocol import NodeReport
from greentrain.core.io.atomic import write_atomically
from greentrain.hardware.threads import RepeatingThread, run_all, wake_and_wait
from greentrain.ledger.records import Stall

FOLDER = ".stalled"
_STALL = "stall"
_IDLE_SECONDS = 3600.0


class FileExchange:
    """Owns a thread that does all of a stall's reading and writing, since the disk may hang too."""

    def __init__(self, attempt_dir: Path) -> None:
        self.reports: deque[list[str]] = deque(maxlen=1)  # on the lead: those that have come
        self.stall: Stall | None = None  # elsewhere: what the lead has left
        self._folder = attempt_dir / FOLDER
        self._files: dict[Path, bytes] = {}
        self._own: NodeReport | Stall | None = None
        self._is_due = False
        self._thread: RepeatingThread | None = None

    def write(self, path: Path, text: str) -> None:
        self._files[path] = text.encode(errors="backslashreplace")
        self._wake()

    def exchange(self, own: NodeReport | Stall | None) -> None:
        """Leave a node's report, or the lead's stall if it has one, and fetch the other."""
        self._own, self._is_due = own, True
        self._wake()

    def close(self, wait_seconds: float, tidies: bool) -> None:
        wake_and_wait([self._thread], wait_seconds)
        if self._thread and tidies:
            run_all([lambda: shutil.rmtree(self._folder, ignore_errors=True)], wait_seconds)

    def _wake(self) -> None:
        self._thread = self._thread or RepeatingThread(self._work)
        self._thread.wake()

    def _work(self) -> float:
        while self._files:
            with suppress(OSError):
                _write(*self._files.popitem())
        is_due, self._is_due, own = self._is_due, False, self._own
        with suppress(OSError, ValueError, msgspec.DecodeError):
            if is_due and isinstance(own, NodeReport):
                _write(self._folder / f"report-{own.index}", msgspec.json.encode(own))
                left = (self._folder / _STALL).read_bytes()
                self.stall = msgspec.json.decode(left, type=Stall | None)
            elif is_due and (paths := list(self._folder.glob("report-*[0-9]"))):
                _write(self._folder / _STALL, msgspec.json.encode(own))
                self.reports.append([path.read_text("utf-8") for path in paths])
        return _IDLE_SECONDS


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, content)
