"""Exporters: plug-ins that publish the agent's snapshots.

An entry point of the group "greentrain.exporters" is named after the setting that turns it on. It
is called with the settings and a `warn(key, text)` function, and returns an `Exporter`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from greentrain.agent.notices import Notices
from greentrain.hardware.threads import run_all
from greentrain.ledger.records import Snapshot
from greentrain.settings import Settings
from greentrain.settings.export import ExportSettings

Warn = Callable[[str, str], None]  # may be called from any thread
CLOSE_SECONDS = 2.0


class Exporter(Protocol):
    def publish(self, snapshot: Snapshot) -> None:
        """Take the newest snapshot. Called about once a second, so it must not block."""

    def close(self) -> None:
        """Called after the final snapshot. It may take `CLOSE_SECONDS`, and `prometheus_linger`."""


def open_exporters(settings: Settings, notices: Notices) -> dict[str, Exporter]:
    if not any(name in settings.given for name in ExportSettings.__dataclass_fields__):
        return {}
    from importlib.metadata import entry_points

    exporters = {}
    for entry in entry_points(group="greentrain.exporters"):
        if getattr(settings, entry.name, None) is not None:
            with notices.guard(f"The {entry.name} exporter"):
                exporters[entry.name] = entry.load()(settings, notices.warn)
    return exporters


def close_exporters(exporters: dict[str, Exporter], settings: Settings, notices: Notices) -> None:
    """Close them side by side, so that one that stalls costs the others nothing."""
    calls = [notices.guard(f"The {name} exporter")(one.close) for name, one in exporters.items()]
    run_all(calls, CLOSE_SECONDS + 0.5 + settings.prometheus_linger)
