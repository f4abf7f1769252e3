"""The tokens that a Hugging Face model is trained on, where the trainer's batch does not show them.

GRPO's batch holds prompts as text, and the rows are generated within the step. Others, such as
ORPO, join theirs from several columns. All of them then pass the rows to the model with gradients
on, which generation and reference models do not.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from greentrain.integrations.batches import token_shape
from greentrain.integrations.hooks import Changes

_KEYS = ("input_ids", "inputs_embeds", "attention_mask")
_Call = tuple[str, dict[str, Any]]  # a module's path, and its inputs


class ModelInputs:
    def __init__(self, model: Any, changes: Changes) -> None:
        self._model, self._changes = model, changes
        self._calls: list[_Call] = []
        self._hooked = False

    def begin(self) -> None:
        """A model whose batches show their tokens never comes here, and so gets no hooks."""
        self._calls.clear()
        if self._hooked:
            return
        self._hooked = True
        # Inner ones too: a fused loss calls only the backbone, and PEFT bypasses the outermost.
        for name, module in self._model.named_modules(prefix="model"):
            if isinstance(module, PreTrainedModel) and module.main_input_name == "input_ids":
                note = partial(_note, self._calls, f"{name}.")
                hook = module.register_forward_pre_hook(note, with_kwargs=True)
                self._changes.callback(hook.remove)

    def take(self) -> list[dict[str, Any]]:
        """The batches since `begin`. What a model passes on to its own parts counts once."""
        calls = [(path, batch) for path, batch in self._calls if token_shape(batch)]
        self._calls.clear()
        paths = {path for path, _ in calls}
        return [batch for path, batch in calls if not path.startswith(tuple(paths - {path}))]


def _note(calls: list[_Call], path: str, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Plain enough for torch.compile to trace."""
    if torch.is_grad_enabled():
        batch = {key: kwargs.get(key) for key in _KEYS}
        if args:
            batch["input_ids"] = args[0]
        calls.append((path, batch))
