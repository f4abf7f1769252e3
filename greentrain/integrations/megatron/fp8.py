"""Transformer Engine's FP8, which Megatron enters in each forward pass if `config.fp8` is set."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core import fp8_utils, utils
from megatron.core.enums import Fp8Recipe
from megatron.core.tensor_parallel import random

from greentrain.training.precision.fp8 import ALIGNMENT, Fp8, gpu_refusal

# A comparison costs a forward pass. The first ones thin out, as the lead hears only now and then.
FIRST_COMPARISONS, COMPARE_EVERY = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64), 200
# Settings for which Megatron prepares its layers in one precision, when it builds them.
_FIXED_AT_BUILD = {
    "fp8": "the model already runs in FP8",
    "fp4": "the model already runs in FP4",
    "fp16": "the model runs in fp16, not bf16",
    "moe_grouped_gemm": "grouped experts are padded for FP8 only if they are built for it",
    "tp_comm_overlap": "the buffers of tp_comm_overlap are made for one precision",
}


class EngineFp8(Fp8):
    """Owns the FP8 fields of the configurations of a rank's model chunks."""

    needs_all_ranks = True  # their collectives differ in FP8

    def __init__(self, chunks: Sequence[Any]) -> None:
        super().__init__()
        self._modules = [module for chunk in chunks for module in chunk.modules()]
        configs = (module.config for module in self._modules if hasattr(module, "config"))
        self._configs = list({id(one): one for one in configs if hasattr(one, "fp8")}.values())
        self._recipes: list[Any] | None = None  # as they were found, while FP8 is on
        self._steps = 0
        self._comparison: tuple[Any, ...] = ()

    def refusal(self, emulated: bool, started: bool) -> str | None:
        if not emulated and (reason := gpu_refusal()):
            return reason
        if not (fp8_utils.HAVE_TE and utils.is_te_min_version("2.2.0")):
            return "Megatron needs Transformer Engine 2.2 or later for it"
        for config in self._configs:
            if name := next((name for name in _FIXED_AT_BUILD if getattr(config, name)), None):
                return _FIXED_AT_BUILD[name]
            if config.cuda_graph_impl != "none":
                return "a captured CUDA graph ignores the switch"
            if config.recompute_granularity == "selective" and (
                {"layernorm", "moe_act"} & set(config.recompute_modules or ())
            ):
                return "recomputing layernorm or moe_act needs layers that were built for FP8"
        weights = [
            weight
            for module in self._modules
            if any(
                kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__
            )
            for weight in module.parameters(recurse=False)
            if weight.ndim == 2
        ]
        if not weights:
            return "the model has none of Transformer Engine's layers; build it with their spec"
        if any(side % ALIGNMENT for weight in weights for side in weight.shape):
            return f"the sizes of some weights are not multiples of {ALIGNMENT} on this rank"
        return None

    def set(self, on: bool, emulated: bool) -> None:
        self._apply(on)
        self._steps = 0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        was_on = self._recipes is not None
        self._apply(False)
        try:
            yield
        finally:
            if was_on:
                self._apply(True)

    def run(self, schedule: Callable[..., Any], arguments: dict[str, Any], phase: Any) -> Any:
        """A training step's passes. Now and then its batches are repeated in bf16, in a `phase`."""
        if self._recipes is None:
            return schedule(**arguments)
        config = self._configs[0]
        parts = config.tensor_model_parallel_size if config.sequence_parallel else 1
        tokens = arguments["micro_batch_size"] * arguments["seq_length"]
        if tokens % (ALIGNMENT * parts * config.context_parallel_size):
            with self.suspended():  # Transformer Engine would raise
                return schedule(**arguments)
        self._steps += 1
        if self._steps not in FIRST_COMPARISONS and self._steps % COMPARE_EVERY:
            return schedule(**arguments)
        states = random._get_all_rng_states()
        step = _RepeatableStep(arguments["forward_step_func"])
        arguments = {**arguments, "forward_step_func": step}
        result, in_fp8 = schedule(**arguments), step.rewind()
        with phase(), random._fork_rng(), self._buffers_kept(), torch.no_grad():
            random._set_all_rng_states(*states)  # for the same dropout
            schedule(**{**arguments, "forward_only": True})
        if in_bf16 := step.rewind():  # on the last stage
            self._comparison = sum(in_fp8) - sum(in_bf16), sum(in_bf16), 0
        return result

    def _take_comparison(self, step: int, loss: Any) -> tuple[Any, ...]:
        comparison, self._comparison = self._comparison, ()
        return comparison

    def _apply(self, on: bool) -> None:
        if on and self._recipes is None:
            self._recipes = [config.fp8_recipe for config in self._configs]
            for config in self._configs:
                config.fp8 = "hybrid"
                if config.fp8_recipe == Fp8Recipe.delayed:  # the default; it has a state to save
                    config.fp8_recipe = Fp8Recipe.tensorwise
        elif not on and self._recipes is not None:
            for config, recipe in zip(self._configs, self._recipes, strict=True):
                config.fp8, config.fp8_recipe = None, recipe
            self._recipes = None

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        own = partial(torch.nn.Module.buffers, recurse=False)  # Megatron's DDP reuses the name
        buffers = (buffer for module in self._modules for buffer in own(module))
        saved = [(buffer, buffer.clone()) for buffer in buffers]
        try:
            yield
        finally:
            for buffer, value in saved:
                buffer.data.copy_(value)


class _RepeatableStep:
    """A `forward_step_func` that notes its losses, and after `rewind` reads the same data again."""

    def __init__(self, forward_step: Callable[..., Any]) -> None:
        self._forward_step = forward_step
        self._data: defaultdict[int, _RecordedData] = defaultdict(_RecordedData)  # by iterator
        self._losses: list[Any] = []

    def __call__(self, data: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        recorded = None if data is None else self._data[id(data)].reading(data)
        output, loss_func = self._forward_step(recorded, model, *args, **kwargs)
        return output, loss_func and partial(self._note, loss_func)

    def rewind(self) -> list[Any]:
        """Returns the losses so far."""
        for data in self._data.values():
            data.repeats = True
        losses, self._losses = self._losses, []
        return losses

    def _note(self, loss_func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = loss_func(*args, **kwargs)
        self._losses.append(results[0].detach().float().clone())  # Megatron scales it in place
        return results


class _RecordedData:
    """Stands for a data iterator, or any object whose methods give batches."""

    def __init__(self) -> None:
        self.repeats = False
        self._source: Any = None
        self._results: deque[Any] = deque()

    def reading(self, source: Any) -> _RecordedData:
        self._source = source
        return self

    def __iter__(self) -> _RecordedData:
        return self

    def __next__(self) -> Any:
        return self._call(next, self._source)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._source, name)
        return partial(self._call, value) if callable(value) else value

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.repeats:
            return self._results.popleft()
        result = function(*args, **kwargs)
        self._results.append(copy.copy(result))  # a step may take keys out of its batch
        return result
