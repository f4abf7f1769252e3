"""What a GPU draws while it trains, and what a cap costs in time. All of it is estimated."""

from __future__ import annotations

from greentrain.control.interface import Range
from greentrain.core.gpus import Gpu
from greentrain.core.sweeps import drawn_share, slowdowns

_WAITING_SHARE = 0.3  # assumed: a GPU that waits in a collective spins, and is not idle


def slowdown(level: float) -> Range:
    return Range(*slowdowns(level))


def device_watts(gpu: Gpu, level: float, busy_share: float) -> float:
    busy = gpu.limit_watts * drawn_share(level)
    waiting = max(gpu.idle_watts, _WAITING_SHARE * gpu.limit_watts)
    return (busy_share * busy + (1 - busy_share) * waiting) / gpu.devices_per_package
