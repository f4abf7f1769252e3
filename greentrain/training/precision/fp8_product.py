"""A linear layer's products in FP8, by torchao's tensorwise recipe, and their effect on the loss.

Some rows of each batch are also computed in the higher precision. The backward pass weighs the
difference by the gradient of those rows, which gives the slope of the loss along FP8's error: for
any loss, and with no second pass through the model. A slope says nothing of a large error, so
layers that have one are counted too. Both add up in the gradient of a tensor of ours, the probe.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear

COMPARED_ROWS = 128  # of each input: 1.6% of a forward pass over 8,192 tokens
SPOILED_RATIO = 0.5  # a layer is spoiled if most rows are off by this share; 0.04 is usual
# Not Exception: activation checkpointing ends a recomputation by raising one.
ERRORS = (RuntimeError, TypeError, ValueError, AssertionError)


def fp8_product(emulated: bool, on_error: Callable[[Exception], None]) -> Callable[..., Any]:
    """Like `linear`, with two more arguments: the probe, and the rows to compare.

    What fails in FP8, in either pass, is reported and done in the type of the rows. Unlike
    torchao's own function, it keeps and computes only what a plain layer would.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import GemmInputRole

    config = Float8LinearConfig(emulate=emulated, pad_inner_dim=True)  # any number of tokens
    # Converting one layer also sets up the compiler for torchao's kernels.
    twin = convert_to_float8_training(torch.nn.Linear(1, 1, device="meta"), config=config)

    def cast(tensor: Any, role: str) -> Any:
        dtype = getattr(config, f"cast_config_{role}").target_dtype
        return hp_tensor_to_float8_dynamic(
            tensor, dtype, twin.linear_mm_config, gemm_input_role=GemmInputRole(role)
        )

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, rows: Any, weight: Any, bias: Any, probe: Any, index: Any) -> Any:
            bias = None if bias is None else bias.to(rows.dtype)
            exact = linear(rows[index], weight.to(rows.dtype)).float()
            try:
                output = torch.mm(cast(rows, "input"), cast(weight.t(), "weight"))
                error = output[index].float() - exact
                output = output if bias is None else output + bias
            except ERRORS as failure:
                output = linear(rows, weight.to(rows.dtype), bias)  # or the model is at fault
                error = torch.zeros_like(exact)
                on_error(failure)
            is_wrong = error.norm(dim=1) > SPOILED_RATIO * exact.norm(dim=1)
            is_spoiled = (is_wrong.sum() > COMPARED_ROWS // 2).float()
            # The same after a failure, since a recomputation must match.
            kept_rows = rows if ctx.needs_input_grad[1] else None
            ctx.save_for_backward(kept_rows, weight, index, error, is_spoiled)
            return output

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            rows, weight, index, error, is_spoiled = ctx.saved_tensors
            needs_rows, needs_weight, needs_bias = ctx.needs_input_grad[:3]

            def products(convert: Callable[[Any, str], Any]) -> tuple[Any, Any]:
                left = convert(gradient, "grad_output")
                return (
                    torch.mm(left, convert(weight, "weight")) if needs_rows else None,
                    torch.mm(left.t(), convert(rows, "input")) if needs_weight else None,
                )

            def plain(tensor: Any, role: str) -> Any:
                return tensor.to(gradient.dtype)

            try:  # gradients are on for a second derivative, which torchao lacks
                results = products(plain if torch.is_grad_enabled() else cast)
            except ERRORS as failure:
                results = products(plain)
                on_error(failure)
            slope = (gradient[index] * error).sum() * gradient.shape[0] / COMPARED_ROWS
            sums = torch.stack([slope, is_spoiled]).detach()  # the one way out of a compiled graph
            return *results, gradient.sum(0) if needs_bias else None, sums, None

    traced: Any = torch.compiler.allow_in_graph(Product)  # type: ignore[no-untyped-call]

    def product(rows: Any, weight: Any, bias: Any, probe: Any, index: Any) -> Any:
        is_trained = any(one is not None and one.requires_grad for one in (rows, weight, bias))
        probe = (probe if is_trained else probe.detach()).to(rows.device)
        return traced.apply(rows, weight, bias, probe, index.to(rows.device) % rows.shape[0])

    return product
