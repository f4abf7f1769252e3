"""Pushing to a Pushgateway: one group for the run, and one for each node."""

from __future__ import annotations

from greentrain.agent.exporting import Exporter, Warn
from greentrain.core.io.http import why_unreachable
from greentrain.ledger.records import Header, Snapshot
from greentrain.settings import Settings
from greentrain_exporters.background import Repeater
from greentrain_exporters.metrics.catalog import Level
from greentrain_exporters.metrics.exposition import LatestSnapshot, render
from greentrain_exporters.metrics.samples import levels_of
from greentrain_exporters.transport.gateway import Gateway

PUSH_SECONDS = 15.0
# A gateway checks every push against all it holds, so its load grows with the square of the nodes.
MAX_RANKS_IN_DETAIL = 128


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.pushgateway is not None
    return PushExporter(Gateway(settings.pushgateway), settings, warn)


def node_levels(header: Header, detail: str) -> tuple[Level, ...]:
    too_large = detail == "auto" and header.world_size > MAX_RANKS_IN_DETAIL
    return () if too_large else levels_of(detail)[1:]


class PushExporter:
    """The last push holds only totals. It stays, since deleting it could beat the next scrape."""

    def __init__(self, gateway: Gateway, settings: Settings, warn: Warn) -> None:
        self._gateway, self._detail, self._warn = gateway, settings.metrics_detail, warn
        self._latest = LatestSnapshot(settings)
        self._linger_seconds = settings.prometheus_linger
        self._repeater = Repeater(self._push, PUSH_SECONDS, self._failed)

    def publish(self, snapshot: Snapshot) -> None:
        self._latest.put(snapshot)
        self._repeater.start()

    def close(self) -> None:
        if not self._repeater.close(self._linger_seconds):
            self._failed(self._gateway.error(why_unreachable(TimeoutError())))

    def _push(self) -> None:
        assert self._latest.snapshot is not None
        header = self._latest.snapshot.header
        key = {"run_id": header.run_id}
        if header.lead:
            self._gateway.replace_group(key, render(self._latest.samples(["run"])))
        if levels := node_levels(header, self._detail):
            page = render(self._latest.samples(levels))
            self._gateway.replace_group(key | {"node": header.node}, page)

    def _failed(self, error: Exception) -> None:
        self._warn("pushgateway", f"{error}. Training goes on, and the ledger keeps the totals.")
