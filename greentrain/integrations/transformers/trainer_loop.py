"""What the Transformers Trainer has no event for: an exception, and a stop before the first step.

Its loop is already running when a callback first hears of it, and before version 5.3 the loop is
one method. So only the calls that it makes can be hooked. These are the same from 4.57 on.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

from greentrain.integrations.hooks import Changes

_LOOP_CALLS = (
    "get_batch_samples",
    "training_step",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_load_best_model",
)


def skip_training(trainer: Any, changes: Changes) -> None:
    """The Trainer would take one step before it looks at `should_training_stop`."""
    changes.hook(trainer, "get_batch_samples", lambda *args, **kwargs: ([], None))
    changes.hook(trainer, "_maybe_log_save_evaluate", lambda *args, **kwargs: None)

    def is_kept(record: logging.LogRecord) -> bool:
        return "not to be a single sample" not in str(record.msg)  # it would blame the data

    logger = logging.getLogger("transformers.trainer")
    logger.addFilter(is_kept)
    changes.callback(logger.removeFilter, is_kept)


class ErrorHooks:
    """Calls `end` as an exception leaves the loop. In a notebook the caps would stay lowered."""

    def __init__(self, trainer: Any, end: Callable[[BaseException], None]) -> None:
        self._trainer, self._end = trainer, end
        self._inside = False
        self._calls = 0
        self._beginning = Changes()

    def install(self, changes: Changes) -> None:
        handler = self._trainer.callback_handler
        changes.hook(self._trainer, "get_batch_samples", self._around_batches)
        for name in _LOOP_CALLS:
            changes.hook(self._trainer, name, self._around_call)
        changes.hook(handler, "call_event", self._around_call)
        changes.enter_context(self._beginning)
        for callback in handler.callbacks:  # this event has begun, so `call_event` misses it
            self._beginning.hook(callback, "on_train_begin", self._around_call)

    def _around_call(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._inside:  # the caller is not the loop, and may handle the exception
            return inner(*args, **kwargs)
        self._inside = True
        self._calls += 1
        try:
            return inner(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
        finally:
            self._inside = False

    def _around_batches(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._beginning.close()  # a callback may save its attributes in a checkpoint
        batches, *rest = inner(*args, **kwargs)
        return _Batches(batches, self._follow) if type(batches) is list else batches, *rest

    def _follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The loop waits for the GPU in its own lines, so that is where Ctrl-C usually lands.

        An exception there drops the iterator over the step's batches, which closes it at once.
        """
        calls = self._calls
        try:
            yield from batches
        except GeneratorExit:
            control = self._trainer.control
            only_looked = calls == self._calls
            if not (only_looked or control.should_training_stop or control.should_epoch_stop):
                self._end(InterruptedError())
            raise


class _Batches(list[Any]):
    def __init__(self, batches: list[Any], follow: Callable[[Iterator[Any]], Iterator[Any]]):
        super().__init__(batches)
        self._follow = follow

    def __iter__(self) -> Iterator[Any]:
        return self._follow(super().__iter__())
