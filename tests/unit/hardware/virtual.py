"""The accumulator on a virtual clock, sampled as the sampler does it."""

import math
import random

from greentrain.hardware.metering.accumulator import Accumulator
from greentrain.hardware.metering.sampler import CHECKING_SECONDS, INTEGRATING_SECONDS, jittered


class SquareWave:
    def __init__(self, low, high, period, phase=0.0, duty=0.5):
        self.low, self.high, self.period, self.phase, self.duty = low, high, period, phase, duty

    def watts(self, time):
        return self.high if (time / self.period + self.phase) % 1 < self.duty else self.low

    def joules(self, time):
        def high_periods(turns):
            return math.floor(turns) * self.duty + min(turns % 1, self.duty)

        periods = high_periods(time / self.period + self.phase) - high_periods(self.phase)
        return self.low * time + (self.high - self.low) * periods * self.period


def simulate(seconds, counter=None, power=None, read_seconds=0.1, seed=0, jitter=True, **options):
    """Each reading's time and total. `counter` and `power` take a time, and give None to fail."""
    accumulator = Accumulator(0.0, 5000.0, **{"tick_seconds": 0.1, **options})
    readings = follow(accumulator, seconds, counter, power, read_seconds, seed, jitter, rests=False)
    return list(readings)


def follow(accumulator, seconds, counter, power, read_seconds=1.0, seed=0, jitter=True, rests=True):
    """If it `rests`, power is sampled seldom unless the accumulator asks for more."""
    generator, sample_time = random.Random(seed), 0.0
    for number in range(round(seconds / read_seconds) + 1):
        time = number * read_seconds
        while power and sample_time <= time:
            if (watts := power(sample_time)) is not None:
                accumulator.add_power(sample_time, watts)
            is_resting = rests and not accumulator.check.wants_samples
            pause = CHECKING_SECONDS if is_resting else INTEGRATING_SECONDS
            sample_time += jittered(pause, generator) if jitter else pause
        was_resting = not accumulator.check.wants_samples
        if counter and (joules := counter(time)) is not None:
            accumulator.add_counter(time, joules)
        if rests and was_resting and accumulator.check.wants_samples:
            sample_time = time
        yield time, accumulator.total(time)


def final_joules(totals):
    return sum(totals[-1][1].parts)


def ticking(load, tick_seconds=0.1, offset=0.037):
    return lambda time: 1e6 + load.joules((time + offset) // tick_seconds * tick_seconds)
