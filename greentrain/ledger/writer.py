"""Writes one node's ledger from a thread of its own, so that a stalled disk stalls nothing else."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from greentrain.core.io.system_text import without_surrogates
from greentrain.ledger import layout
from greentrain.ledger.lines import encode_line
from greentrain.ledger.records import JobState, Loss, Reading, Record, Snapshot

# Past this backlog only events are kept. Readings are cumulative, and losses are only samples.
_BACKLOG_FOR_READINGS = 1_000
_BACKLOG = 20_000
_RETRY_SECONDS = 2.0
_SYNC_SECONDS = 60.0


class LedgerWriter:
    """Owns one node's ledger and side file. Records wait in memory while the disk fails."""

    def __init__(self, path: Path, warn: Callable[[str, str], None]) -> None:
        self._path, self._warn = path, warn
        self._name = without_surrogates(str(path))
        self._lines: deque[bytes] = deque()
        self._snapshot: Snapshot | None = None
        self._written_snapshot: Snapshot | None = None
        self._callbacks: deque[Callable[[], None]] = deque(maxlen=64)
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._next_sync = time.monotonic() + _SYNC_SECONDS
        self._thread = threading.Thread(target=self._run, name="ledger", daemon=True)

    def start(self) -> bool:
        """Begin to write, unless that has been done. Records wait in memory until then."""
        if self._thread.ident is not None:
            return False
        self._thread.start()
        return True

    def append(self, record: Record) -> None:
        periodic = isinstance(record, Reading | JobState | Loss)
        if len(self._lines) < (_BACKLOG_FOR_READINGS if periodic else _BACKLOG):
            self._lines.append(encode_line(record))
            self._wake.set()

    def replace_side_file(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._wake.set()

    def then(self, callback: Callable[[], None]) -> None:
        """Call back, on the writer's thread, once all given so far has been tried."""
        self._callbacks.append(callback)
        self._wake.set()

    def close(self, wait_seconds: float) -> bool:
        """Whether everything reached the disk in time."""
        if self._thread.ident is None:
            return False
        self._closing.set()
        self._wake.set()
        self._thread.join(wait_seconds)
        if self._thread.is_alive():
            self._warn("ledger", f"The disk under {self._name} has stalled; its end is missing.")
        return not self._thread.is_alive() and not self._lines

    def _run(self) -> None:
        while True:
            self._wake.wait()
            self._wake.clear()
            last_round = self._closing.is_set()
            callbacks = [self._callbacks.popleft() for _ in range(len(self._callbacks))]
            # Apart, since either may still work when the other does not.
            worked = [self._attempt(write) for write in (self._write_lines, self._write_side_file)]
            for callback in callbacks:
                callback()
            if last_round:
                return
            if not all(worked):
                self._closing.wait(_RETRY_SECONDS)
                self._wake.set()

    def _attempt(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except OSError as error:
            self._warn(
                "ledger",
                f"Cannot write {self._name}: {error.strerror}. The budget still holds, and "
                "the record is kept in memory until the disk takes it.",
            )
            return False
        return True

    def _write_lines(self) -> None:
        if not self._lines:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Opened for each batch: on NFS, closing is what shows the data to other nodes.
        with self._path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")  # ends a torn line, so that it spoils no other
            while self._lines:
                if file.write(self._lines[0]) != len(self._lines[0]):
                    raise OSError(0, "the disk took only part of a line")
                self._lines.popleft()
            if time.monotonic() >= self._next_sync:
                self._next_sync = time.monotonic() + _SYNC_SECONDS
                os.fsync(file.fileno())

    def _write_side_file(self) -> None:
        snapshot = self._snapshot
        if snapshot is not None and snapshot is not self._written_snapshot:
            draft = self._path.with_suffix(".tmp")
            draft.write_bytes(encode_line(snapshot))
            draft.replace(self._path.with_suffix(layout.LATEST_SUFFIX))
            self._written_snapshot = snapshot
