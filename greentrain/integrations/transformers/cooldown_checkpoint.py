"""The Trainer's checkpoint from before a cooldown."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from greentrain.integrations.hooks import Changes
from greentrain.training.annealing.annealer import BEFORE_COOLDOWN


def save_before_cooldown(trainer: Any) -> Path:
    """In a folder of its own, where neither rotation nor `resume_from_checkpoint=True` looks."""
    folder = Path(trainer._get_output_dir(trial=trainer._trial), BEFORE_COOLDOWN)
    with Changes() as changes:
        changes.hook(trainer, "_get_output_dir", lambda *args, **kwargs: str(folder))
        changes.hook(trainer, "_push_from_checkpoint", lambda *args, **kwargs: None)
        changes.set(trainer.args, "save_only_model", False)
        trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
    return folder / f"checkpoint-{trainer.state.global_step}"
