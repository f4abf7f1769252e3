"""What a power cap does to a training step: the one type for it, and the published curves.

A running job measures its own curve. These serve the planner, the advice and the simulated GPUs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from greentrain.core.energy import Lever
from greentrain.core.gpus import Gpu
from greentrain.core.numeric import interpolate


class Measured(NamedTuple):
    cap_watts: float
    step_seconds: float
    watts: float  # the mean of one GPU


@dataclass(frozen=True)
class Sweep:
    """One workload's step time and power at several caps. The highest cap counts as uncapped."""

    gpu: str
    workload: str
    gpus: int
    points: tuple[Measured, ...]  # by rising cap

    @property
    def name(self) -> str:
        return " on ".join(filter(None, (self.workload, self.gpu))) or "the sweep"

    @property
    def top(self) -> Measured:
        return self.points[-1]

    @property
    def lever(self) -> Lever | None:
        lowest, found = self.points[0].cap_watts, self.top.cap_watts
        return Lever("power_cap", found, lowest / found) if lowest < found else None

    def at(self, cap_watts: float) -> Measured:
        """Linear between measured caps, and flat beyond them."""
        columns = list(zip(*self.points, strict=True))
        return Measured(*(interpolate(cap_watts, columns[0], column) for column in columns))

    def slowdown(self, cap_watts: float) -> float:
        """A step's time under that cap, over its uncapped time."""
        return self.at(cap_watts).step_seconds / self.top.step_seconds

    def scaled(self, factor: float) -> Sweep:
        """The same curve on a GPU with `factor` times the watts."""
        points = (Measured(cap * factor, time, watts * factor) for cap, time, watts in self.points)
        return Sweep(self.gpu, self.workload, self.gpus, tuple(points))


def _sweep(gpu: str, *points: tuple[float, float, float]) -> Sweep:
    return Sweep(gpu, "", 1, tuple(Measured(*point) for point in points))


# fmt: off
# Medians of the busy workloads in the sweeps of You et al. (Zeus, NSDI 2023) and Chung et al.
# (Perseus, SOSP 2024), with an uncapped step as 1 s.
V100 = _sweep(
    "V100", (100, 1.75, 99), (125, 1.38, 121), (150, 1.16, 145), (175, 1.1, 165),
    (200, 1.05, 185), (225, 1.02, 206), (250, 1.0, 228),
)
A40 = _sweep(
    "A40", (100, 3.8, 107), (125, 2.47, 124), (150, 1.64, 145), (175, 1.22, 166), (200, 1.08, 188),
    (225, 1.03, 209), (275, 1.0, 245), (300, 1.0, 265),
)
A100_300W = _sweep(
    "A100", (175, 1.72, 166), (200, 1.4, 188), (225, 1.18, 211), (250, 1.08, 234),
    (275, 1.03, 254), (300, 1.0, 276),
)
PUBLISHED = (V100, A40, A100_300W)

# For any other GPU, in units of its default limit: within 2% of the median of the three down to
# a cap of 0.5, and extrapolated below. It draws 94% of its cap, and at most 92% of its limit.
TYPICAL = _sweep(
    "", (0.25, 4.4, 0.235), (0.4, 2.5, 0.376), (0.5, 1.64, 0.47), (0.58, 1.23, 0.545),
    (0.6, 1.19, 0.564), (0.7, 1.11, 0.658), (0.8, 1.06, 0.752), (0.9, 1.02, 0.846),
    (0.98, 1.004, 0.92), (1.0, 1.0, 0.92),
)
# fmt: on
LOWEST_LEVEL = 0.4  # no cap below this share of the limit is planned: too little was measured there
OFFERED_LEVELS = (0.9, 0.8, 0.7)
_BY_CARD = {"v100-pcie": V100, "v100-16gb-pcie": V100, "a40": A40, "a100-80gb-pcie": A100_300W}


def busy_sweep(gpu: Gpu) -> Sweep:
    """The published curve of that very card, or else the typical one at its limit."""
    return _BY_CARD.get(gpu.name) or TYPICAL.scaled(gpu.limit_watts)


def slowdown_range(level: float) -> tuple[float, float, float]:
    """The least, the typical and the most, under a cap of that share of the default limit."""
    typical = TYPICAL.slowdown(level)
    published = [sweep.slowdown(level * sweep.top.cap_watts) for sweep in PUBLISHED]
    return min(typical, *published), typical, max(typical, *published)
