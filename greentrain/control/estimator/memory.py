"""What the controller carries across a resume."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.curve import MAX_LEVELS, Curve
from greentrain.control.estimator.kalman import LOG_ENERGY, LOG_TIME, Scatter
from greentrain.control.estimator.sampling import Window
from greentrain.control.types import Cooldown, Observation
from greentrain.core.energy import Lever

VERSION = 1
LEAST_SPENT_SHARE = 0.5  # of the memory's spending, that the ledger must show for it to be its own
# The shares by which a level, and all levels together, may have moved since they were measured.
RECALL_ERROR, RECALL_DRIFT = 0.002, 0.01
Positive = Annotated[float, Meta(gt=1e-12, lt=1e30)]


class KnownPoint(Struct, frozen=True, array_like=True):
    level: Annotated[float, Meta(gt=0, le=1)]
    steps: Annotated[int, Meta(ge=1, le=10**15)]
    seconds: Positive
    joules: Positive
    error: Annotated[float, Meta(ge=0, le=10)]


class Memory(Struct, frozen=True, kw_only=True):
    """Run directories and checkpoints store it, so its fields keep their names."""

    version: int = VERSION
    spent_joules: float = 0.0
    gpus: float = 0.0
    lever: Lever | None = None
    # Of the first precision only: each attempt decides anew whether it needs a lower one.
    points: Annotated[list[KnownPoint], Meta(max_length=MAX_LEVELS)] = []
    saved: Cost = NOTHING
    step_seconds: float = 0.0
    doubtful_seconds: float = 0.0  # that may have been lost beyond `saved`
    step_tokens: float = 0.0
    checkpoint: Cost | None = None
    checkpoint_step: int | None = None
    useless_precisions: list[str] = []
    precision_failed: bool = False
    cooldown: Cooldown = Cooldown()

    def belongs_to(self, first: Observation) -> bool:
        """The ledger may have lost its last minutes, but another run's memory is far off."""
        dearest = max((point.joules for point in self.points), default=0.0)
        return first.spent.joules >= max(LEAST_SPENT_SHARE * self.spent_joules, dearest)

    def describes(self, seen: Observation) -> bool:
        """The job's GPUs may not be known before its first step."""
        return seen.per_second.gpu_seconds in (0, self.gpus)


def read_memory(stored: Mapping[str, Any] | None) -> Memory:
    """An empty memory in place of one that is damaged, or of another version."""
    try:
        memory = msgspec.convert(stored, Memory)
    except (msgspec.ValidationError, TypeError, OverflowError):
        return Memory()
    checkpoint = memory.checkpoint or NOTHING
    amounts = (memory.step_seconds, memory.step_tokens, checkpoint.seconds, checkpoint.joules)
    total = memory.saved.seconds + memory.saved.joules + memory.spent_joules
    is_sound = all(0 <= amount < 1e30 for amount in amounts) and math.isfinite(total)
    return memory if memory.version == VERSION and is_sound else Memory()


def known_points(curve: Curve) -> Iterator[KnownPoint]:
    surest = min(curve.measured, key=curve.error, default=0)
    for index in curve.measured:
        step = curve.cost(index)
        error = max(curve.gap_error(index, surest, part) for part in (LOG_TIME, LOG_ENERGY))
        yield KnownPoint(curve.levels[index], curve.steps[index], step.seconds, step.joules, error)


def recalled_curve(points: Iterable[KnownPoint], was: Lever | None, lever: Lever | None) -> Curve:
    """Under another lever, only the point at level 1 still holds."""
    curve = Curve(lever)
    for point in sorted(points, key=lambda point: -point.level):
        if point.level == 1 or lever == was:
            variance = point.error**2 + RECALL_ERROR**2
            step = Cost(point.seconds, point.joules)
            curve.recall(Window(point.level, point.steps, step, Scatter(variance, 0.0, variance)))
    curve.filter.widen(common=RECALL_DRIFT**2)
    return curve
