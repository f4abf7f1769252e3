"""Made-up series with a daily rhythm."""

import math

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.series import IntensitySeries, RatePoint
from greentrain.core.units import DAY

HOUR = 3600
BEGIN = 19800 * DAY
START = BEGIN + 7 * DAY  # a midnight


def sunny(time):
    """Dirty at midnight, clean at noon."""
    return round(250 + 200 * math.cos(2 * math.pi * (time + HOUR / 2) / DAY), 3)


def grid(actual=sunny, forecast=lambda time: None, begin=BEGIN):
    times = range(int(begin), int(BEGIN + 14 * DAY), HOUR)
    return IntensitySeries(
        (RatePoint(t, actual(t), forecast(t)) for t in times), Intensity(0, "test")
    )


def write_series(path, header, value):
    times = range(int(BEGIN), int(BEGIN + 14 * DAY), HOUR)
    path.write_text("\n".join([header, *(f"{time},{value(time)}" for time in times)]))
    return path
