"""A Kalman filter over the log time and log energy of a step at every level of the lever.

Its covariance says that both are mostly smooth, so one measurement also informs the levels around
it; that energy is time times power, so a step's time helps where the counter is coarse; and that
drift moves all levels together, so a level measured an hour ago compares with the current one.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from msgspec import Struct

LOG_TIME, LOG_ENERGY = 0, 1
# How far a level may lie off the smooth curve, as a ratio.
TIME_ROUGHNESS = 0.02
POWER_ROUGHNESS = 0.015
ROUGHNESS_LEVELS = 0.04  # levels that are closer than this lie off it to the same side
# How far the curve's slope and its bend may differ from the typical curve's, in logs per level.
TIME_DOUBT = (0.15, 1.2)
POWER_DOUBT = (0.2, 0.5)
DRIFT_CORRELATION = 0.7  # between time and energy: most drift is in the work, some in the heat

Pair = tuple[float, float]  # for time, and for energy


class Scatter(Struct, frozen=True):
    """The error of a measurement in logs. Energy errs by `follow` times time, and some more."""

    time_variance: float
    follow: float
    own_variance: float

    @property
    def power_variance(self) -> float:
        return (1 - self.follow) ** 2 * self.time_variance + self.own_variance


EXACT = Scatter(1e-10, 1.0, 1e-10)


def shape_covariance(x: float, y: float, roughness: float = 1.0) -> Pair:
    """Of log time and of log power, at two depths below level 1."""
    rough = roughness**2 * math.exp(-abs(x - y) / ROUGHNESS_LEVELS)
    power = _spline(POWER_DOUBT, x * y, x, y)
    time = _spline(TIME_DOUBT, x * y, x + 2 * x**2, y + 2 * y**2)  # it bends more further down
    return time + TIME_ROUGHNESS**2 * rough, power + POWER_ROUGHNESS**2 * rough


def _spline(doubt: Pair, product: float, x: float, y: float) -> float:
    """The covariance of a line with a random slope, plus that of an integrated random walk."""
    near, far = min(x, y), max(x, y)
    return doubt[0] ** 2 * product + doubt[1] ** 2 * near**2 * (3 * far - near) / 6


class KalmanFilter:
    """Entry 2i is the log time at level i, and entry 2i + 1 its log energy."""

    def __init__(
        self,
        depths: list[float],
        typical: list[Pair],
        shape: Callable[[float, float], Pair] = shape_covariance,
    ) -> None:
        self._shape = shape
        self._mean = [value for pair in typical for value in pair]
        self._rows = [[0.0] * len(self._mean) for _ in self._mean]
        self.doubt_shape(depths, share=1.0)

    def mean(self, index: int) -> Pair:
        return self._mean[2 * index], self._mean[2 * index + 1]

    def variance(self, index: int, part: int) -> float:
        return max(0.0, self._rows[2 * index + part][2 * index + part])

    def gap_variance(self, index: int, other: int, part: int) -> float:
        rows, first, second = self._rows, 2 * index + part, 2 * other + part
        return max(0.0, rows[first][first] + rows[second][second] - 2 * rows[first][second])

    def start_at(self, index: int, logs: Pair) -> None:
        shifts = [value - mean for value, mean in zip(logs, self.mean(index), strict=True)]
        self._mean = [mean + shifts[entry % 2] for entry, mean in enumerate(self._mean)]
        self.widen(common=1.0)

    def sigmas_off(self, index: int, logs: Pair, scatter: Scatter) -> Pair:
        time, _, energy = self._innovation(index, scatter)
        mean = self.mean(index)
        return (logs[0] - mean[0]) / math.sqrt(time), (logs[1] - mean[1]) / math.sqrt(energy)

    def measure(self, index: int, logs: Pair, scatter: Scatter) -> None:
        # Whitened, the two readings are independent, and the update stays exactly symmetric.
        a, b, c = self._whitening(index, scatter)
        of_time, of_energy = self._rows[2 * index], self._rows[2 * index + 1]
        first = [a * entry for entry in of_time]
        second = [b * one + c * other for one, other in zip(of_time, of_energy, strict=True)]
        time, energy = (value - mean for value, mean in zip(logs, self.mean(index), strict=True))
        errors = a * time, b * time + c * energy
        self._mean = [
            mean + u * errors[0] + v * errors[1]
            for mean, u, v in zip(self._mean, first, second, strict=True)
        ]
        self._rows = [
            [entry - u * x - v * y for entry, x, y in zip(row, first, second, strict=True)]
            for row, u, v in zip(self._rows, first, second, strict=True)
        ]

    def shift(self, index: int, other: int, weights: Pair, scatter: Scatter) -> float:
        """By how much a measurement at `index` is likely to move its weighted gap to `other`."""
        a, b, c = self._whitening(index, scatter)
        time, energy = (
            weights[0] * (row[2 * index] - row[2 * other])
            + weights[1] * (row[2 * index + 1] - row[2 * other + 1])
            for row in self._rows[2 * index : 2 * index + 2]
        )
        return math.hypot(a * time, b * time + c * energy)

    def widen(self, common: float, own: float = 0.0) -> None:
        """Add variance that moves all levels together, and variance of each level by itself."""
        levels = len(self._mean) // 2
        shared = DRIFT_CORRELATION * common
        added = [common, shared] * levels, [shared, common] * levels
        self._rows = [
            [entry + more for entry, more in zip(row, added[place % 2], strict=True)]
            for place, row in enumerate(self._rows)
        ]
        for index in range(levels):
            self._add(index, index, own, own / 2)

    def doubt_shape(self, depths: list[float], share: float) -> None:
        for index, x in enumerate(depths):
            for other, y in enumerate(depths[: index + 1]):
                time, power = self._shape(x, y)
                self._add(index, other, share * time, share * power)
                if other != index:
                    self._add(other, index, share * time, share * power)

    def split(self, index: int, roughness: float) -> None:
        """Insert a level half-way between `index - 1` and `index`."""
        at = 2 * index
        for values in (self._mean, *self._rows):
            values[at:at] = [
                (values[at - 2] + values[at]) / 2,
                (values[at - 1] + values[at + 1]) / 2,
            ]
        self._rows[at:at] = [
            [(one + other) / 2 for one, other in zip(above, below, strict=True)]
            for above, below in zip(self._rows[at - 2 : at], self._rows[at : at + 2], strict=True)
        ]
        time, power = roughness * TIME_ROUGHNESS, roughness * POWER_ROUGHNESS
        self._add(index, index, time**2, power**2)

    def _add(self, index: int, other: int, time: float, power: float) -> None:
        of_time, of_energy = self._rows[2 * index], self._rows[2 * index + 1]
        of_time[2 * other] += time
        of_time[2 * other + 1] += time
        of_energy[2 * other] += time
        of_energy[2 * other + 1] += time + power

    def _innovation(self, index: int, scatter: Scatter) -> tuple[float, float, float]:
        time, shared = scatter.time_variance, scatter.follow * scatter.time_variance
        energy = scatter.follow * shared + scatter.own_variance
        return (
            time + self.variance(index, LOG_TIME),
            shared + self._rows[2 * index][2 * index + 1],
            energy + self.variance(index, LOG_ENERGY),
        )

    def _whitening(self, index: int, scatter: Scatter) -> tuple[float, float, float]:
        """The inverse of the Cholesky factor of the innovation's covariance, row by row."""
        time, shared, energy = self._innovation(index, scatter)
        rest = math.sqrt(max(energy - shared**2 / time, 1e-12))
        return 1 / math.sqrt(time), -shared / time / rest, 1 / rest
