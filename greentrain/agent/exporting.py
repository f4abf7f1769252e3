"""Exporters: plug-ins that publish the agent's snapshots.

An entry point of the group "greentrain.exporters" is named after the setting that turns it on. It
is called with the settings and a `warn(key, text)` function, and returns an `Exporter`.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from greentrain.ledger.records import Snapshot
from greentrain.settings import Settings
from greentrain.settings.export import ExportSettings

Warn = Callable[[str, str], None]  # may be called from any thread
Guard = Callable[[str], AbstractContextManager[None]]
CLOSE_SECONDS = 2.0


class Exporter(Protocol):
    def publish(self, snapshot: Snapshot) -> None:
        """Take the newest snapshot. Called about once a second, so it must not block."""

    def close(self) -> None:
        """Called after the final snapshot. It may take `CLOSE_SECONDS`, and `prometheus_linger`."""


def open_exporters(settings: Settings, warn: Warn, guard: Guard) -> dict[str, Exporter]:
    if not any(name in settings.given for name in ExportSettings.__dataclass_fields__):
        return {}
    from importlib.metadata import entry_points

    exporters = {}
    for entry in entry_points(group="greentrain.exporters"):
        if getattr(settings, entry.name, None) is not None:
            with guard(f"the {entry.name} exporter"):
                exporters[entry.name] = entry.load()(settings, warn)
    return exporters


def close_exporters(exporters: Mapping[str, Exporter], settings: Settings, guard: Guard) -> None:
    """Close them side by side, so that one that stalls costs the others nothing."""

    def close(name: str) -> None:
        with guard(f"the {name} exporter"):
            exporters[name].close()

    threads = [threading.Thread(target=close, args=(name,), daemon=True) for name in exporters]
    deadline = time.monotonic() + CLOSE_SECONDS + 0.5 + settings.prometheus_linger
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
