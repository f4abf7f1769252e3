"""Pushing to a Pushgateway: one group for the run, and one for each node."""

from __future__ import annotations

from greentrain.agent.exporting import Exporter, Warn
from greentrain.core.io.http import why_unreachable
from greentrain.ledger.records import Header
from greentrain.settings import Settings
from greentrain_exporters.background import BackgroundExporter
from greentrain_exporters.metrics.exposition import render
from greentrain_exporters.metrics.samples import node_levels
from greentrain_exporters.transport.gateway import Gateway

PUSH_SECONDS = 15.0
# A gateway checks every push against all it holds, so its load grows with the square of the nodes.
MAX_RANKS_IN_DETAIL = 128


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.pushgateway is not None
    return PushExporter(Gateway(settings.pushgateway), settings, warn)


class PushExporter(BackgroundExporter):
    """The last push holds only totals. It stays, since deleting it could beat the next scrape."""

    def __init__(self, gateway: Gateway, settings: Settings, warn: Warn) -> None:
        no_answer = gateway.error(why_unreachable(TimeoutError()))
        super().__init__(settings, warn, PUSH_SECONDS, stalled=str(no_answer))
        self._gateway = gateway

    def send(self, header: Header) -> None:
        key = {"run_id": header.run_id}
        if header.lead:
            self._gateway.replace_group(key, render(self.latest.samples(["run"])))
        if self.settings.metrics_detail == "auto" and header.world_size > MAX_RANKS_IN_DETAIL:
            return
        if levels := node_levels(self.settings):
            page = render(self.latest.samples(levels))
            self._gateway.replace_group(key | {"node": header.node}, page)

    def failed(self, error: Exception) -> None:
        self.warn("pushgateway", f"{error}. Training goes on, and the ledger keeps the totals.")
