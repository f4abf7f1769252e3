"""The losses that a node's ranks have sampled, for its reports."""

from __future__ import annotations

from collections import deque

from greentrain.agent.ipc.protocol import LossSpan
from greentrain.agent.loss_windows import LossWindows
from greentrain.agent.measuring.ranks import Ranks

_PATIENCE_SECONDS = 1.0  # for the other ranks' values of a step
_LONGEST_SECONDS = 2.0
_REPEATED_SECONDS = 12.0  # over two of the longest gaps between reports
_LARGEST = 1e30  # that a ledger holds


class NodeLosses:
    """Owns the node's latest windows. A rank that has no loss is simply in none of them."""

    def __init__(self, started: float, read_until: float) -> None:
        """`read_until` is in seconds since `started`: an earlier agent has read the rows before."""
        self._started, self._read_until = started, read_until
        self._windows = LossWindows()
        self._recent: deque[tuple[float, LossSpan]] = deque()

    @property
    def recent(self) -> tuple[LossSpan, ...]:
        return tuple(span for _, span in self._recent)

    def read(self, ranks: Ranks, now: float, final: bool) -> None:
        for rank in ranks.all:
            for step, monotonic, value, held_out in rank.marks.read_losses():
                if (time := monotonic - self._started) > self._read_until:
                    sums = (value, 1, 0) if abs(value) < _LARGEST else (0.0, 0, 1)
                    self._windows.add(LossSpan(step, step, time, *sums, held_out), now)
        patience = _PATIENCE_SECONDS * (len(ranks.all) > 1)
        windows = self._windows
        spans = windows.close_all() if final else windows.close(now, patience, _LONGEST_SECONDS)
        self._recent.extend((now, span) for span in spans)
        while self._recent and now - self._recent[0][0] > _REPEATED_SECONDS:
            self._recent.popleft()
