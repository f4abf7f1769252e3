"""The Trainer's checkpoint from before a cooldown."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from greentrain.integrations.hooks import Changes
from greentrain.training.annealing.annealer import BEFORE_COOLDOWN

_MARK = f"greentrain-{BEFORE_COOLDOWN}"  # among the callbacks' states, in that checkpoint alone


def save_before_cooldown(trainer: Any) -> Path:
    """In a folder of its own, where neither rotation nor `resume_from_checkpoint=True` looks."""
    folder = Path(trainer._get_output_dir(trial=trainer._trial), BEFORE_COOLDOWN)
    with Changes() as changes:
        changes.hook(trainer, "_get_output_dir", lambda *args, **kwargs: str(folder))
        changes.hook(trainer, "_push_from_checkpoint", lambda *args, **kwargs: None)
        changes.set(trainer.args, "save_only_model", False)
        states = trainer.state.stateful_callbacks
        states[_MARK] = {}
        changes.callback(states.pop, _MARK)
        trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
    return folder / f"checkpoint-{trainer.state.global_step}"


def forget_a_deleted_best(state: Any) -> None:
    """At a resume. The cooldown's better models may have rotated this checkpoint's best away.

    The Trainer would still have to beat its score, and older releases would raise at the end.
    """
    is_before_cooldown = state.stateful_callbacks.pop(_MARK, None) is not None
    best = state.best_model_checkpoint
    if is_before_cooldown and state.best_global_step and not (best and Path(best).is_dir()):
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
