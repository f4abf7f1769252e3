"""The step model's fitted constants. benchmarks/plan_fit.py writes their values to fitted.json."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from greentrain.core.gpus import Gpu

FITTED_FILE = Path(__file__).with_name("fitted.json")


@dataclass(frozen=True)
class Constants:
    """The defaults are round guesses. A fit starts from them, and keeps those without data."""

    # The share of the 16-bit peak that wide matrix products reach, per family of GPU.
    matmul_a100: float = 0.7
    matmul_h100: float = 0.7
    matmul_mi250x: float = 0.7
    # The same for fused attention.
    attention_a100: float = 0.5
    attention_h100: float = 0.5
    # fp8's share of its peak, relative to the 16-bit share.
    fp8: float = 0.75
    # The width per GPU, and the tokens per microbatch, at which a product runs at half its rate.
    half_width: float = 200.0
    half_tokens: float = 200.0
    # How often a token's activation in a layer, and its logits, cross the memory bus.
    activation_passes: float = 100.0
    logit_passes: float = 10.0
    # The share of the rated bandwidth that a collective gets inside a node, and between nodes.
    link: float = 0.7
    network: float = 0.7
    # How many nodes reach each other at full bandwidth. A larger ring slows to one GPU's share.
    # Fabrics with 400 Gbit/s per GPU have a size of their own.
    island_nodes: float = 16.0
    island_nodes_400g: float = 16.0
    # What one hop of a collective between nodes takes, however little it carries.
    hop_seconds: float = 1e-5
    # When computing and traffic run side by side, the share of the shorter that is hidden.
    overlap: float = 0.7

    def kernel_shares(self, gpu: Gpu) -> tuple[float, float]:
        """Matrix products' and attention's share of the 16-bit peak."""
        matmuls = {"a100": self.matmul_a100, "h100": self.matmul_h100, "mi250x": self.matmul_mi250x}
        attentions = {"a100": self.attention_a100, "h100": self.attention_h100}
        family = kernel_family(gpu) or ""
        matmul = matmuls.get(family, sum(matmuls.values()) / len(matmuls))
        if gpu.name == "max1550-tile":
            matmul *= 256 / 419.5  # ALCF measures 256 TFLOP/s on a tile
        usual_ratio = sum(attentions.values()) / (self.matmul_a100 + self.matmul_h100)
        return matmul, attentions.get(family, matmul * usual_ratio)


def kernel_family(gpu: Gpu) -> str | None:
    """The measured GPU with the same chip, or None if the constants have to be borrowed."""
    chip = gpu.name.partition("-")[0]
    chip = "h100" if chip in ("h200", "gh200") else chip
    return chip if chip in ("a100", "h100", "mi250x") else None


@cache
def fitted() -> Constants:
    return msgspec.json.decode(FITTED_FILE.read_bytes(), type=Constants)
