"""The grid's intensity over the time that a job might run, and the cleanest start in it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import accumulate, pairwise

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.series import FROM_FORECAST, IntensitySeries
from greentrain.carbon.sources import names_service, open_intensity
from greentrain.core.formatting import utc
from greentrain.core.units import HOUR
from greentrain.planning.result import Start, Starts
from greentrain.settings import Settings

HORIZON_SECONDS = 366 * 24 * HOUR
FORECAST_SECONDS = 4 * 24 * HOUR  # longer than any service looks ahead
MAX_CANDIDATES = 400


class GridIntensity:
    """A step function: each value holds until the next, and the last holds for good."""

    def __init__(self, history: Sequence[tuple[float, Intensity]]) -> None:
        self._times = [time for time, _ in history]
        self._values = [intensity for _, intensity in history]
        self.source = self._values[0].source
        spans = [end - begin for begin, end in pairwise(self._times)]
        pairs = list(zip(spans, self._values, strict=False))
        self._areas = [0.0, *accumulate(span * value.grams_per_kwh for span, value in pairs)]
        self._gaps = [0.0, *accumulate(span * _is_gap(value) for span, value in pairs)]

    def mean(self, start: float, seconds: float) -> float:
        if self._index(start) == self._index(start + seconds):
            return self._values[self._index(start)].grams_per_kwh
        return (self._integrals(start + seconds)[0] - self._integrals(start)[0]) / seconds

    def filled_ratio(self, start: float, seconds: float) -> float:
        """The part of that time for which the source has no value of its own."""
        return (self._integrals(start + seconds)[1] - self._integrals(start)[1]) / seconds

    def starts(self, earliest: float, latest: float, seconds: float, kwh: float) -> Starts | None:
        """Only starts that the series covers about as well as the earliest, so that no gap wins."""
        most_filled = self.filled_ratio(earliest, seconds) + 0.05
        later = [time for time in self._times if earliest < time <= latest]
        times = [earliest, *(t for t in later if self.filled_ratio(t, seconds) < most_filled)]
        if len(times) < 2:
            return None
        cleanest = min(times, key=lambda time: round(self.mean(time, seconds), 6))
        shown = sorted({*times[:: 1 + len(times) // MAX_CANDIDATES], cleanest})
        by_time = {}
        for time in shown:
            grams = self.mean(time, seconds)
            by_time[time] = Start(f"{utc(time):%Y-%m-%dT%H:%M:%SZ}", time, grams, grams * kwh / 1e3)
        return Starts(by_time[cleanest], list(by_time.values()))

    def _index(self, time: float) -> int:
        return max(0, bisect_right(self._times, time) - 1)

    def _integrals(self, time: float) -> tuple[float, float]:
        index = self._index(time)
        since, value = time - self._times[index], self._values[index]
        return (
            self._areas[index] + since * value.grams_per_kwh,
            self._gaps[index] + since * _is_gap(value),
        )


def _is_gap(intensity: Intensity) -> bool:
    return intensity.filled not in ("", FROM_FORECAST)


def open_grid(settings: Settings, start: float, warn: Callable[[str], None]) -> GridIntensity:
    """The intensity from `start` on. A service is asked only if the settings name it."""

    def tell(key: str, text: str) -> None:
        if key != "intensity-gap":  # that is about now, and a plan reports its own gaps
            warn(text)

    with closing(open_intensity(settings, tell)) as source:
        if isinstance(source, IntensitySeries):
            return GridIntensity(source.history(start, start + HORIZON_SECONDS))
        ahead = range(900, int(FORECAST_SECONDS), 900) if names_service(settings) else ()
        times = [start, *(start // 900 * 900 + seconds for seconds in ahead)]
        return GridIntensity([(time, source.at(time)) for time in times])
