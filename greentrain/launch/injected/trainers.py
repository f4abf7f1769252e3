"""Adds greentrain's callback to a Transformers or Lightning Trainer, as its training begins."""

from __future__ import annotations

import functools
import importlib
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from . import shared


class _EarlierTrainers:
    """What the command's Trainers leave to the next. They may be in several processes."""

    def __init__(self) -> None:
        self._numbers: Any = [0] * shared.SLOTS.start
        with suppress(OSError, KeyError):  # no wrapper runs on this node
            self._numbers = shared.opened().numbers

    @property
    def steps(self) -> int:
        return int(self._numbers[shared.TRAINED])

    @property
    def was_stopped(self) -> bool:
        return bool(self._numbers[shared.WAS_STOPPED])

    def note_end(self, steps: int, stopped: bool) -> None:
        self._numbers[shared.TRAINED] = steps
        self._numbers[shared.WAS_STOPPED] |= stopped

    def end_script(self) -> None:
        """As a signal would. After an exception, a `finally` could still save untrained weights."""
        self._numbers[shared.WAS_STOPPED] = self._numbers[shared.WAS_REFUSED] = 1
        if _is_first_rank():
            shared.say("The run has been stopped, so the script ends before this Trainer begins.")
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(128 + signal.SIGTERM)


_earlier = _EarlierTrainers()


def hook_transformers(module: Any) -> None:
    begin = module.CallbackHandler.on_train_begin

    @functools.wraps(begin)
    def on_train_begin(handler: Any, *args: Any, **kwargs: Any) -> Any:
        handler.callbacks.extend(_missing("transformers", handler.callbacks))
        return begin(handler, *args, **kwargs)

    module.CallbackHandler.on_train_begin = on_train_begin
    shared.announce_trainer()


def hook_lightning(module: Any) -> None:
    """After the model's own `configure_callbacks`, and before a checkpoint is restored."""
    attach = module._CallbackConnector._attach_model_callbacks
    reorder = module._CallbackConnector._reorder_callbacks

    @functools.wraps(attach)
    def attach_model_callbacks(connector: Any, *args: Any, **kwargs: Any) -> None:
        attach(connector, *args, **kwargs)
        trainer = connector.trainer
        if trainer.state.fn == "fit" and (ours := _missing("lightning", trainer.callbacks)):
            trainer.callbacks = reorder([*trainer.callbacks, *ours])

    module._CallbackConnector._attach_model_callbacks = attach_model_callbacks
    shared.announce_trainer()


def _is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def _missing(framework: str, callbacks: list[Any]) -> list[Any]:
    """Our callback, unless the script sees to a stop by itself."""
    number = int(signal.SIGTERM)
    with suppress(OSError, KeyError):  # no wrapper runs on this node
        number = shared.opened().numbers[shared.SIGNAL]
    try:
        if shared.handles(number):
            return []
        attached = importlib.import_module("greentrain.integrations.auto_callback")
        return list(attached.missing_callbacks(framework, callbacks, _earlier))
    except Exception as error:
        if _is_first_rank():
            shared.say(
                f"The Trainer gets no callback, since {sys.executable} cannot load it ({error}). "
                "A stop will save the model and optimizer, but not a checkpoint that the Trainer "
                "resumes from. For that, install greentrain in that environment."
            )
        return []
