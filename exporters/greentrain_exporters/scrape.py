"""/metrics on each node, and a file by which Prometheus finds the nodes of a batch job."""

from __future__ import annotations

import errno
import json
import socket
import threading
import time
from collections import deque
from pathlib import Path

from greentrain.agent.exporting import CLOSE_SECONDS, Exporter, Warn
from greentrain.ledger.records import Header, Snapshot
from greentrain.settings import Settings
from greentrain.settings.export import Address
from greentrain_exporters.background import BackgroundExporter
from greentrain_exporters.metrics.exposition import render
from greentrain_exporters.metrics.samples import LatestSnapshot
from greentrain_exporters.transport import files
from greentrain_exporters.transport.server import MetricsServer

SUFFIX = ".json"
# Prometheus reads the file again at each change, so it is refreshed only to outlive a sweep.
_REFRESH_SECONDS = files.KEEP_SECONDS / 12
_FREE_WAIT_SECONDS = CLOSE_SECONDS - 0.2


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.prometheus is not None
    return ScrapeExporter(settings.prometheus, settings, warn)


class ScrapeExporter:
    """Owns the node's server, and keeps it up at the end for a scrape of the final totals."""

    def __init__(self, address: Address, settings: Settings, warn: Warn) -> None:
        self._settings = settings
        self._latest = LatestSnapshot(settings)
        self._listing: DiscoveryFile | None = None
        self._final_page: bytes | None = None
        self._final_served = threading.Event()
        self._scrape_times: deque[float] = deque(maxlen=2)
        self.server: MetricsServer | None = None
        try:
            self.server = MetricsServer(address, self._page, self._served, warn)
        except OSError as error:
            reason = _why_not_listening(address, error)
            warn("prometheus", f"Training goes on without /metrics: {reason}")
            return
        if folder := settings.prometheus_sd_dir:
            self._listing = DiscoveryFile(folder, self.server.address, settings, warn)
        elif address.port == 0:
            warn(
                "prometheus_sd_dir",
                f"Metrics are at http://{self.server.address}/metrics. "
                "Set prometheus_sd_dir so that Prometheus finds a port that changes.",
            )

    def publish(self, snapshot: Snapshot) -> None:
        self._latest.put(snapshot)
        if self._listing:
            self._listing.publish(snapshot)

    def close(self) -> None:
        if self.server is None:
            return
        server, self.server = self.server, None
        try:
            self._final_page = render(self._latest.samples())
            if self._final_page:
                self._final_served.wait(max(self._settings.prometheus_linger, self._free_wait()))
        finally:
            server.close()
            if self._listing:
                self._listing.close()

    def _free_wait(self) -> float:
        """Without being asked to linger, wait only for a scrape that is about to come."""
        if not self._scrape_times:
            return 0.0
        interval = self._scrape_times[-1] - self._scrape_times[0]
        due_seconds = self._scrape_times[-1] + interval - time.monotonic()
        return _FREE_WAIT_SECONDS if abs(due_seconds) < _FREE_WAIT_SECONDS else 0.0

    def _page(self) -> bytes:
        return self._final_page or render(self._latest.samples())

    def _served(self, page: bytes) -> None:
        self._scrape_times.append(time.monotonic())
        if page is self._final_page:
            self._final_served.set()


class DiscoveryFile(BackgroundExporter):
    """Lists the node for Prometheus (file_sd). A killed agent stays listed, for alerts to see."""

    def __init__(self, folder: Path, listening: Address, settings: Settings, warn: Warn) -> None:
        super().__init__(settings, warn, _REFRESH_SECONDS, stalled="the disk has stalled")
        self._folder = folder
        everywhere = listening.host in ("0.0.0.0", "::")
        self._target = Address(socket.gethostname(), listening.port) if everywhere else listening

    def send(self, header: Header) -> None:
        path = files.node_file(self._folder, header, SUFFIX)
        if self.closing.is_set():
            path.unlink(missing_ok=True)
            return
        # The instance outlasts a change of port, so a resumed node continues its series.
        labels = {"instance": header.node, "run_id": header.run_id, "node": header.node}
        listing = json.dumps([{"targets": [str(self._target)], "labels": labels}])
        files.replace_file(path, f"{listing}\n".encode())
        if header.lead:
            files.sweep(self._folder, SUFFIX)

    def failed(self, error: Exception) -> None:
        self.warn(
            "prometheus_sd_dir",
            f"Prometheus may not find this node: {error}. Check prometheus_sd_dir",
        )


def _why_not_listening(address: Address, error: OSError) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"{address} is taken. Choose another port, or port 0 for any that is free"
    return (
        f"cannot listen on {address} ({error.strerror}). "
        "Give an address of this machine, or 0.0.0.0 for all of them"
    )
