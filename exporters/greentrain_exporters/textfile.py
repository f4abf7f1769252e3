"""Files for node_exporter's textfile collector."""

from __future__ import annotations

from pathlib import Path

from greentrain.agent.exporting import Exporter, Warn
from greentrain.ledger.records import Snapshot
from greentrain.settings import Settings
from greentrain_exporters.background import Repeater
from greentrain_exporters.metrics.exposition import LatestSnapshot, render
from greentrain_exporters.metrics.samples import levels_of
from greentrain_exporters.transport import files

SUFFIX = ".prom"
WRITE_SECONDS = 5.0


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.textfile_dir is not None
    return TextfileExporter(settings.textfile_dir, settings, warn)


class TextfileExporter:
    """The last files hold only totals, and stay to be scraped until a later run sweeps them."""

    def __init__(self, folder: Path, settings: Settings, warn: Warn) -> None:
        self._folder, self._warn = folder, warn
        self._node_levels = levels_of(settings.metrics_detail)[1:]
        self._latest = LatestSnapshot(settings)
        self._linger_seconds = settings.prometheus_linger
        self._repeater = Repeater(self._write, WRITE_SECONDS, self._failed)
        self._swept = False

    def publish(self, snapshot: Snapshot) -> None:
        self._latest.put(snapshot)
        self._repeater.start()

    def close(self) -> None:
        if not self._repeater.close(self._linger_seconds):
            self._failed(TimeoutError("the disk has stalled"))

    def _write(self) -> None:
        assert self._latest.snapshot is not None
        header = self._latest.snapshot.header
        if header.lead:
            path = files.run_file(self._folder, header, SUFFIX)
            files.replace_file(path, render(self._latest.samples(["run"])))
        if self._node_levels:
            path = files.node_file(self._folder, header, SUFFIX)
            files.replace_file(path, render(self._latest.samples(self._node_levels)))
        if not self._swept:
            self._swept = True
            files.sweep(self._folder, SUFFIX)

    def _failed(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or error
        self._warn(
            "textfile_dir",
            f"Cannot write metrics to {self._folder}: {reason}. "
            "Training goes on, and the ledger keeps the totals.",
        )
