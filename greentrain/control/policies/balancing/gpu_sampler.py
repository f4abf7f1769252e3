"""Measures the steps, and each GPU's draw, under whichever setting is in force."""

from __future__ import annotations

from msgspec.structs import replace

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.sampling import WARM_UP_STEPS, Sampler, Window
from greentrain.control.policies.balancing.gpu_power import Draws, draws_between
from greentrain.control.types import GpuMark, Observation


class Gauge:
    def __init__(self) -> None:
        self.sampler = Sampler()
        self.steps = 0  # that the latest observation added,
        self.spent = NOTHING  # and what they cost
        self._setting: float | None = None
        self._clean_from_seconds = 0.0
        self._first: tuple[GpuMark, ...] | None = None
        self._first_step = 0

    def observe(self, seen: Observation, setting: float | None, settle_seconds: float) -> None:
        """`setting` tells one from another, and is None while a change is under way."""
        sampler = self.sampler
        self.steps = max(0, seen.mark.step - sampler.mark.step)
        self.spent = sampler.observe(seen, setting, settle_seconds)
        if setting != self._setting or setting is None:
            self._setting, self._first = setting, None
            since = seen.mark.seconds + sampler.since_mark.seconds
            self._clean_from_seconds = since + settle_seconds
        elif self._first is None or len(self._first) != len(seen.gpus):
            is_warm = seen.mark.step >= max(WARM_UP_STEPS, seen.precision_step + WARM_UP_STEPS)
            if is_warm and seen.mark.seconds >= self._clean_from_seconds:
                self._first, self._first_step = seen.gpus, seen.mark.step
        elif seen.gpus and seen.gpus[0].work:  # timings come late, and older ones are of no use
            self._first = tuple(
                then
                if then.work and then.work.steps >= self._first_step
                else replace(then, work=now.work)
                for then, now in zip(self._first, seen.gpus, strict=True)
            )

    def take_window(self, steps: float) -> Window | None:
        window = self.sampler.take_window(steps)
        self.sampler.stalls.clear()
        return window

    def draws(self, seen: Observation) -> Draws | None:
        """Since the setting settled, or since `begin_again`."""
        if self._first is None or seen.mark.step - self._first_step < 2:
            return None
        return draws_between(self._first, seen.gpus)

    def begin_again(self, seen: Observation) -> None:
        self._first, self._first_step = seen.gpus, seen.mark.step

    @property
    def step(self) -> Cost | None:
        return self.sampler.recent_step
