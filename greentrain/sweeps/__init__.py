"""Finds the trial of a sweep that a Monitor starts in, so that a script needs no change for it.

A framework is looked at only if the script has imported it. Each has a file, whose `find` returns
the current trial and sees to it that the framework hears of a trial that was cut off.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from greentrain.core.errors import AllowanceSpentError
from greentrain.sweeps import job_arrays
from greentrain.sweeps.trial import Run, Trial, Warn, refusal

# Innermost first, as a study may run inside a job of Hydra's. By the module that runs the trials.
_FRAMEWORKS = {
    "optuna.study._optimize": "optuna",
    "ray.tune.trainable.function_trainable": "ray_tune",
    "hydra.core.utils": "hydra",
}
_inherited: list[Trial] = []


def current_trial() -> Trial | None:
    """The same object for as long as the trial lasts."""
    if _inherited:
        return _inherited[0]
    for theirs, ours in _FRAMEWORKS.items():
        if theirs in sys.modules:
            with suppress(Exception):  # a release that we do not know must still train
                if trial := import_module(f"{__name__}.{ours}").find():
                    return trial  # type: ignore[no-any-return]
    return None


def inherit(trial: Trial | None) -> None:
    """In a process that a trainer has started, the trial of the process that started it."""
    if trial and trial.is_parents:
        _inherited[:] = [trial]


@contextmanager
def starting(run: Run, warn: Warn) -> Iterator[Trial | None]:
    """Around a Monitor's start. The trial, if any, learns of the run or of its refusal."""
    trial = current_trial()
    try:
        yield trial
    except BaseException as error:
        if trial:
            trial.note_failed_start(error, warn)
        elif isinstance(error, AllowanceSpentError) and job_arrays.tags() and not run._world:
            warn(refusal(error).cause)
            raise job_arrays.TaskRefusedError(str(error)) from None
        raise
    if trial:
        trial.note_start(run, warn)
