"""The part that the callbacks of trainers with a loop of their own have in common."""

from __future__ import annotations

import copy
import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, TypeVar

from greentrain.integrations.hooks import Changes
from greentrain.integrations.monitor import TrainerMonitor, with_flags

Self = TypeVar("Self", bound="MonitorCallback")
_FORWARD_SHARE = 1 / 3  # of a forward and a backward pass


class MonitorCallback:
    """Base of the callbacks. It owns a TrainerMonitor, and the hooks set on the trainer."""

    def __init__(self, **settings: Any) -> None:
        self.monitor = TrainerMonitor(**settings)
        """The latest training's Monitor: `run_dir`, `summary()`, `affordable_steps` and so on."""
        self._changes = Changes()

    @classmethod
    def from_args(cls: type[Self], args: Namespace, **settings: Any) -> Self:
        """From the flags that `Monitor.add_arguments(parser)` added. Keywords win over them."""
        return cls(**with_flags(args, settings))

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as a spawned process gets, has the settings and nothing running."""
        return {name: value for name, value in vars(self).items() if name != "_changes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _changes=Changes())

    def _begin(
        self, step: int, state: Mapping[str, Any] | None, **known: float | None
    ) -> TrainerMonitor:
        """A callback that is used again goes on with its run only if the training goes on too."""
        self._finish(InterruptedError())
        if not self.monitor.is_continued_by(step, state):
            self.monitor = copy.copy(self.monitor)
        self.monitor.suggest(**known)
        if state:  # first, so that the start finds the checkpoint's run
            self.monitor.resume_at(None, state)
        self.monitor.start()
        return self.monitor

    def _expect_evaluation(self, every_steps: float, size: float) -> None:
        """`size` is its rows over those of a step. Either is infinite if it is unknown."""
        if 0 < every_steps < math.inf and 0 < size < math.inf:
            self.monitor.expect_phase("eval", math.ceil(every_steps), steps=size * _FORWARD_SHARE)

    def _finish(self, error: BaseException | None = None) -> None:
        with self.monitor.guard("Leaving the trainer as it was"):
            self._changes.close()
        self.monitor.end(error)
