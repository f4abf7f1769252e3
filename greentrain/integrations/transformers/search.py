"""What `Trainer.hyperparameter_search` needs beyond any other sweep.

It trains every trial with the same callback, scores one after its training has ended, and has
each rank but the first wait for exactly `n_trials` trials.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from greentrain.integrations.hooks import Changes
from greentrain.sweeps import current_trial


def is_searching(trainer: Any) -> bool:
    return getattr(trainer, "hp_search_backend", None) is not None and trainer._trial is not None


def prepare_trial(trainer: Any) -> None:
    """Before the start. The run_dir is left to the training that usually follows the search."""
    if trial := current_trial():
        trial.shares_run_dir, trial.stops_sweep = True, trainer.args.world_size == 1


def leave_unscored(trainer: Any, ends_sweep: bool) -> None:
    """Without an objective, the search would evaluate the model, which no budget has room for."""
    if getattr(trainer, "objective", None) is None:
        trainer.objective = math.nan
    if ends_sweep and trainer.args.world_size > 1:
        _skip_remaining_trials(trainer)


def _skip_remaining_trials(trainer: Any) -> None:
    """On every rank, until the Trainer is used for something else."""
    changes = Changes()

    def train(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("trial") is None:
            return other_use(inner, *args, **kwargs)
        trainer.objective = math.nan
        if hasattr(kwargs["trial"], "study"):  # the other ranks have a copy without one
            raise sys.modules["optuna"].TrialPruned
        return None

    def other_use(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        changes.close()
        return inner(*args, **kwargs)

    changes.hook(trainer, "train", train)
    changes.hook(trainer, "hyperparameter_search", other_use)
