"""FP8 for a model's linear layers, with torchao's tensorwise recipe.

torchao would replace the modules. Here only their `forward` is replaced, and only while FP8 is on,
so parameters, hooks, sharding and the state dict stay as they are.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from types import MethodType
from typing import Any

from greentrain.training.observers.compute_type import hook_backward
from greentrain.training.precision.fp8 import ALIGNMENT, Fp8, first_line, gpu_refusal

# The shortest side of a weight that is converted. Below it, the casts outweigh the gain.
LEAST_SIDE, LEAST_EMULATED_SIDE = 768, 32
_ROW_STRIDE = 7919  # a prime, so that the rows do not share one place in their sequences
_ADAPTERS = ("lora_", "adapter")
_REPLACED = ("forward", "_replicate_for_data_parallel")


class Fp8Linears(Fp8):
    """Owns the replaced methods of the layers of `models`."""

    def __init__(self) -> None:
        super().__init__()
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kernel: _Kernel | None = None
        self._undo = ExitStack()
        self._compared_step: int | None = None
        self._losses: Any = None  # the sum of what `backward` was called on, since that step

    def refusal(self, emulated: bool, started: bool) -> str | None:
        if not emulated and (reason := gpu_refusal()):
            return reason
        if find_spec("torchao") is None:
            return "it needs torchao; run `pip install torchao`, or install the fp8 extra"
        if _forbids_recompiling():
            return "torch.compile has been told to fail rather than recompile"
        if not self.models:
            return "no model was wrapped; add `model = monitor.wrap(model)`" if started else None
        layers = self._layers(emulated)
        if not layers:
            return (
                "the model has no plain linear layer, apart from its head, whose sizes are "
                f"multiples of {ALIGNMENT} and at least {_least_side(emulated)}"
            )
        device = layers[0].weight.device
        is_placed = device.type == "cuda" or (emulated and device.type == "cpu")
        try:
            self._kernel = self._kernel or _Kernel(emulated)
            if is_placed:
                self._kernel.prepare(device)
        except Exception as error:
            return f"torchao does not work here ({first_line(error)})"
        return "the model's weights are not on a GPU" if started and not is_placed else None

    def set(self, on: bool, emulated: bool) -> None:
        self._undo.close()
        self._compared_step = None
        if not on or self._kernel is None:
            return
        kernel, layers = self._kernel, self._layers(emulated)
        kernel.prepare(layers[0].weight.device)
        kernel.prepare_compiler()
        kernel.is_on = True
        self._undo.callback(setattr, kernel, "is_on", False)  # for copies of the model
        _protect_compilation(self._undo)
        self._undo.callback(hook_backward(self._add_loss))
        for layer in layers:
            for name in _REPLACED:
                vars(layer)[name] = MethodType(getattr(kernel, name), layer)
            self._undo.callback(_restore, weakref.ref(layer), kernel)

    @property
    def failure(self) -> str:
        return self._kernel.failure if self._kernel else ""

    def _take_comparison(self, step: int, loss: Any) -> tuple[Any, ...]:
        if loss is None or not (self._kernel and self._kernel.is_on):
            return ()
        since, self._compared_step = self._compared_step, step
        slope, spoiled = self._kernel.take_sums()
        losses, self._losses = self._losses, None
        if since is None:
            return ()
        # The slope grows from about zero, without FP8's error, to this. So the rise is half of it.
        return slope / 2, loss * (step - since) if losses is None else losses, spoiled

    def _add_loss(self, outputs: Any) -> None:
        """The slope has the scale of these. A loss given to `step` may be a micro-batch's share."""
        import torch

        with suppress(Exception):
            is_nested = torch._C._current_graph_task_id() != -1  # by reentrant checkpointing
            if len(outputs) == 1 and outputs[0].numel() == 1 and not is_nested:
                size = outputs[0].detach().float().abs().sum()
                self._losses = size if self._losses is None else self._losses + size

    def _layers(self, emulated: bool) -> list[Any]:
        found = (layer for model in self.models for layer in _layers(model, _least_side(emulated)))
        return list(dict.fromkeys(found))


