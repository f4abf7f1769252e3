"""Annotations in Grafana for a run's start, actions and end. Only the lead node sends them."""

from __future__ import annotations

import html
from collections import deque

from greentrain.agent.exporting import Exporter, Warn
from greentrain.agent.status_lines import describe
from greentrain.core.formatting import format_carbon, format_energy
from greentrain.core.io.http import why_unreachable
from greentrain.ledger.records import Action, Header, Snapshot
from greentrain.settings import Settings
from greentrain.settings.export import grafana_token
from greentrain_exporters.background import BackgroundExporter
from greentrain_exporters.transport.grafana import Grafana

TAG = "greentrain"
SEND_SECONDS = 2.0
MAX_WAITING = 100
# A paced run moves its cap all the time, and an annotation for each move would hide the graphs.
LEVEL_ANNOTATION_SECONDS = 300.0
_FREE_LEVEL_ANNOTATIONS = 5


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.grafana is not None
    return Annotator(settings.grafana, settings, warn)


class Annotator(BackgroundExporter):
    """Owns the annotations that are still to be sent, and thins out routine changes of a cap."""

    def __init__(self, url: str, settings: Settings, warn: Warn) -> None:
        no_answer = f"Grafana at {url} {why_unreachable(TimeoutError())}"
        super().__init__(settings, warn, SEND_SECONDS, stalled=no_answer)
        self._url = url
        self._client: Grafana | None = None
        self._waiting: deque[tuple[float, str, str]] = deque()  # time, kind and text
        self._seen: tuple[Action, ...] | None = None
        self._level_changes, self._next_level_time = 0, 0.0
        self._ended = False

    def publish(self, snapshot: Snapshot) -> None:
        header = snapshot.header
        if not header.lead or self._ended:
            return
        if self._seen is None and snapshot.agent_restarts:
            self._seen = snapshot.actions
        elif self._seen is None:
            how = "started" if header.attempt == 1 else f"resumed at step {header.first_step}"
            self._waiting.append((header.time, "start", f"{header.name} {how}."))
            self._seen = ()
        for action in snapshot.actions:
            if action not in self._seen and action.time >= header.time and self._is_news(action):
                self._waiting.append((action.time, action.kind, describe(action)))
        self._seen = snapshot.actions
        if snapshot.status != "running":
            self._ended = True
            self._waiting.append((snapshot.time, "end", _ending(snapshot)))
        super().publish(snapshot)

    def send(self, header: Header) -> None:
        self._client = self._client or Grafana(self._url, grafana_token())
        while self._waiting:
            time, kind, text = self._waiting[0]
            escaped = html.escape(text, quote=False)  # Grafana shows it as HTML
            self._client.annotate(time, escaped, [TAG, f"run:{header.run_id}", kind])
            self._waiting.popleft()

    def failed(self, error: Exception) -> None:
        self.warn("grafana", f"{error}. Training goes on without annotations.")

    def _is_news(self, action: Action) -> bool:
        if len(self._waiting) >= MAX_WAITING:
            return False
        if action.kind not in ("power_cap", "clock"):
            return True
        self._level_changes += 1
        if self._level_changes > _FREE_LEVEL_ANNOTATIONS and action.time < self._next_level_time:
            return False
        self._next_level_time = action.time + LEVEL_ANNOTATION_SECONDS
        return True


def _ending(snapshot: Snapshot) -> str:
    text = f"{snapshot.header.name} ended: {snapshot.status.replace('_', ' ')}"
    if (job := snapshot.job) is None:
        return f"{text}."
    spent = format_energy(job.totals.facility_joules), format_carbon(job.totals.facility_grams)
    basis = ", ".join(sorted({*job.methods, *job.host_methods})) or "unmeasured"
    return f"{text}, after {job.steps} steps, {spent[0]} ({basis}) and an estimated {spent[1]}."
