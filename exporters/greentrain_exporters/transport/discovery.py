"""A file by which Prometheus finds a node of a batch job (file_sd)."""

from __future__ import annotations

import json
import socket
from pathlib import Path

from greentrain.agent.exporting import Warn
from greentrain.ledger.records import Header
from greentrain.settings.export import Address
from greentrain_exporters.background import Repeater
from greentrain_exporters.transport import files

SUFFIX = ".json"
# Prometheus reads the file again at each change, so it is refreshed only to outlive a sweep.
REFRESH_SECONDS = files.KEEP_SECONDS / 12


def target_file(header: Header, listening: Address) -> bytes:
    everywhere = listening.host in ("0.0.0.0", "::")
    target = Address(socket.gethostname(), listening.port) if everywhere else listening
    # The instance outlasts a change of port, so a resumed node continues its series.
    labels = {"instance": header.node, "run_id": header.run_id, "node": header.node}
    return json.dumps([{"targets": [str(target)], "labels": labels}]).encode() + b"\n"


class DiscoveryFile:
    """Lists the node while it runs. A killed agent stays listed, which is how alerts see it."""

    def __init__(self, folder: Path, header: Header, listening: Address, warn: Warn) -> None:
        self._folder, self._header, self._warn = folder, header, warn
        self._content = target_file(header, listening)
        self._ended = False
        self._repeater = Repeater(self._update, REFRESH_SECONDS, self._failed)
        self._repeater.start()

    def close(self) -> None:
        self._ended = True
        self._repeater.close()

    def _update(self) -> None:
        path = files.node_file(self._folder, self._header, SUFFIX)
        if self._ended:
            path.unlink(missing_ok=True)
            return
        files.replace_file(path, self._content)
        if self._header.lead:
            files.sweep(self._folder, SUFFIX)

    def _failed(self, error: Exception) -> None:
        self._warn(
            "prometheus_sd_dir",
            f"Prometheus may not find this node: {error}. Check prometheus_sd_dir",
        )
