"""`power_limit`: the highest mean level at which the whole job stays under its ceiling."""

from __future__ import annotations

import math

from greentrain.control.estimator.sampling import TICK_SECONDS, WARM_UP_STEPS
from greentrain.control.types import Notice, Observation
from greentrain.core.energy import Lever
from greentrain.core.formatting import format_power
from greentrain.settings import Settings

AIM = 0.992  # of the limit
RAISE_BELOW = 0.983
# Until a draw is measured: a GPU may exceed its cap by this much, and its host adds this much.
OVERSHOOT, HOST_SHARE = 1.1, 0.5
SETTLE_SECONDS = 2.0
SHORTEST_SPAN_SECONDS = 2.0
SPAN_SECONDS = (5.0, 30.0)  # a span grows with the time under one level, and so gets more exact
PEAK_FADES = 0.998  # in each span
FIRST_PATIENCE_STEPS = 2


class Ceiling:
    """Goes down as soon as a few seconds are over the limit, and up only after whole steps."""

    def __init__(self, settings: Settings, limit_watts: float) -> None:
        self.top = 1.0
        self.reason = ""
        self.notices: list[Notice] = []
        self.is_steady = False  # measured, with no room left to raise
        self._settings = settings
        self._limit = limit_watts
        self._lever: Lever | None = None
        self._level: float | None = None
        self._since = (0.0, 0)  # the time and step at which `_level` was first seen
        self._span: tuple[float, float] | None = None  # the time and joules at its start
        self._peak_watts = 0.0
        self._patience = FIRST_PATIENCE_STEPS
        self._raised = False
        self._said = False

    def observe(self, seen: Observation, may_raise: bool) -> None:
        if seen.lever != self._lever:
            self._lever, self._level, self.is_steady = seen.lever, None, False
            self.top = 1.0 if seen.lever is None else self._first_top(seen, seen.lever)
            self.reason = f"the caps add up to {self._name}, until the draw is measured"
        elif seen.level is None or seen.level != self._level:
            self._level, self._since = seen.level, (seen.time, seen.finished_step)
            self._span, self._peak_watts = None, 0.0
        elif self._span is None:
            if seen.time - self._since[0] >= SETTLE_SECONDS:
                self._span = seen.time, seen.spent.joules
        elif (seconds := seen.time - self._span[0]) >= SHORTEST_SPAN_SECONDS:
            watts = (seen.spent.joules - self._span[1]) / seconds
            stale = (TICK_SECONDS + seen.lag_seconds / 10) / seconds
            full = min(SPAN_SECONDS[1], max(SPAN_SECONDS[0], self._span[0] - self._since[0]))
            is_over = watts * (1 - stale * (0.5 if seconds >= full else 1.0)) > self._limit
            if is_over or seconds >= full:
                self._span = seen.time, seen.spent.joules
                self._peak_watts = max(PEAK_FADES * self._peak_watts, watts)
                if is_over:
                    self._lower(seen.lever, seen.level, watts)
                else:
                    self._raise(seen, seen.level, may_raise)

    def hold_at(self, level: float) -> None:
        """The watts are shared in a new way, of which only this level is known to fit."""
        if self.top < 1:
            self.top, self.is_steady = min(self.top, level), False
            self._raised, self._patience = False, FIRST_PATIENCE_STEPS

    @property
    def _name(self) -> str:
        return f"the power limit of {format_power(self._limit)}"

    def _first_top(self, seen: Observation, lever: Lever) -> float:
        if lever.kind == "clock":  # what a clock draws is anybody's guess
            return lever.lowest_level
        settings = self._settings
        gpus = max(1.0, len(seen.gpus) or seen.per_second.gpu_seconds)
        watts = self._limit / (settings.pue if settings.scope == "facility" else 1.0)
        share = watts / (gpus * lever.found) - (0.0 if settings.scope == "gpu" else HOST_SHARE)
        return min(1.0, max(lever.lowest_level, share / OVERSHOOT))

    def _lower(self, lever: Lever | None, level: float, watts: float) -> None:
        is_stuck = level > self.top + 0.01
        if lever is None or level <= lever.lowest_level + 1e-6 or is_stuck:
            self._give_up(watts, lever)
            return
        # The host's part does not fall with the caps, so go further than in proportion.
        self.top = max(lever.lowest_level, level * (AIM * self._limit / watts) ** 1.3)
        self.reason = f"the job drew {format_power(watts)}, over {self._name}"
        self._patience *= 4 if self._raised else 1  # a phase may draw more than the steps
        self._raised = False

    def _raise(self, seen: Observation, level: float, may_raise: bool) -> None:
        peak, steps = self._peak_watts, seen.mark.step - max(self._since[1], WARM_UP_STEPS)
        if steps < self._patience or peak <= 0:
            return
        # Power grows about in proportion to a cap, and faster with a clock. Stop short of that.
        exponent = 0.4 if seen.lever and seen.lever.kind == "clock" else 0.75
        top = min(1.0, level * min(1.5, AIM * self._limit / peak) ** exponent)
        has_room = peak < RAISE_BELOW * self._limit and top > min(self.top + 0.005, 1 - 1e-9)
        self.is_steady = self.top == 1 or not has_room
        if may_raise and not self.is_steady:
            self.top, self._raised = top, True
            self.reason = f"the job drew {format_power(peak)}, which leaves room in {self._name}"

    def _give_up(self, watts: float, lever: Lever | None) -> None:
        if self._said:
            return
        self._said = True
        means = (
            "even at the lowest caps that take effect"
            if lever
            else "and nothing can be capped here"
        )
        digit = 10 ** (math.floor(math.log10(watts)) - 2)
        enough = format_power(math.ceil(watts / RAISE_BELOW / digit) * digit)
        text = (
            f"The job cannot keep {self._name}: it draws {format_power(watts)}, {means}. "
            f"It goes on. A limit of {enough} would do, or fewer GPUs."
        )
        self.notices.append(Notice("power_limit_exceeded", text))
