"""Measures the steps, and each GPU's power, under whichever setting is in force."""

from __future__ import annotations

from msgspec.structs import replace

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.sampling import StepSampler, Window
from greentrain.control.policies.balancing.gpu_power import GpuPower, power_between
from greentrain.control.policy import Setting
from greentrain.control.timing import LEVEL_TOLERANCE
from greentrain.control.types import GpuMark, Observation


class GpuSampler:
    """Apart from the estimator, since a search's settings are no levels of its curve."""

    def __init__(self) -> None:
        self._sampler = StepSampler()
        self.noise = self._sampler.noise
        self.steps = 0  # that the latest observation added,
        self.spent = NOTHING  # and what they cost
        self.set_time = 0.0  # when the ordered setting was last seen in effect
        self.has_power = False  # whether that has been measured under it
        self._setting = Setting()
        self._number = 0  # of the setting, which tells the sampler when it changes
        self._first: tuple[GpuMark, ...] | None = None
        self._first_step = 0

    @property
    def step(self) -> Cost | None:
        return self._sampler.recent_step

    def observe(
        self, seen: Observation, setting: Setting, settle_seconds: float, window_steps: float
    ) -> Window | None:
        sampler = self._sampler
        if setting != self._setting:
            self._setting, self._number, self.has_power = setting, self._number + 1, False
        is_set = seen.level is not None and abs(seen.level - setting.level) < LEVEL_TOLERANCE
        self.set_time = seen.time if is_set else self.set_time
        self.steps = max(0, seen.mark.step - sampler.mark.step)
        number, was = self._number if is_set else None, sampler.level
        self.spent = sampler.observe(seen, number, settle_seconds)
        if number != was or number is None:
            self._first = None
        elif self._first is None or len(self._first) != len(seen.gpus):
            if sampler.is_clean_from(seen.mark):
                self.begin_again(seen)
        elif seen.gpus and seen.gpus[0].work:  # timings come late, and older ones are of no use
            self._first = tuple(
                then
                if then.work and then.work.steps >= self._first_step
                else replace(then, work=now.work)
                for then, now in zip(self._first, seen.gpus, strict=True)
            )
        window = sampler.take_window(window_steps)
        sampler.stalls.clear()
        return window

    def power(self, seen: Observation) -> GpuPower | None:
        """Since the setting settled, or since `begin_again`."""
        if self._first is None or seen.mark.step - self._first_step < 2:
            return None
        power = power_between(self._first, seen.gpus)
        self.has_power |= power is not None
        return power

    def begin_again(self, seen: Observation) -> None:
        self._first, self._first_step = seen.gpus, seen.mark.step
