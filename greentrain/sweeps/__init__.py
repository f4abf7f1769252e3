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
from greentrain.sweeps.trial import RefusedExitError, Run, Trial, Warn, refusal

_OPTUNA = "optuna.study._optimize"
# Innermost first, as a study may run inside a job of Hydra's. By the module that runs the trials.
_FRAMEWORKS = {
    _OPTUNA: "optuna",
    "ray.tune.trainable.function_trainable": "ray_tune",
    "ray.tune.trainable.trainable": "ray_trainable",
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


def is_pruning(error: object) -> bool:
    """Whether this is how a framework ends a trial that does not promise much. It is no failure."""
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def inherit(trial: Trial | None) -> None:
    """In a process that a trainer has started, the trial of the process that started it."""
    if trial and trial.is_parents:
        _inherited[:] = [trial]


@contextmanager
def starting(run: Run, warn: Warn) -> Iterator[Trial | None]:
    """Around a Monitor's start. The trial, if any, learns of the run or of its refusal."""
    trial, doubt = current_trial(), None
    if _OPTUNA in sys.modules and not _inherited:
        with suppress(Exception):
            doubt = import_module(f"{__name__}.optuna").doubt(trial)
    try:
        yield trial
    except BaseException as error:
        if doubt:
            doubt.note_failed_start(error, warn)
        if trial:
            trial.note_failed_start(error, warn)
        elif isinstance(error, AllowanceSpentError) and job_arrays.tags() and not run._world:
            warn(refusal(error).cause)
            raise RefusedExitError(str(error)) from None
        raise
    for one in filter(None, (trial, doubt)):
        one.note_start(run, warn)


def ended(run: Run) -> None:
    while run._trials:
        if trial := run._trials.pop()():
            trial.note_end(run)
