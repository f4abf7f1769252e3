"""Electricity prices that change by the hour, from a file as people save it."""

from __future__ import annotations

import re

from greentrain.carbon.intensity_files import read_timed_table, row_times
from greentrain.carbon.series import FROM_FORECAST, PriceSeries, RatePoint
from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import Table, fold
from greentrain.core.units import JOULES_PER_KWH, parse_price
from greentrain.settings import Settings

MAX_PER_KWH = 1e5
_UNIT = re.compile(
    r"(?<![a-z])([a-z]{3}|cents?|ct|pence|p|[$€£¢])[ _]*(?:/|per|_)[ _]*([km])wh(?![a-z])", re.I
)
_HUNDREDTHS = ("cent", "cents", "ct", "pence", "p", "¢")
_NUMBER = re.compile(r"[-+\u2212]?[\d.,]+([eE][-+]?\d+)?")


class Prices:
    """Where the series has no value, the setting `price` holds."""

    def __init__(self, series: PriceSeries) -> None:
        self.series = series

    def surcharge(self, time: float) -> float:
        """Per joule, over `price`. It is negative in cheap hours."""
        found = self.series.at(time)
        covered = found.filled in ("", FROM_FORECAST)
        return (
            (found.grams_per_kwh - self.series.usual_per_kwh) / JOULES_PER_KWH if covered else 0.0
        )

    def history(self, start: float, end: float) -> list[tuple[float, float]]:
        return [(time, self.surcharge(time)) for time, _ in self.series.history(start, end)]


def open_prices(settings: Settings) -> Prices | None:
    path, price = settings.price_series, settings.price
    if path is None or price is None:
        return None
    table, when = read_timed_table(path, "a time and a price, such as 2024-03-01 14:00Z,0.21")
    actual, forecast = _columns(table, when)
    scales = {
        column: _scale(table, column, price.currency)
        for column in (actual, forecast)
        if column >= 0
    }
    points: dict[float, RatePoint] = {}
    for row, time in zip(table.rows, row_times(table, table.rows, when, settings), strict=True):
        pair = [table.number(row, column) if column >= 0 else None for column in (actual, forecast)]
        values = [
            None if value is None else round(value * scales[column], 12)
            for value, column in zip(pair, (actual, forecast), strict=True)
        ]
        if any(abs(value or 0.0) > MAX_PER_KWH for value in values):
            raise table.error(row, f"the price is over {MAX_PER_KWH:g} per kWh; check the unit")
        point = RatePoint(time, *values)
        if values != [None, None] and points.setdefault(time, point) != point:
            raise table.error(row, f"{row.cells[when]} comes twice, with different prices")
    if not points:
        raise SettingError(f"{path} has no prices")
    return Prices(PriceSeries(points.values(), path.name, price.value * JOULES_PER_KWH))


def _columns(table: Table, when: int) -> tuple[int, int]:
    """Of the price and of its forecast; -1 for one that is not there."""
    names = table.header

    def holds_price(name: str, cell: str) -> bool:
        """A column with a unit counts whatever is in it, so that a bad cell is refused."""
        return bool(_NUMBER.fullmatch(cell) or (cell and _UNIT.search(name)))

    numeric = [
        index
        for index in range(len(names))
        if index != when and any(holds_price(names[index], row.cells[index]) for row in table.rows)
    ]
    priced = [i for i in numeric if _UNIT.search(names[i]) or "price" in fold(names[i])] or numeric
    forecasts = [index for index in numeric if "forecast" in fold(names[index])]
    actuals = [index for index in priced if index not in forecasts]
    if len(actuals) > 1 or not (actuals or forecasts):
        raise SettingError(
            f"{table.path} should have one column of prices, named as in 'price (EUR/MWh)'"
        )
    return next(iter(actuals), -1), next(iter(forecasts), -1)


def _scale(table: Table, column: int, currency: str) -> float:
    """Money per kWh in one of the column's unit."""
    places = (table.header[column], *table.header, table.text(table.rows[0], "unit"), *table.titles)
    unit = next(filter(None, map(_UNIT.search, places)), None)
    if unit is None:
        raise SettingError(
            f"{table.path} names no unit. Name its column as in 'price ({currency}/MWh)'"
        )
    is_cents = unit[1].lower() in _HUNDREDTHS
    if not is_cents and parse_price(f"1 {unit[1].upper()}/kWh").currency != currency:
        raise SettingError(f"{table.path} is in {unit[1]}, but price is in {currency}")
    return (0.01 if is_cents else 1.0) / (1e3 if unit[2].lower() == "m" else 1.0)
