"""The setting `sensors="simulated:..."`. The GPU itself is loaded only if it is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.units import parse_seconds

if TYPE_CHECKING:
    from greentrain.hardware.simulated_gpu import SimulatedGpu
    from greentrain.settings import Settings

MAX_WORK_SECONDS = 3600.0
QUEUE_STEPS, MAX_QUEUE_STEPS = 2, 1000


class SimulationRequest(NamedTuple):
    model: str  # a key of MODELS
    work_seconds: float | None  # of an uncapped fp32 step; None takes the loop's own
    queue_steps: int


def requested(settings: Settings) -> SimulationRequest | None:
    """The simulated GPU that `sensors` asks for, if any."""
    names = [name for name in settings.sensors if name.lower().startswith("simulated")]
    if not names:
        return None
    from greentrain.hardware.simulated_gpu import MODELS

    if len(settings.sensors) > 1:
        raise SettingError(f"sensors: {names[0]} cannot be combined with other sensors")
    rest, plus, queue = names[0].lower().partition("+")
    head, at, duration = rest.partition("@")
    key = "a100" if head == "simulated" else head.removeprefix("simulated:")
    if key not in MODELS:
        raise SettingError(
            f"sensors: {names[0]!r} should look like 'simulated:a100' or 'simulated:a100@50ms', "
            f"with one of {', '.join(MODELS)}.{did_you_mean(key, MODELS)}"
        )
    try:
        work_seconds = parse_seconds(duration) if at else None
    except SettingError as error:
        raise SettingError(f"sensors: in {names[0]!r}, {error}") from None
    if work_seconds is not None and not 0 < work_seconds <= MAX_WORK_SECONDS:
        raise SettingError(f"sensors: the step in {names[0]!r} must be above zero, and at most 1 h")
    if plus and not (queue.isdecimal() and len(queue) < 9 and 1 <= int(queue) <= MAX_QUEUE_STEPS):
        raise SettingError(
            f"sensors: the queue in {names[0]!r} should be from '+1' to '+{MAX_QUEUE_STEPS}'"
        )
    return SimulationRequest(key, work_seconds, int(queue) if plus else QUEUE_STEPS)


def attach(settings: Settings, rank: int) -> SimulatedGpu | None:
    """This rank's simulated GPU, if `sensors` asks for one."""
    if (request := requested(settings)) is None:
        return None
    from greentrain.hardware.simulated_gpu import SimulatedGpu

    return SimulatedGpu(*request, rank)
