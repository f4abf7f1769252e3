"""A Monitor for a framework that leaves the loop to the user."""

from __future__ import annotations

import weakref
from argparse import Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from greentrain.integrations.hooks import Changes
from greentrain.integrations.monitor import TrainerMonitor, with_flags

Self = TypeVar("Self", bound="LoopMonitor")
# By the id of the framework's object, which the monitor keeps alive.
_attached: weakref.WeakValueDictionary[int, LoopMonitor] = weakref.WeakValueDictionary()


class LoopMonitor(TrainerMonitor):
    """Base for a framework whose loop the user writes. It owns the hooks set on `host`.

    They stay from construction until another monitor takes the same object, so a checkpoint that
    is loaded before `start`, or saved after `stop`, has the state too.
    """

    _seen_losses_add_up = False  # as against being averaged over the micro-batches

    def __init__(self, host: Any, **settings: Any) -> None:
        super().__init__(**settings)
        if earlier := _attached.get(id(host)):  # a notebook cell was run again
            earlier.end(InterruptedError())
            earlier._changes.close()
        _attached[id(host)] = self
        self._host = host
        self._changes: Changes = Changes()
        self._counts_by_itself = False
        self._sees_loss = True  # until the user gives one

    @classmethod
    def from_args(cls: type[Self], args: Namespace, *objects: Any, **settings: Any) -> Self:
        """From the flags that `add_arguments(parser)` added, and the constructor's arguments."""
        return cls(*objects, **with_flags(args, settings))

    def start(self: Self) -> Self:
        if not self.running:
            self.suggest(**self._known_settings())
            super().start()
            self._started()
        return self

    def step(
        self, tokens: Any = None, loss: Any = None, samples: Any = None, *, batch: Any = None
    ) -> None:
        """Call after each micro-batch, with the batch or its counts. Optimizer steps are seen."""
        if self._counts_by_itself and (tokens is not None or batch is not None):
            self._step_tokens = None  # the user's count replaces ours
        if self._counts_by_itself and (samples is not None or batch is not None):
            self._step_samples = None
        if loss is not None and self._sees_loss:
            self._sees_loss, self._step_losses = False, 0
        self.add_micro_batch(batch, tokens, loss, samples=samples)
        if self._optimizer_stepped():
            self.end_step(losses_add_up=self._sees_loss and self._seen_losses_add_up)

    def _known_settings(self) -> dict[str, float | None]:
        raise NotImplementedError

    def _started(self) -> None:
        raise NotImplementedError

    def _optimizer_stepped(self) -> bool:
        """Since the last call. The answer must be the same on every rank."""
        raise NotImplementedError

    def _see_loss(self, loss: Any) -> None:
        if self._sees_loss:
            self.add_loss(loss)

    def _see_loss_in_backward(self, keyword: str) -> None:
        def backward(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            loss = args[0] if args else kwargs.get(keyword)
            if getattr(loss, "ndim", None) == 0:  # not an output that is given a gradient
                self._see_loss(loss)
            return inner(*args, **kwargs)

        self._changes.hook(self._host, "backward", backward)

    def _log_energy_with(self, name: str, keyword: str) -> None:
        """Add our figures to whatever the user logs through the host's method `name`."""

        def log(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self.guard("Logging energy"):
                if args:
                    args = ({**args[0], **self.metrics()}, *args[1:])
                else:
                    kwargs[keyword] = {**kwargs[keyword], **self.metrics()}
            return inner(*args, **kwargs)

        self._changes.hook(self._host, name, log)
