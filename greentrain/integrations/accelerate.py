"""A loop of one's own under Accelerate."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from greentrain.core.errors import SettingError
from greentrain.integrations.hooks import Hook
from greentrain.integrations.loop import LoopMonitor
from greentrain.integrations.monitor import FIXED_BY, SHARED_TOKENS, STATE_KEY, Fixed

STATE_FILE = f"{STATE_KEY}.json"


class AccelerateMonitor(LoopMonitor):
    """Make it after `accelerator.prepare`. `save_state`, `load_state` and `log` then include it.

    Its state is a file of its own, since `register_for_checkpointing` would make checkpoints
    with and without greentrain refuse each other.
    """

    def __init__(self, accelerator: Any, model: Any, **settings: Any) -> None:
        super().__init__(accelerator, **settings)
        self._module = model
        self._changes.hook(accelerator, "save_state", self.as_phase("checkpoint"))
        # As Hooks, so that a pickled Accelerator does not take them along.
        save, load = Hook(self._save, _nothing), Hook(self._load, _nothing)
        self._changes.callback(accelerator.register_save_state_pre_hook(save).remove)
        self._changes.callback(accelerator.register_load_state_pre_hook(load).remove)
        self._log_energy_with("log", "values")
        self._see_loss_in_backward("loss")

    def _known_settings(self) -> dict[str, float | None]:
        tensor = getattr(self._module, "mp_world_size", None)  # a DeepSpeed engine has it
        tensor = tensor or parallel_size(self._host, "tp_size")
        return {"replicas": tensor * parallel_size(self._host, "cp_size")}

    def _started(self) -> None:
        self.sequence_parts = parallel_size(self._host, "sp_size")
        self.watch_model(self._module, fixed=fixed_precision(self._host))

    def _optimizer_stepped(self) -> bool:
        return bool(self._host.sync_gradients)

    def _save(self, inner: Any, models: Any, weights: Any, folder: str) -> None:
        host = self._host
        on_each_node = host.project_configuration.save_on_each_node
        if host.is_local_main_process if on_each_node else host.is_main_process:
            with self.guard("Saving the monitor's state"):
                Path(folder, STATE_FILE).write_text(json.dumps(self.state_dict()))

    def _load(self, inner: Any, models: Any, folder: str) -> None:
        path = Path(folder, STATE_FILE)
        if not path.exists():
            return
        try:
            self.load_state_dict(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise SettingError(f"cannot use {path}: {error}. Remove it to do without") from None


def _nothing(*args: Any) -> None:
    """What a copy of the Accelerator calls in place of our hooks."""


def parallel_size(accelerator: Any, name: str) -> int:
    return int(getattr(getattr(accelerator, "parallelism_config", None), name, None) or 1)


def fixed_precision(accelerator: Any) -> Fixed | None:
    """Why bf16 cannot be switched on, if it cannot."""
    if accelerator.distributed_type == "DEEPSPEED":
        return FIXED_BY["deepspeed"]
    if accelerator.distributed_type == "MEGATRON_LM" or parallel_size(accelerator, "sp_size") > 1:
        return SHARED_TOKENS
    mixed = accelerator.mixed_precision
    return None if mixed == "no" else Fixed(f"Accelerate already runs the model in {mixed}")
