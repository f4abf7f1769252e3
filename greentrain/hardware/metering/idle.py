"""What a GPU draws when it has nothing to do, and whether it has ever had anything."""

from __future__ import annotations

from greentrain.core.gpus import find_gpu
from greentrain.hardware.metering.sampler import MeterSampler

_LEAST_UTILIZATION = 0.01
# An unused GPU's mean power is within this ratio of its lowest, and below this share of its cap.
_MOST_OVER_IDLE, _MOST_OF_CAP = 1.5, 0.4
_TICK_SECONDS = 1.0  # by which a counter may be ahead of the clock


def idle_watts(sampler: MeterSampler) -> float | None:
    """Its lowest reading, or else its model's figure. A rank's GPU rests while the agent starts."""
    known = find_gpu(sampler.sensor.name)
    return sampler.lowest_watts or (known.idle_watts if known else None)


def unused_watts(sampler: MeterSampler, now: float, seconds: float) -> float | None:
    """Its mean power over the `seconds` since it was zeroed, if it has done no work in them."""
    state, idle = sampler.state(now), idle_watts(sampler)
    if idle is None or state.joules is None or sampler.peak_utilization >= _LEAST_UTILIZATION:
        return None
    most_watts = _MOST_OVER_IDLE * idle
    if state.found_cap_watts:
        most_watts = min(most_watts, _MOST_OF_CAP * state.found_cap_watts)
    if state.joules > most_watts * (seconds + _TICK_SECONDS):
        return None
    return state.joules / seconds if seconds > _TICK_SECONDS else idle
