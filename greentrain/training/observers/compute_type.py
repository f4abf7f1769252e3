"""The precision that a model really computes in, read from the graph of one backward pass.

The weights do not tell: autocast, FSDP and DeepSpeed all keep them in fp32. Hooks on modules would,
but they make `torch.compile` compile again. The graph is there for every model, and is only read.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

_ENTRY = "_engine_run_backward"  # in torch.autograd; every backward pass goes through it
_MAX_NODES = 2000
_PRODUCTS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Convolution", "CudnnRnn", "CompiledFunction")
_HALF_TYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
_AMPERE = 8  # NVIDIA's first generation with tf32 and bf16


def hook_backward(read: Callable[[Sequence[Any]], None]) -> Callable[[], None]:
    """Show `read` the outputs that each backward pass starts from. Returns what ends that."""
    autograd = sys.modules["torch.autograd"]
    run_backward = getattr(autograd, _ENTRY)

    def hook(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        read(outputs)
        return run_backward(outputs, *args, **kwargs)

    def unhook() -> None:
        if getattr(autograd, _ENTRY) is hook:
            setattr(autograd, _ENTRY, run_backward)

    if "torch._dynamo" in sys.modules:  # a compiled step may call backward itself
        disable = sys.modules["torch"].compiler.disable
        read, hook = disable(read), disable(hook, recursive=False)
    setattr(autograd, _ENTRY, hook)
    return unhook


class ComputeType:
    """Stands in for torch's entry to the backward pass, until the first call."""

    def __init__(self) -> None:
        self.precision: str | None = None  # None until it is seen, or if the graph does not tell
        self.has_bf16 = True  # the device has units for it
        self._unhook: Callable[[], None] | None = None

    def start(self) -> None:
        if not self._unhook and hasattr(sys.modules.get("torch.autograd"), _ENTRY):
            self._unhook = hook_backward(self._read)

    def close(self) -> None:
        if self._unhook:
            self._unhook()

    def _read(self, outputs: Sequence[Any]) -> None:
        self.close()
        if self.precision is None:
            with suppress(Exception):  # much of what is read is private to torch
                self.precision = self._precision_of(outputs)

    def _precision_of(self, outputs: Sequence[Any]) -> str | None:
        """Any 16-bit tensor settles it. For fp32, a matrix product must be seen to use it."""
        products = set()
        for node in _nodes(outputs):
            types = _tensor_types(node)
            if half := types & _HALF_TYPES.keys():
                return _HALF_TYPES[min(half)]
            if "torch.float32" in types and node.name().startswith(_PRODUCTS):
                products.add(node.name())
        if not products:
            return None
        torch, device = sys.modules["torch"], outputs[0].device
        if device.type == "cuda" and not torch.version.hip:
            self.has_bf16 = torch.cuda.get_device_capability(device)[0] >= _AMPERE
        by_cudnn = any(name.startswith(("Convolution", "Cudnn")) for name in products)
        uses_tf32 = matmul_uses_tf32() or (by_cudnn and device.type == "cuda")  # cuDNN's default
        return "tf32" if uses_tf32 and self.has_bf16 else "fp32"


def matmul_uses_tf32() -> bool:
    matmul, mode = sys.modules["torch"].backends.cuda.matmul, None
    with suppress(AttributeError, AssertionError):  # older releases raise either
        mode = matmul.fp32_precision
    return bool(mode == "tf32" if mode else matmul.allow_tf32)


def _nodes(outputs: Sequence[Any]) -> Iterator[Any]:
    """Those nearest to the loss."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    for count, node in enumerate(nodes):
        if count == _MAX_NODES:
            return
        yield node
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        nodes += earlier


def _tensor_types(node: Any) -> set[str]:
    """Of what a node gave. Compiled code shows its inner types only in what it has saved."""
    tensors = list(node._input_metadata)
    if node.name().startswith("CompiledFunction"):
        # Not `saved_tensors`, which would set off activation checkpointing's recomputation.
        tensors += [saved.data for saved in node._raw_saved_tensors]
    return {str(getattr(tensor, "dtype", "")) for tensor in tensors}
