"""What every way of training in FP8 has in common: the hardware, and the gap in the loss."""

from __future__ import annotations

import math
from typing import Any

from greentrain.control.types import LossGap
from greentrain.training.gpu.deferred import Deferred

ALIGNMENT = 16  # of the sides of a matrix, for the FP8 kernels
_AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")


class Fp8:
    """One library's FP8 training. It owns the running totals of the comparison with bf16."""

    needs_all_ranks = False  # whether ranks hang if only some of them have switched

    def __init__(self) -> None:
        self._gap: LossGap | None = None
        self._arriving: list[Deferred] = []

    @property
    def failure(self) -> str:
        """Why some work had to be done in the higher precision after all, if it had."""
        return ""

    def refusal(self, emulated: bool, started: bool) -> str | None:
        """Why it cannot be used. Until training has `started`, the model may still change."""
        raise NotImplementedError

    def set(self, on: bool, emulated: bool) -> None:
        raise NotImplementedError

    def loss_gap(self, step: int, loss: Any) -> LossGap | None:
        """The totals so far, without waiting for the GPU. `loss` is a recent step's."""
        if not self._arriving:
            self._arriving = [Deferred(value) for value in self._take_comparison(step, loss)]
        values = [value for one in self._arriving if (value := one.result()) is not None]
        if values and len(values) == len(self._arriving):
            (rise, usual, spoiled), was, self._arriving = values, self._gap or LossGap(), []
            if usual and math.isfinite(rise + usual):
                self._gap = LossGap(
                    was.rise + rise, was.loss + abs(usual), was.spoiled + (spoiled > 0)
                )
        return self._gap

    def _take_comparison(self, step: int, loss: Any) -> tuple[Any, ...]:
        """Since the last call: FP8's rise, the losses' sum, and spoiled layers. Or nothing."""
        raise NotImplementedError


def gpu_refusal() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "it needs an NVIDIA or AMD GPU with FP8 units, and torch sees none"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    fits = (
        gpu.gcnArchName.startswith(_AMD_WITH_FP8)
        if torch.version.hip
        else (gpu.major, gpu.minor) >= (8, 9)
    )
    return None if fits else no_fp8_units(gpu.name)


def no_fp8_units(gpu_name: str) -> str:
    return f"the {gpu_name} has no FP8 units, which came with Ada, Hopper and the MI300"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
