"""The callback that `greentrain run` adds to a Trainer.

The script did not ask for it, so it gives way to the script's own Monitor, and never raises if it
cannot start. After a stop, or if the allowance is spent, it ends the script before the next Trainer
begins: one that returned untrained would have its weights saved over the trained ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from greentrain.core.errors import AllowanceSpentError, GreentrainError
from greentrain.integrations.callback import MonitorCallback
from greentrain.integrations.hooks import Changes
from greentrain.settings import resolve_settings
from greentrain.sweeps.trial import refusal
from greentrain.training import lifecycle
from greentrain.training.log import inform, warn

if TYPE_CHECKING:
    from greentrain.launch.injected.shared import EarlierTrainers

# Ranks begin to train together. If some are not under the wrapper, they will never come.
_START_TIMEOUT = "60s"


def missing_callbacks(
    framework: str, callbacks: Iterable[Any], earlier: EarlierTrainers
) -> list[MonitorCallback]:
    if lifecycle.is_running() or any(isinstance(item, MonitorCallback) for item in callbacks):
        return []
    timeout = resolve_settings().given.get("start_timeout", _START_TIMEOUT)
    kind = import_module(f"greentrain.integrations.{framework}").GreenTrainCallback
    callback, hook = kind(start_timeout=timeout), Changes().hook
    hook(callback, "_begin", partial(_begin, callback, earlier))
    hook(callback, "on_save", partial(_name_the_checkpoint, callback))  # Lightning's does so itself
    return [callback]


def _begin(
    callback: Any,
    earlier: EarlierTrainers,
    begin: Callable[..., Any],
    /,
    step: int,
    state: Any,
    **known: Any,
) -> Any:
    """Stands in for the callback's `_begin`. It may return a monitor that was never started."""
    if lifecycle.is_running() and not callback.monitor.running:
        callback.monitor._expects_start = False  # another callback has started one since
        return callback.monitor
    if earlier.was_stopped:  # even if what is left of the reserve would pay for a few steps
        earlier.end_script()
    before = 0 if step else earlier.steps  # a new Trainer counts on from the last
    if (known.get("total_steps") or 0) > 0:
        known["total_steps"] += before
    try:
        monitor = begin(step, state, **known)
    except AllowanceSpentError as error:  # training on unmeasured would get around the allowance
        warn(refusal(error).cause)
        earlier.end_script()
    except GreentrainError as error:
        warn(f"The Trainer goes on without greentrain's callback: {error}.")
        return callback.monitor
    if monitor.should_stop or earlier.was_stopped:  # it may have waited for the one that stopped
        monitor.end(None)
        earlier.end_script()
    if before:
        callback._changes.hook(monitor, "resume_at", lambda resume, *_: resume(before, None))
    callback._changes.callback(_note_end, monitor, earlier)
    return monitor


def _note_end(monitor: Any, earlier: EarlierTrainers) -> None:
    earlier.steps = steps = monitor.steps
    earlier.was_stopped |= monitor.should_stop and steps != monitor.settings.total_steps


def _name_the_checkpoint(
    callback: Any, inner: Callable[..., Any], /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    monitor = callback.monitor
    stopped = monitor.should_stop and state.global_step < state.max_steps
    if stopped and state.is_world_process_zero and not monitor.settings.quiet:
        path = Path(args.output_dir, f"checkpoint-{state.global_step}")
        inform(f"Saved {path}; pass it to train() as resume_from_checkpoint to go on.")
    return inner(args, state, *more, **kwargs)
