"""A loop of one's own on Megatron-Core. docs/guides/trainers.md covers Megatron-LM's loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state

from greentrain.integrations.loop import LoopMonitor
from greentrain.integrations.megatron.fp8 import EngineFp8
from greentrain.integrations.monitor import FIXED_BY, STATE_KEY
from greentrain.training.losses import READING_LOSS

_LOSS_KEYS = ("lm loss", "loss")


class MegatronMonitor(LoopMonitor):
    """Make it after `initialize_model_parallel`, with the model or its list of chunks.

    Call `step` once per iteration, also when the optimizer skipped it for an overflow.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        chunks = model if isinstance(model, list | tuple) else [model]
        super().__init__(chunks[0], **settings)
        self._switch.fp8 = self._fp8 = EngineFp8(chunks)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Evaluations and checkpoints see the model's configuration as it was built."""
        with super().phase(name), nullcontext() if name == "train" else self._fp8.suspended():
            yield

    def wrap_schedule(self, forward_backward: Callable[..., Any]) -> Callable[..., Any]:
        """For `get_forward_backward_func()`: takes counts and losses. `forward_only` is a phase."""

        def schedule(**kwargs: Any) -> Any:
            if kwargs.get("forward_only"):
                with self.phase("eval"):
                    results = forward_backward(**kwargs)
                with self.guard(READING_LOSS):
                    self.evaluated(_mean_loss(results))
                return results
            with self.guard("Counting a batch's tokens"):
                rows = kwargs["num_microbatches"] * kwargs["micro_batch_size"]
                self.add_rows(rows, kwargs["seq_length"])
                self.add_micro_batch(tokens=rows * kwargs["seq_length"], samples=rows)
            results = self._fp8.run(forward_backward, kwargs, partial(self.phase, "fp8 check"))
            if self._sees_loss and self.wants_loss:
                with self.guard(READING_LOSS):
                    self.add_loss(_mean_loss(results))
            return results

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
        self.watch_model(self._host, fixed=FIXED_BY["megatron"])

    def _optimizer_stepped(self) -> bool:
        return True


def _mean_loss(results: Any) -> Any:
    """From what the loss function returned for each micro-batch, which only the last stage has.

    Megatron-LM's gives the loss either as a mean, or as a sum and the number of its tokens.
    """
    values = list(results or ())
    if values and isinstance(values[0], Mapping):
        key = next((key for key in _LOSS_KEYS if key in values[0]), None)
        values = [item[key] for item in values if key in item]
    elif values and getattr(values[0], "ndim", None) != 0:
        return None  # such as the model's outputs
    if not values:
        return None
    if isinstance(values[0], tuple | list) or getattr(values[0], "shape", None) == (2,):
        return sum(value[0] for value in values) / sum(value[1] for value in values)
    return sum(values) / len(values)
