"""A rate per kWh over time, of carbon or of money, and the rules for filling its gaps."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import sub
from time import gmtime, strftime
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity, IntensitySource
from greentrain.core.units import DAY, HOUR

HOLD_SECONDS = 3 * HOUR
NEARBY_SECONDS = 7 * DAY
FROM_FORECAST = "the source's forecast stands in for an actual value"
HELD = "the nearest earlier value is held"
FIRST_HELD = "the series begins later, so its first value is used"
NEARBY_MEAN = "the mean at that hour of the day over the surrounding two weeks"
OVERALL_MEAN = "the series is more than a week away, so its mean at that hour of the day is used"


class RatePoint(NamedTuple):
    """A rate per kWh from `time` on. At least one of the two values is known."""

    time: float
    actual: float | None
    forecast: float | None = None

    @property
    def value(self) -> float:
        return (self.forecast or 0.0) if self.actual is None else self.actual


class SeriesValue(NamedTuple):
    per_kwh: float
    filled: str  # the rule that supplied it, if the series has no actual value for that time

    @property
    def is_gap(self) -> bool:
        return self.filled not in ("", FROM_FORECAST)


class RateColumns(NamedTuple):
    """Points in the order of time, in a form that has room for millions."""

    times: Sequence[float]
    actual: Sequence[float | None]
    forecast: Sequence[float | None]
    ends: Sequence[float] = ()  # if they are known; one that is not after its time is not


def usual_period(times: Sequence[float]) -> tuple[float, bool]:
    """The most common gap, and whether it is so common that a longer one means missing values.

    If no one length makes up over half of the gaps, each time marks a change and nothing is
    missing. A day and night tariff has two lengths in turn, so one may be ahead by one.
    """
    gaps = Counter(map(sub, islice(times, 1, None), times))
    usual, count = min(gaps.items(), key=lambda gap: (-gap[1], gap[0]), default=(HOUR, 0))
    return usual, 2 * count > gaps.total() + (gaps.total() > 4)


class RateSeries:
    """Grams or money per kWh over time. Each point holds for one period, and rules fill gaps."""

    default_per_kwh: float | None = None  # the rate before and after the series, if that is known
    doubts: Sequence[str] = ()  # warnings about the way that its file was read
    on_gap: Callable[[SeriesValue], None] | None = None  # told when `value_at` first meets one

    def __init__(
        self, points: Iterable[RatePoint] | RateColumns, period_seconds: float | None = None
    ) -> None:
        """`points` is not empty, and has each time once."""
        if not isinstance(points, RateColumns):
            points = RateColumns(*zip(*sorted(points, key=lambda point: point.time), strict=True))
        self.times, self._actual, self._forecast, self._ends = points
        usual, is_regular = (period_seconds, True) if period_seconds else usual_period(self.times)
        self.period_seconds = usual
        self.is_coarse = self.period_seconds >= 28 * DAY  # monthly or yearly means
        self._stepwise = self.is_coarse or not is_regular
        self.start, self.end = self.times[0], self._end_of(len(self.times) - 1)
        self._hourly_means: dict[tuple[int, int, float], float] = {}

    @property
    def points(self) -> list[RatePoint]:
        return list(map(self._point, range(len(self.times))))

    @property
    def span(self) -> str:
        """The times that it covers, for a message."""
        edges = (gmtime(edge) for edge in (self.start, self.end))
        return " to ".join(strftime("%Y-%m-%d %H:%M", edge) for edge in edges) + " UTC"

    def value_at(self, unix_time: float) -> SeriesValue:
        value = self._look_up(unix_time)[0]
        if self.on_gap and value.is_gap:
            tell, self.on_gap = self.on_gap, None
            tell(value)
        return value

    def forecast_at(self, unix_time: float) -> float | None:
        """The source's own forecast for that time, if it has one."""
        point = self.point_at(unix_time)
        return point.forecast if point else None

    def point_at(self, unix_time: float) -> RatePoint | None:
        """None in a gap."""
        index = bisect_right(self.times, unix_time) - 1
        return self._point(index) if index >= 0 and unix_time < self._end_of(index) else None

    def changes(self, start: float, end: float) -> list[tuple[float, SeriesValue]]:
        """Every change from `start` to `end`, beginning with the value at `start`."""
        changes: list[tuple[float, SeriesValue]] = []
        while not changes or start < end:
            value, until = self._look_up(start)
            if not changes or value != changes[-1][1]:
                changes.append((start, value))
            start = until
        return changes

    def _point(self, index: int) -> RatePoint:
        return RatePoint(self.times[index], self._actual[index], self._forecast[index])

    def _end_of(self, index: int) -> float:
        time = self.times[index]
        before, following, later = (
            self.times[other] if 0 <= other < len(self.times) else math.inf
            for other in (index - 1, index + 1, index + 2)
        )
        if self._ends and self._ends[index] > time:
            return min(following, self._ends[index])
        # Markets have gone from hours to quarters of an hour, so one file may have both.
        gap = following - time
        is_steady = gap <= HOUR and gap in (time - before, later - following)
        if is_steady or (self._stepwise and following < math.inf):
            return following
        return min(following, time + self.period_seconds)

    def _look_up(self, time: float) -> tuple[SeriesValue, float]:
        """The value, and a later time up to which it holds."""
        after = bisect_right(self.times, time)
        following = self.times[after] if after < len(self.times) else math.inf
        has_a_day = self.period_seconds < DAY <= self.end - self.start
        hold = HOLD_SECONDS if has_a_day else math.inf
        if after == 0:
            if time >= following - hold:
                return SeriesValue(self._point(0).value, FIRST_HELD), following
            return self._typical(time, following - hold)
        point, own_end = self._point(after - 1), self._end_of(after - 1)
        if time < own_end:
            return SeriesValue(point.value, FROM_FORECAST if point.actual is None else ""), own_end
        if time < own_end + hold:
            return SeriesValue(point.value, HELD), min(following, own_end + hold)
        return self._typical(time, following)

    def _typical(self, time: float, limit: float) -> tuple[SeriesValue, float]:
        """The mean at that hour of the day, which holds until the hour's end or `limit`."""
        hour = time // HOUR * HOUR
        first = bisect_left(self.times, hour - NEARBY_SECONDS)
        last = bisect_right(self.times, hour + NEARBY_SECONDS)
        rule = NEARBY_MEAN if first < last else OVERALL_MEAN
        key = (first, last, hour % DAY) if first < last else (0, len(self.times), hour % DAY)
        if key not in self._hourly_means:
            every = range(key[0], key[1])
            same = [index for index in every if (self.times[index] - hour) % DAY < HOUR]
            values = [self._point(index).value for index in same or every]
            self._hourly_means[key] = round(math.fsum(values) / len(values), 3)
        return SeriesValue(self._hourly_means[key], rule), min(limit, hour + HOUR)


class IntensitySeries(RateSeries, IntensitySource):
    """A series of grams per kWh. `kind` lends each value its source."""

    def __init__(
        self,
        points: Iterable[RatePoint] | RateColumns,
        kind: Intensity,
        period_seconds: float | None = None,
    ) -> None:
        super().__init__(points, period_seconds)
        self.kind = replace(kind, resolution="yearly" if self.is_coarse else "series")

    def at(self, unix_time: float) -> Intensity:
        return self._intensity(self.value_at(unix_time))

    def history(self, start: float, end: float) -> list[tuple[float, Intensity]]:
        return [(time, self._intensity(value)) for time, value in self.changes(start, end)]

    def _intensity(self, value: SeriesValue) -> Intensity:
        return replace(self.kind, grams_per_kwh=value.per_kwh, filled=value.filled)
