"""Exporters whose slow work is kept off the agent's loop."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from functools import partial

from greentrain.agent.exporting import CLOSE_SECONDS, Warn
from greentrain.ledger.records import Header, Snapshot
from greentrain.settings import Settings
from greentrain_exporters.metrics.samples import LatestSnapshot

MAX_BACKOFF = 8


class BackgroundExporter(ABC):
    """Calls `send` on a thread of its own: at the first snapshot, at intervals, and at the end.

    While `send` raises, the interval doubles, up to `MAX_BACKOFF` times its length.
    """

    def __init__(self, settings: Settings, warn: Warn, seconds: float, stalled: str) -> None:
        """`stalled` is the failure to report if the last call of `send` does not return in time."""
        self.settings, self.warn, self.latest = settings, warn, LatestSnapshot(settings)
        self.closing = threading.Event()
        self._seconds, self._stalled = seconds, stalled
        self._thread: threading.Thread | None = None

    @abstractmethod
    def send(self, header: Header) -> None: ...

    @abstractmethod
    def failed(self, error: Exception) -> None: ...

    def publish(self, snapshot: Snapshot) -> None:
        self.latest.put(snapshot)
        if self._thread is None:
            repeat = partial(self._repeat, snapshot.header)
            self._thread = threading.Thread(target=repeat, name="exporter", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self.closing.set()
        if self._thread:
            self._thread.join(CLOSE_SECONDS + self.settings.prometheus_linger)
            if self._thread.is_alive():
                self.failed(TimeoutError(self._stalled))

    def _repeat(self, header: Header) -> None:
        backoff, last = 1, False
        while not last:
            last = self.closing.is_set()
            try:
                self.send(header)
                backoff = 1
            except Exception as error:
                self.failed(error)
                backoff = min(2 * backoff, MAX_BACKOFF)
            self.closing.wait(self._seconds * backoff)
