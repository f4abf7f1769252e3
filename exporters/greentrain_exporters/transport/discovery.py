"""A file by which Prometheus finds a node of a batch job (file_sd)."""

from __future__ import annotations

import json
import socket
from pathlib import Path

from greentrain.agent.exporting import Warn
from greentrain.ledger.records import Header
from greentrain.settings import Settings
from greentrain.settings.export import Address
from greentrain_exporters.background import BackgroundExporter
from greentrain_exporters.transport import files

SUFFIX = ".json"
# Prometheus reads the file again at each change, so it is refreshed only to outlive a sweep.
REFRESH_SECONDS = files.KEEP_SECONDS / 12


class DiscoveryFile(BackgroundExporter):
    """Lists the node while it runs. A killed agent stays listed, which is how alerts see it."""

    def __init__(self, folder: Path, listening: Address, settings: Settings, warn: Warn) -> None:
        super().__init__(settings, warn, REFRESH_SECONDS, stalled="the disk has stalled")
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
