"""An intensity that changes over time, and the rule for the times that it does not cover."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.core.units import HOUR

DAY = 24 * HOUR
HOLD_SECONDS = 3 * HOUR
NEARBY_SECONDS = 7 * DAY
FROM_FORECAST = "the source's forecast stands in for an actual value"
HELD = "the nearest earlier value is held"
FIRST_HELD = "the series begins later, so its first value is used"
NEARBY_MEAN = "the mean at that hour of the day over the surrounding two weeks"
OVERALL_MEAN = "the series is more than a week away, so its mean at that hour of the day is used"


class RatePoint(NamedTuple):
    """Grams per kWh from `time` on. At least one of the two values is known."""

    time: float
    actual: float | None
    forecast: float | None = None

    @property
    def value(self) -> float:
        return (self.forecast or 0.0) if self.actual is None else self.actual


class IntensitySeries:
    """Each value holds for one period. Beyond that, `at` fills in and says by which rule."""

    def __init__(
        self, points: Iterable[RatePoint], kind: Intensity, period_seconds: float | None = None
    ) -> None:
        """`points` is not empty, and has each time once. `kind` lends all but the value."""
        self.points = sorted(points, key=lambda point: point.time)
        self.times = [point.time for point in self.points]
        gaps = Counter(later - earlier for earlier, later in pairwise(self.times))
        usual, count = min(gaps.items(), key=lambda gap: (-gap[1], gap[0]), default=(HOUR, 0))
        self.period_seconds = period_seconds or usual
        coarse = self.period_seconds >= 28 * DAY
        # Without a rhythm, the times mark changes, and nothing between them is missing.
        # A day and a night tariff give two lengths in turn, and one of them may come once more.
        irregular = 2 * count <= gaps.total() + (gaps.total() > 4)
        self._stepwise = coarse or (period_seconds is None and irregular)
        self.kind = replace(kind, resolution="yearly" if coarse else "series")
        self._hourly_means: dict[tuple[int, int, float], float] = {}

    @property
    def start(self) -> float:
        return self.times[0]

    @property
    def end(self) -> float:
        return self.times[-1] + self.period_seconds

    def at(self, unix_time: float) -> Intensity:
        grams, filled, _ = self._look_up(unix_time)
        return replace(self.kind, grams_per_kwh=grams, filled=filled)

    def forecast_at(self, unix_time: float) -> float | None:
        """The source's own forecast for that time, if it has one."""
        point = self.point_at(unix_time)
        return point.forecast if point else None

    def point_at(self, unix_time: float) -> RatePoint | None:
        """None in a gap."""
        after = bisect_right(self.times, unix_time)
        if after == 0:
            return None
        point = self.points[after - 1]
        is_held = self._stepwise and after < len(self.times)
        return point if is_held or unix_time < point.time + self.period_seconds else None

    def history(self, start: float, end: float) -> list[tuple[float, Intensity]]:
        """Every change from `start` to `end`, beginning with the value at `start`."""
        changes: list[tuple[float, Intensity]] = []
        while not changes or start < end:
            intensity = self.at(start)
            if not changes or intensity != changes[-1][1]:
                changes.append((start, intensity))
            start = self._look_up(start)[2]
        return changes

    def close(self) -> None:
        """There is nothing to release."""

    def _look_up(self, time: float) -> tuple[float, str, float]:
        """The value, the rule that filled it in, and a later time up to which both hold."""
        after = bisect_right(self.times, time)
        following = self.times[after] if after < len(self.times) else math.inf
        has_a_day = self.period_seconds < DAY <= self.end - self.start
        hold = HOLD_SECONDS if has_a_day else math.inf
        if after == 0:
            if time >= following - hold:
                return self.points[0].value, FIRST_HELD, following
            return self._typical(time, following - hold)
        point = self.points[after - 1]
        own_end = min(following, point.time + self.period_seconds)
        if self._stepwise and following < math.inf:
            own_end = following
        if time < own_end:
            return point.value, FROM_FORECAST if point.actual is None else "", own_end
        if time < own_end + hold:
            return point.value, HELD, min(following, own_end + hold)
        return self._typical(time, following)

    def _typical(self, time: float, limit: float) -> tuple[float, str, float]:
        hour = time // HOUR * HOUR
        first = bisect_left(self.times, hour - NEARBY_SECONDS)
        last = bisect_right(self.times, hour + NEARBY_SECONDS)
        rule = NEARBY_MEAN if first < last else OVERALL_MEAN
        key = (first, last, hour % DAY) if first < last else (0, len(self.times), hour % DAY)
        if key not in self._hourly_means:
            points = self.points[key[0] : key[1]]
            same = [point for point in points if (point.time - hour) % DAY < HOUR]
            values = [point.value for point in same or points]
            self._hourly_means[key] = round(math.fsum(values) / len(values), 3)
        return self._hourly_means[key], rule, min(limit, hour + HOUR)


class PriceSeries(IntensitySeries):
    """Money per kWh, and the price for the times that it does not cover."""

    def __init__(self, points: Iterable[RatePoint], name: str, usual_per_kwh: float) -> None:
        super().__init__(points, Intensity(0.0, name))
        self.usual_per_kwh = usual_per_kwh
