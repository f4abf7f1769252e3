"""The hours ahead: a source's own forecast where it has one, or else one made from its past."""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import accumulate, pairwise
from operator import mul

from greentrain.carbon.intensity import IntensitySource
from greentrain.carbon.series import RateSeries
from greentrain.core.energy import RatesAhead
from greentrain.core.units import DAY, HOUR, JOULES_PER_KWH

HORIZON_SECONDS = 7 * DAY
FINE_SLOTS = 48  # this many slots are as long as the series' period; the rest are an hour long
# No grid publishes further ahead, though a saved file has a forecast in every row.
PUBLISHED_SECONDS = 2 * DAY
PAST_SECONDS = 28 * DAY
LEVEL_MEMORY_SECONDS, SHAPE_MEMORY_SECONDS = 14 * DAY, 7 * DAY  # this old, a day counts 1/e as much
WEEKEND_DOUBT_HOURS = 15.0  # shrinks the weekend's effect, so one windy weekend is not a rule
# How much each day is a day off. The week is in UTC and starts on Thursday, as Unix time does.
_DAYS_OFF = (0.0, 0.0, 0.7, 1.0, 0.0, 0.0, 0.0)
# How fast two offsets fade: today's from the weekly pattern, and the present one from a forecast.
WEATHER_SECONDS, FORECAST_ERROR_SECONDS = 48 * HOUR, 2 * HOUR


class Forecaster:
    """Owns the rates ahead, which it renews each period and whenever a service sends new values."""

    def __init__(self, intensity: IntensitySource, prices: RateSeries | None = None) -> None:
        self._intensity = intensity
        self._prices = prices
        self._sources: dict[str, RateSeries] = {}
        self._ahead: RatesAhead | None = None
        self._until = -math.inf

    def at(self, now: float) -> RatesAhead | None:
        """None where nothing is known to change."""
        grid = getattr(self._intensity, "series", self._intensity)
        named = {"grams": grid, "cost": self._prices}
        sources = {
            name: series
            for name, series in named.items()
            if isinstance(series, RateSeries) and series.period_seconds < DAY
        }
        if sources and (now >= self._until or sources != self._sources):
            edges = _edges(now, min(sources.values(), key=lambda one: one.period_seconds))
            per_joule = {
                name: tuple(max(0.0, value) / JOULES_PER_KWH for value in values)
                for name, series in sources.items()
                if (values := predict(series, now, edges))
            }
            self._ahead = RatesAhead(tuple(edges), per_joule) if per_joule else None
            self._sources, self._until = sources, edges[1]
        return self._ahead


def _edges(now: float, series: RateSeries) -> list[float]:
    period = min(series.period_seconds, HOUR)
    latest = series.times[max(0, bisect_right(series.times, now) - 1)]
    first = now - (now - latest) % period
    edges = [first + period * index for index in range(FINE_SLOTS + 1)]
    while edges[-1] < now + HORIZON_SECONDS:
        edges.append(edges[-1] + HOUR)
    return edges


def predict(series: RateSeries, now: float, edges: list[float]) -> list[float] | None:
    """A value for each slot; the first holds `now`. No actual value after `now` is read."""
    times = [now, *((start + end) / 2 for start, end in pairwise(edges[1:]))]
    values = _expected(series, times)
    if (usual := series.default_per_kwh) is not None:
        values = [
            value if series.start <= time < series.end else usual
            for time, value in zip(times, values or [usual] * len(times), strict=True)
        ]
    return None if values is None or math.isclose(min(values), max(values)) else values


def _expected(series: RateSeries, times: list[float]) -> list[float] | None:
    """The weekly pattern plus a fading offset. None without a forecast or a recent day."""
    now = times[0]
    hours = (now - HOUR * back for back in range(int(PAST_SECONDS / HOUR), -1, -1))
    past = {time: point.value for time in hours if (point := series.point_at(time))}
    published = {
        time: value
        for time in times[1:]
        if time < now + PUBLISHED_SECONDS and (value := series.forecast_at(time)) is not None
    }
    if not published and (not past or min(past) > now - DAY + HOUR or max(past) < now - DAY):
        return None
    known = past | published
    usual, floor = _WeeklyPattern(known, now), min(known.values())
    anchor = max(past) if past else min(published)
    anomaly = known[anchor] - usual.at(anchor)
    foreseen = series.forecast_at(now)
    error = 0.0 if foreseen is None else past[now] - foreseen
    values = []
    for time in times:
        if time in published:
            value = published[time] + error * math.exp((now - time) / FORECAST_ERROR_SECONDS)
            anchor, anomaly = time, value - usual.at(time)
        value = usual.at(time) + anomaly * math.exp(-abs(time - anchor) / WEATHER_SECONDS)
        # A clean spell does not push the cleanest hour of the day below anything yet seen.
        values.append(max(floor, value))
    return values


class _WeeklyPattern:
    """The season's level, the shape of recent days, and what a weekend adds."""

    def __init__(self, known: dict[float, float], now: float) -> None:
        shape = _daily_shape(known, now)
        weights = [math.exp(-abs(now - time) / LEVEL_MEMORY_SECONDS) for time in known]
        rest = [value - shape[_hour(time)] for time, value in known.items()]
        days_off, total = [_day_off(time) for time in known], sum(weights)
        level, mean_off = (sum(map(mul, weights, part)) / total for part in (rest, days_off))
        leanings = [one * (off - mean_off) for one, off in zip(weights, days_off, strict=True)]
        spread = sum(map(mul, leanings, days_off)) + WEEKEND_DOUBT_HOURS
        self._weekend = sum(map(mul, leanings, rest)) / spread
        self._hours = [level - self._weekend * mean_off + value for value in shape]

    def at(self, time: float) -> float:
        return self._hours[_hour(time)] + self._weekend * _day_off(time)


def _daily_shape(known: dict[float, float], now: float) -> list[float]:
    """By hour, up to a constant. Summed from hourly changes, so a shift of level adds nothing."""
    by_hour = {time // HOUR: value for time, value in known.items()}
    sums, weights = [0.0] * 24, [0.0] * 24
    for hour, value in by_hour.items():
        if hour - 1 in by_hour:
            weight = math.exp(-abs(now - hour * HOUR) / SHAPE_MEMORY_SECONDS)
            sums[int(hour % 24)] += weight * (value - by_hour[hour - 1])
            weights[int(hour % 24)] += weight
    changes = [
        total / weight if weight else 0.0 for total, weight in zip(sums, weights, strict=True)
    ]
    # A day ends where it began. Hours that were never seen make up the difference, or else all do.
    open_hours = [hour for hour in range(24) if not weights[hour]] or range(24)
    drift = sum(changes) / len(open_hours)
    return list(accumulate(one - drift * (hour in open_hours) for hour, one in enumerate(changes)))


def _hour(time: float) -> int:
    return int(time % DAY // HOUR)


def _day_off(time: float) -> float:
    return _DAYS_OFF[int(time // DAY % 7)]
