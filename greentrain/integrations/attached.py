"""The callback that `greentrain run` adds to a Trainer. The script did not ask for it, so it gives
way to the script's own, and never raises for want of a run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from greentrain.errors import GreentrainError
from greentrain.integrations.callback import MonitorCallback
from greentrain.integrations.hooks import Changes
from greentrain.settings import resolve_settings
from greentrain.training import lifecycle
from greentrain.training.speech import inform, warn

# Ranks begin to train together. If some are not under the wrapper, they will never come.
_START_TIMEOUT = "60s"


def missing_callbacks(framework: str, callbacks: Iterable[Any]) -> list[MonitorCallback]:
    if lifecycle.is_running() or any(isinstance(item, MonitorCallback) for item in callbacks):
        return []
    timeout = resolve_settings().given.get("start_timeout", _START_TIMEOUT)
    kind = import_module(f"greentrain.integrations.{framework}").GreenTrainCallback
    callback, hook = kind(start_timeout=timeout), Changes().hook
    hook(callback, "_begin", partial(_begin, callback))
    hook(callback, "on_save", partial(_name_the_checkpoint, callback))  # Lightning's does so itself
    return [callback]


def _begin(callback: Any, begin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A monitor that has not started does nothing."""
    if lifecycle.is_running() and not callback.monitor.running:
        callback.monitor._expects_start = False  # another callback has started one since
        return callback.monitor
    try:
        return begin(*args, **kwargs)
    except GreentrainError as error:
        warn(f"The Trainer goes on without greentrain's callback: {error}.")
        return callback.monitor


def _name_the_checkpoint(
    callback: Any, inner: Callable[..., Any], /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    monitor = callback.monitor
    stopped = monitor.should_stop and state.global_step < state.max_steps
    if stopped and state.is_world_process_zero and not monitor.settings.quiet:
        path = Path(args.output_dir, f"checkpoint-{state.global_step}")
        inform(f"Saved {path}; pass it to train() as resume_from_checkpoint to go on.")
    return inner(args, state, *more, **kwargs)
