"""Which steps' losses a rank reads, and how they reach its agent without a wait for the GPU."""

from __future__ import annotations

import math
from collections import deque
from time import monotonic
from typing import Any

from greentrain.agent.ipc.marks import LossRow, write_loss
from greentrain.control.types import LossSample
from greentrain.core.numeric import power_of_two
from greentrain.training.counters import Counters
from greentrain.training.gpu.deferred import Deferred, is_capturing, is_on_device

# Every step is sampled at first. Quick steps are then thinned, to so many samples each time that
# the run doubles in length, but never to fewer than one in so many seconds.
SAMPLES_PER_DOUBLING = 256
LONGEST_GAP_SECONDS = 0.25
_MOST_UNDER_WAY = 1024  # copies that a GPU has yet to reach
READING_LOSS = "Reading the loss (give a number or a tensor)"


def mean_loss(loss: Any) -> Any:
    """A float, or a new tensor of one value that holds no autograd graph.

    A DTensor gives this rank's part: ranks may sample different steps, so a collective could hang.
    """
    if not hasattr(loss, "detach"):
        return float(loss)
    loss, parts = loss.detach(), 1
    if hasattr(loss, "to_local"):
        for axis, placement in enumerate(loss.placements):
            if getattr(placement, "reduce_op", None) == "sum":  # the ranks' values are averaged
                parts *= loss.device_mesh.size(axis)
        loss = loss.to_local()
    mean = loss.float().mean()
    return mean if parts == 1 else mean * parts


class LossSampler:
    """Owns `Counters.next_loss`, and the copies of losses that are on their way from the GPU."""

    def __init__(self, counters: Counters) -> None:
        self.newest: LossSample | None = None  # of training, among those that have arrived
        self._counters = counters
        self._under_way: deque[tuple[LossRow, Deferred]] = deque()
        self._device: Any = None
        self._written = 0
        self._last = (0, monotonic())

    def take(self, loss: Any, held_out: bool) -> None:
        """The loss of the step that has just ended, or of an evaluation after it."""
        if not held_out:
            self._schedule()
        if is_on_device(loss):
            self._device = loss.device
        if len(self._under_way) < _MOST_UNDER_WAY and not is_capturing(self._device):
            row = LossRow(self._counters.steps, monotonic(), math.nan, held_out)
            self._under_way.append((row, Deferred(mean_loss(loss))))
        self.pass_on()

    def pass_on(self) -> None:
        """Give the agent the values that have arrived. It never waits."""
        while self._under_way and not is_capturing(self._device):
            row, copy = self._under_way[0]
            if (value := copy.result()) is None:
                return
            self._under_way.popleft()
            self._written += 1
            write_loss(self._counters.ring, self._written, row._replace(value=value))
            if not row.held_out:
                self.newest = LossSample(row.step, value if math.isfinite(value) else None)

    def _schedule(self) -> None:
        own, (before, then), now = self._counters, self._last, monotonic()
        self._last = (own.steps, now)
        paced = LONGEST_GAP_SECONDS * (own.steps - before) / (now - then + 1e-9)
        stride = power_of_two(min(paced, own.steps / SAMPLES_PER_DOUBLING))
        own.next_loss = (own.steps // stride + 1) * stride  # so that ranks pick the same steps
