"""Adding up losses over stretches of steps: first a node's ranks', and then the job's nodes'."""

from __future__ import annotations

import math

from msgspec import Struct

from greentrain.agent.ipc.protocol import LossSpan
from greentrain.core.numeric import power_of_two

# A window is one step at first. Later there are this many each time that the run doubles in length.
WINDOWS_PER_DOUBLING = 128


class _Window(Struct):
    span: LossSpan
    opened: float
    touched: float


class LossWindows:
    """Owns the windows that are still open. Their edges follow from the step, so all agree."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, bool], _Window] = {}  # by the last step that may go in

    def add(self, span: LossSpan, now: float) -> None:
        width = 1 if span.held_out else power_of_two((span.step - 1) / WINDOWS_PER_DOUBLING)
        key = (math.ceil(span.step / width) * width, span.held_out)
        if window := self._open.get(key):
            window.span, window.touched = joined(window.span, span), now
        else:
            self._open[key] = _Window(span, now, now)

    def close(self, now: float, patience: float, longest: float) -> list[LossSpan]:
        """Those that are whole and have waited `patience` for latecomers, or are `longest` old."""
        newest = max((one.span.step for one in self._open.values()), default=0)
        due = [
            (end, held_out)
            for (end, held_out), window in self._open.items()
            if (end <= newest and now - window.touched >= patience)
            or now - window.opened >= patience + longest
        ]
        # In the order of steps, so an earlier window goes with any later one.
        last = max(due, default=(-1, False))
        return [self._open.pop(key).span for key in sorted(self._open) if key <= last]

    def close_all(self) -> list[LossSpan]:
        return self.close(math.inf, 0.0, 0.0)


def joined(a: LossSpan, b: LossSpan) -> LossSpan:
    return LossSpan(
        min(a.first, b.first),
        max(a.step, b.step),
        max(a.time, b.time),
        a.total + b.total,
        a.count + b.count,
        a.not_finite + b.not_finite,
        a.held_out,
    )
