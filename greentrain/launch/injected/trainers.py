"""Adds greentrain's callback to a Transformers or Lightning Trainer, as its training begins."""

from __future__ import annotations

import functools
import importlib
import signal
import sys
from contextlib import suppress
from typing import Any

from . import shared

_without_wrapper = shared.SharedFile(signal=signal.SIGTERM)


def hook_transformers(module: Any) -> None:
    begin = module.CallbackHandler.on_train_begin

    @functools.wraps(begin)
    def on_train_begin(handler: Any, *args: Any, **kwargs: Any) -> Any:
        handler.callbacks.extend(_missing("transformers", handler.callbacks))
        return begin(handler, *args, **kwargs)

    module.CallbackHandler.on_train_begin = on_train_begin
    shared.opened().has_trainer = 1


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
    shared.opened().has_trainer = 1


def _missing(framework: str, callbacks: list[Any]) -> list[Any]:
    """Our callback, unless the script sees to a stop by itself."""
    file = _without_wrapper
    with suppress(OSError, KeyError):  # no wrapper runs on this node
        file = shared.opened()
    try:
        if shared.handles(file.signal):
            return []
        attached = importlib.import_module("greentrain.integrations.auto_callback")
        return list(attached.missing_callbacks(framework, callbacks, file.trainers))
    except Exception as error:
        shared.say_once(
            f"The Trainer gets no callback, since {sys.executable} cannot load it ({error}). "
            "A stop will save the model and optimizer, but not a checkpoint that the Trainer "
            "resumes from. For that, install greentrain in that environment."
        )
        return []