class _Kernel:
    """What the layers share. torch.compile traces `forward`, so that is plain tensor code."""

    def __init__(self, emulated: bool) -> None:
        import torch

        from greentrain.training.precision import fp8_product

        self.is_on, self.failure = False, ""
        self._product = product = fp8_product.fp8_product(emulated, self._fail)
        self._row_count, errors = fp8_product.COMPARED_ROWS, fp8_product.ERRORS

        # A pickle names a method by its function's name, and so gets the layer's own.
        def forward(layer: Any, input: Any) -> Any:
            plain = type(layer).forward
            if not (self.is_on and _is_training(layer)) or input.numel() == 0:
                return plain(layer, input)
            kind, weight = input.device.type, layer.weight
            dtype = (
                torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
            )
            try:
                if dtype == torch.float16:
                    raise TypeError("the model runs in fp16, not bf16")
                rows = input.reshape(-1, input.shape[-1]).to(dtype)
                weight = weight if isinstance(layer, torch.nn.Linear) else weight.t()
                output = product(rows, weight, layer.bias, self.probe, self.rows)
                return output.reshape(*input.shape[:-1], -1)
            except errors as error:
                failure = first_line(error)
            output = plain(layer, input)  # if this fails too, the error is the model's own
            self.failure = failure  # the other layers go on, as a recomputation must match
            return output

        def _replicate_for_data_parallel(layer: Any) -> Any:
            """nn.DataParallel copies attributes, so each replica would run the original."""
            self.failure = "nn.DataParallel does not pass it on to its copies"
            replica = type(layer)._replicate_for_data_parallel(layer)
            del vars(replica)["forward"]
            return replica

        self.forward, self._replicate_for_data_parallel = forward, _replicate_for_data_parallel
        self.probe: Any = None
        self._has_prepared_compiler = False

    def prepare(self, device: Any) -> None:
        """Raises unless torchao can run both passes there."""
        import torch

        if self.probe is not None and self.probe.device == device:
            return
        probe = torch.zeros(2, dtype=torch.float32, device=device, requires_grad=True)
        probe.grad = torch.zeros_like(probe)  # CUDA graphs reuse the memory of theirs
        self.rows = torch.arange(self._row_count, device=device) * _ROW_STRIDE
        self._try_out(self._product, probe)
        self.probe = probe

    def prepare_compiler(self) -> None:
        """Raises if Inductor is in use and cannot compile FP8.

        That would end the job under `fullgraph=True`, and in any backward pass.
        """
        import torch
        from torch._dynamo import config
        from torch._dynamo.utils import counters

        if self._has_prepared_compiler:
            return
        if counters["inductor"]:
            self._try_out(torch.compile(self._product, fullgraph=True), self.probe)
        config.cache_size_limit *= 2  # for good, since FP8's graphs stay in the cache
        self._has_prepared_compiler = True

    def _try_out(self, product: Any, probe: Any) -> None:
        import torch

        rows, weight = (
            torch.ones(size, 32, dtype=torch.bfloat16, device=probe.device, requires_grad=True)
            for size in (17, 32)
        )
        with torch.enable_grad():
            output = product(rows, weight, None, probe, self.rows)
        with torch.no_grad():  # not by autograd's engine, where it would pass for the model's
            output.grad_fn.apply(torch.ones_like(output))
        if failure := self.failure:
            self.failure = ""
            raise RuntimeError(failure)

    def _fail(self, error: Exception) -> None:
        self.failure = first_line(error)

    def take_sums(self) -> Any:
        """Over the backward passes since the last call. Other rows are compared next."""
        sums = self.probe.grad.clone()
        self.probe.grad.zero_()
        self.rows += self._row_count * _ROW_STRIDE + 1
        return sums


def _is_training(layer: Any) -> bool:
    """Not by `layer.training` alone, since many a pretrained model is trained in eval mode."""
    import torch

    if torch.is_grad_enabled():
        return True
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    # Reentrant checkpointing first runs a layer without gradients of either kind.
    return bool(layer.training and not torch._C._is_fwd_grad_enabled())


def _protect_compilation(undo: ExitStack) -> None:
    """What fails to compile in FP8 runs uncompiled, and is compiled again once FP8 is off."""
    import torch
    from torch._dynamo import config
    from torch._dynamo.utils import counters

    def failures() -> int:
        return int(counters["frames"]["total"] - counters["frames"]["ok"])

    before = failures()
    undo.callback(lambda: torch.compiler.reset() if failures() > before else None)
    undo.enter_context(config.patch(suppress_errors=True))


def _forbids_recompiling() -> bool:
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        return False
    stance = getattr(getattr(dynamo.eval_frame, "_stance", None), "stance", None)
    return bool(dynamo.config.error_on_recompile or stance == "fail_on_recompile")


def _restore(reference: weakref.ref[Any], kernel: _Kernel) -> None:
    attributes = getattr(reference(), "__dict__", {})
    for name in _REPLACED:  # someone else may have wrapped it since
        if getattr(attributes.get(name), "__func__", None) is getattr(kernel, name):
            del attributes[name]


def _least_side(emulated: bool) -> int:
    return LEAST_EMULATED_SIDE if emulated else LEAST_SIDE


def _layers(model: Any, least_side: int) -> Iterator[Any]:
    import torch

    linear = {name: module for name, module in model.named_modules() if _sides(module)}
    embeddings = (one for one in model.modules() if isinstance(one, torch.nn.Embedding))
    tied = {id(one.weight) for one in embeddings}
    for name, layer in list(linear.items())[:-1]:  # the last one is taken for the output head
        weight = getattr(layer, "weight", None)
        is_head = name.endswith("head") or id(weight) in tied
        fits = all(side % ALIGNMENT == 0 and side >= least_side for side in _sides(layer))
        is_adapter = any(word in name.lower() for word in _ADAPTERS)
        if fits and not (is_head or is_adapter) and _is_plain(layer, weight):
            yield layer


def _sides(module: Any) -> tuple[int, ...]:
    """Of a linear layer's weight, which may be sharded. GPT-2's are Transformers' Conv1D."""
    import torch

    if isinstance(module, torch.nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if _is_conv1d(type(module)) else ()


def _is_conv1d(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_plain(layer: Any, weight: Any) -> bool:
    """Not quantised, converted or wrapped already, nor split by tensor parallelism."""
    import torch

    kind = type(layer)
    if "forward" in vars(layer) or not (
        kind.forward is torch.nn.Linear.forward or _is_conv1d(kind)
    ):
        return False
    if isinstance(layer, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False  # MultiheadAttention reads its weight, and never calls it
    mesh_names = getattr(getattr(weight, "device_mesh", None), "mesh_dim_names", None) or ()
    is_dense = type(weight).__name__ in ("Parameter", "Tensor", "DTensor")
    return is_dense and "tp" not in mesh_names and weight.dtype in (torch.float32, torch.bfloat16)
