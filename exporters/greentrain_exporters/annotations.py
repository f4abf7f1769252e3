"""Annotations in Grafana for a run's start, actions and end. Only the lead node sends them."""

from __future__ import annotations

import html
from collections import deque
from typing import NamedTuple

from greentrain.agent.exporting import Exporter, Warn
from greentrain.agent.status_lines import describe
from greentrain.core.formatting import format_carbon, format_energy
from greentrain.core.io.http import why_unreachable
from greentrain.ledger.records import Action, Snapshot
from greentrain.settings import Settings
from greentrain.settings.export import grafana_token
from greentrain_exporters.background import Repeater
from greentrain_exporters.transport.grafana import Grafana

TAG = "greentrain"
SEND_SECONDS = 2.0
MAX_WAITING = 100
# A paced run moves its cap all the time, and an annotation for each move would hide the graphs.
LEVEL_ANNOTATION_SECONDS = 300.0
_FREE_LEVEL_ANNOTATIONS = 5


class Annotation(NamedTuple):
    time: float
    kind: str
    text: str


def open_exporter(settings: Settings, warn: Warn) -> Exporter:
    assert settings.grafana is not None
    return Annotator(settings.grafana, settings, warn)


class Annotator:
    """Owns the annotations that are still to be sent, and thins out routine changes of a cap."""

    def __init__(self, url: str, settings: Settings, warn: Warn) -> None:
        self._url, self._warn = url, warn
        self._client: Grafana | None = None
        self._run_id: str | None = None
        self._waiting: deque[Annotation] = deque()
        self._seen: tuple[Action, ...] = ()
        self._level_changes, self._next_level_time = 0, 0.0
        self._ended = False
        self._linger_seconds = settings.prometheus_linger
        self._repeater = Repeater(self._send, SEND_SECONDS, self._failed)

    def publish(self, snapshot: Snapshot) -> None:
        header = snapshot.header
        if not header.lead or self._ended:
            return
        if self._run_id is None:
            self._run_id = header.run_id
            if not snapshot.agent_restarts:
                how = "started" if header.attempt == 1 else f"resumed at step {header.first_step}"
                self._waiting.append(Annotation(header.time, "start", f"{header.name} {how}."))
            else:
                self._seen = snapshot.actions
        for action in snapshot.actions:
            if action not in self._seen and action.time >= header.time and self._is_news(action):
                self._waiting.append(Annotation(action.time, action.kind, describe(action)))
        self._seen = snapshot.actions
        if snapshot.status != "running":
            self._ended = True
            self._waiting.append(Annotation(snapshot.time, "end", _ending(snapshot)))
        self._repeater.start()

    def close(self) -> None:
        if not self._repeater.close(self._linger_seconds):
            self._failed(TimeoutError(f"Grafana at {self._url} {why_unreachable(TimeoutError())}"))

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

    def _send(self) -> None:
        self._client = self._client or Grafana(self._url, grafana_token())
        while self._waiting:
            annotation = self._waiting[0]
            text = html.escape(annotation.text, quote=False)  # Grafana shows it as HTML
            self._client.annotate(
                annotation.time, text, [TAG, f"run:{self._run_id}", annotation.kind]
            )
            self._waiting.popleft()

    def _failed(self, error: Exception) -> None:
        self._warn("grafana", f"{error}. Training goes on without annotations.")


def _ending(snapshot: Snapshot) -> str:
    text = f"{snapshot.header.name} ended: {snapshot.status.replace('_', ' ')}"
    if (job := snapshot.job) is None:
        return f"{text}."
    spent = format_energy(job.totals.facility_joules), format_carbon(job.totals.facility_grams)
    basis = ", ".join(sorted({*job.methods, *job.host_methods})) or "unmeasured"
    return f"{text}, after {job.steps} steps, {spent[0]} ({basis}) and an estimated {spent[1]}."
