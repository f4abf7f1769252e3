"""Files for node_exporter's textfile collector."""

from __future__ import annotations

from pathlib import Path

from greentrain.agent.exporting import Exporter, Warn
from greentrain.ledger.records import Header
from greentrain.settings import Settings
from greentrain_exporters.background import BackgroundExporter
from greentrain_exporters.metrics.exposition import render
from greentrain_exporters.metrics.samples import node_levels
from greentrain_exporters.transport import files

SUFFIX = ".prom"
WRITE_SECONDS = 5.0


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.textfile_dir is not None
    return TextfileExporter(settings.textfile_dir, settings, warn)


class TextfileExporter(BackgroundExporter):
    """The last files hold only totals, and stay to be scraped until a later run sweeps them."""

    def __init__(self, folder: Path, settings: Settings, warn: Warn) -> None:
        super().__init__(settings, warn, WRITE_SECONDS, stalled="the disk has stalled")
        self._folder = folder
        self._swept = False

    def send(self, header: Header) -> None:
        if header.lead:
            path = files.run_file(self._folder, header, SUFFIX)
            files.replace_file(path, render(self.latest.samples(["run"])))
        if levels := node_levels(self.settings):
            path = files.node_file(self._folder, header, SUFFIX)
            files.replace_file(path, render(self.latest.samples(levels)))
        if not self._swept:
            self._swept = True
            files.sweep(self._folder, SUFFIX)

    def failed(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or error
        self.warn(
            "textfile_dir",
            f"Cannot write metrics to {self._folder}: {reason}. "
            "Training goes on, and the ledger keeps the totals.",
        )
