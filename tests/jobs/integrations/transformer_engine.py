"""A stand-in for Transformer Engine, which needs CUDA, behind Megatron-Core's own switch."""

from contextlib import contextmanager
from unittest import mock

import torch
from megatron.core import fp8_utils, utils
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer import transformer_block


@contextmanager
def standing_in(model, spoils):
    """Yields a list of the formats and recipes with which Megatron enters FP8.

    The MLPs' last layers pass for the Engine's. In FP8, their output is far off if it `spoils`.
    """
    entered, inside = [], []

    @contextmanager
    def fp8_context(config, layer_number):
        entered.append((config.fp8, config.fp8_recipe))
        inside.append(True)
        yield
        inside.pop()

    class Linear(RowParallelLinear):
        __module__ = "transformer_engine.pytorch"

        def forward(self, hidden):
            output, bias = super().forward(hidden)
            noise = torch.randn_like(output)  # it draws in both precisions, as dropout does
            return output + noise * bool(inside and spoils), bias

    for name, layer in model.named_modules():
        if name.endswith("linear_fc2"):
            layer.__class__ = Linear
    with (
        mock.patch.object(fp8_utils, "HAVE_TE", True),
        mock.patch.object(utils, "is_te_min_version"),
        mock.patch.object(transformer_block, "get_fp8_context", fp8_context),
    ):
        yield entered
