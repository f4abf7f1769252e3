"""A loop of one's own on Megatron-Core. docs/guides/trainers.md covers Megatron-LM's loop."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state

from greentrain.integrations.loop import LoopMonitor
from greentrain.integrations.monitor import STATE_KEY
from greentrain.training.precision import FIXED_ENGINES


class MegatronMonitor(LoopMonitor):
    """Make it after `initialize_model_parallel`, with the model or its list of chunks.

    Call `step` once per iteration, also when the optimizer skipped it for an overflow.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        super().__init__(model[0] if isinstance(model, list | tuple) else model, **settings)

    def wrap_schedule(self, forward_backward: Callable[..., Any]) -> Callable[..., Any]:
        """For `get_forward_backward_func()`: counts tokens, and makes `forward_only` a phase."""

        def schedule(**kwargs: Any) -> Any:
            if kwargs.get("forward_only"):
                with self.phase("eval"):
                    return forward_backward(**kwargs)
            with self.guard("Counting a batch's tokens"):
                rows = kwargs["num_microbatches"] * kwargs["micro_batch_size"]
                self.add_rows(rows, kwargs["seq_length"])
                self.add_micro_batch(tokens=rows * kwargs["seq_length"])
            return forward_backward(**kwargs)

        self._counts_by_itself = True
        return schedule

    def save_checkpoint(self, sharded_state_dict: Any, folder: Any, **options: Any) -> Any:
        """`dist_checkpointing.save` as a checkpoint phase, with the monitor's state added."""
        state = {**sharded_state_dict, STATE_KEY: self.saved_state()}
        with self.phase("checkpoint"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            return dist_checkpointing.save(state, str(folder), **options)

    def load_checkpoint(self, sharded_state_dict: Any, folder: Any, **options: Any) -> Any:
        """`dist_checkpointing.load`. The monitor takes its state, and the rest is returned."""
        loaded = dist_checkpointing.load(sharded_state_dict, str(folder), **options)
        state = loaded[0] if isinstance(loaded, tuple) else loaded  # some `strict` modes add keys
        self.resume_at(None, state.pop(STATE_KEY, None))
        return loaded

    def _known_settings(self) -> dict[str, float | None]:
        # The schedule is given the whole sequence, so context-parallel ranks are replicas too.
        readers = parallel_state.get_data_parallel_world_size()
        return {
            "replicas": torch.distributed.get_world_size() // readers if readers else None,
            "stage": parallel_state.get_pipeline_model_parallel_rank() if readers else None,
        }

    def _started(self) -> None:
        self.watch_model(self._host, fixed=FIXED_ENGINES["megatron"])

    def _optimizer_stepped(self) -> bool:
        return True
