"""The job's loss: the mean over the nodes that have one, now and in the ledger."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import reduce

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import Loaded, LossSpan, NodeReport
from greentrain.agent.loss_windows import LossWindows, joined
from greentrain.ledger.loss_smoothing import MOST_NEIGHBOURS, median_at
from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import Header, Loss, Record

_PATIENCE_SECONDS = 8.0  # for the other nodes' reports of a step
# A window closes after a hundredth of the attempt's age at the latest, within these bounds.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 2.0, 300.0


class LossLog:
    """Owns the ledger's `Loss` records, and the latest values."""

    def __init__(
        self, header: Header, record: Callable[[Record], None], predecessor: NodeLedger | None
    ) -> None:
        job = predecessor.job if predecessor else None
        self.training = job.loss if job else None
        self.evaluation = job.eval_loss if job else None
        self.not_finite = job.not_finite_losses if job else 0
        self._record, self._began = record, header.time
        self._windows = LossWindows()
        self._loads = [Loaded(header.first_step)]
        self._heard: dict[tuple[str, bool], LossSpan] = {}  # each node's newest, of either kind
        self._latest_evaluation: LossSpan | None = None
        self._written_step = self._written = 0
        self._last_means: deque[float | None] = deque(maxlen=MOST_NEIGHBOURS + 1)

    def adopt(self, loaded: Loaded) -> None:
        self._loads = [*self._loads[-1:], loaded]  # windows from before it may still be open

    def hear(self, report: NodeReport, began: float, now: float) -> None:
        """`began` is when that node began to measure, by the lead's clock."""
        for span in report.losses:
            last = self._heard.get(key := (report.node, span.held_out))
            if last is None or span.time > last.time:
                self._heard[key] = span
                self.not_finite += span.not_finite
                self._windows.add(replace(span, time=began + span.time), now)
                if span.held_out:
                    self._note_evaluation(span)

    def write_due(self, now: float, nodes: int) -> None:
        longest = min(_LONGEST_SECONDS, max(_SHORTEST_SECONDS, (now - self._began) / 100))
        self._write(self._windows.close(now, _PATIENCE_SECONDS * (nodes > 1), longest), now)
        if newest := [span for span in self._heard.values() if not span.held_out]:
            self.training = _mean(reduce(joined, newest))

    def finish(self, now: float) -> None:
        self._write(self._windows.close_all(), now)
        if means := list(self._last_means):
            # The report's curve has a point for each early step of the attempts before, too.
            self.training = median_at(means, len(means) - 1, self._written + self._loads[-1].steps)

    def _note_evaluation(self, span: LossSpan) -> None:
        latest = self._latest_evaluation
        if latest is None or span.step >= latest.step:
            latest = joined(latest, span) if latest and latest.step == span.step else span
            self._latest_evaluation, self.evaluation = latest, _mean(latest)

    def _write(self, spans: Iterable[LossSpan], now: float) -> None:
        for span in spans:
            steps = 1
            if not span.held_out:
                # A late node must not look like a step back.
                steps = span.step - max(span.first - 1, self._written_step)
                if steps <= 0:
                    continue
                self._written_step, self._written = span.step, self._written + 1
                self._last_means.append(_mean(span))
            before, load = self._loads[0], self._loads[-1]
            load = load if span.step > load.at_step or not load.at_step else before
            record = Loss(
                time=round(now, 3),
                step=load.steps + span.step - load.at_step,
                step_time=round(span.time, 3),
                steps=steps,
                mean=_mean(span),
                count=span.count,
                not_finite=span.not_finite,
                held_out=span.held_out,
            )
            self._record(record)


def _mean(span: LossSpan) -> float | None:
    """To the seven digits that fp32 has, which keeps the ledger small."""
    return float(f"{span.total / span.count:.7g}") if span.count else None
