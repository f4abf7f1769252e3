"""Electricity prices that change by the hour, from a file as people save it."""

from __future__ import annotations

import re

from greentrain.carbon.series import FROM_FORECAST, RatePoint, RateSeries
from greentrain.carbon.timed_tables import NUMBER, find_time_column, rate_points, read_timed_table
from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import Row, Table, fold
from greentrain.core.units import JOULES_PER_KWH, parse_price
from greentrain.settings import Settings

MAX_PER_KWH = 1e5
_UNIT = re.compile(
    r"(?<![a-z])([a-z]{3}|cents?|ct|pence|p|[$€£¢])[ _]*(?:/|per|_)[ _]*([km])wh(?![a-z])", re.I
)
_HUNDREDTHS = ("cent", "cents", "ct", "pence", "p", "¢")


class Prices(RateSeries):
    """The price of electricity over time. Where the file has none, the setting `price` holds."""

    default_per_kwh: float

    def __init__(self, points: list[RatePoint], default_per_kwh: float) -> None:
        super().__init__(points)
        self.default_per_kwh = default_per_kwh

    def surcharge(self, time: float) -> float:
        """Money per joule, over `price`. It is negative in cheap hours."""
        per_kwh, filled = self.value_at(time)
        is_covered = filled in ("", FROM_FORECAST)
        return (per_kwh - self.default_per_kwh) / JOULES_PER_KWH if is_covered else 0.0

    def history(self, start: float, end: float) -> list[tuple[float, float]]:
        return [(time, self.surcharge(time)) for time, _ in self.changes(start, end)]


def open_prices(settings: Settings) -> Prices | None:
    path, price = settings.price_series, settings.price
    if path is None or price is None:
        return None
    table = read_timed_table(path, "a price", "0.21")
    time_column = find_time_column(table, table.rows[0])
    columns = _columns(table, time_column)
    scales = {c: _scale(table, c, price.currency) for c in columns if c is not None}

    def per_kwh(row: Row, column: int | None) -> float | None:
        if column is None or (value := table.number(row, column)) is None:
            return None
        if abs(value * scales[column]) > MAX_PER_KWH:
            raise table.error(row, f"the price is over {MAX_PER_KWH:g} per kWh; check the unit")
        return round(value * scales[column], 12)

    rates = ([per_kwh(row, column) for column in columns] for row in table.rows)
    if not (points := rate_points(table, table.rows, time_column, rates, settings)):
        raise SettingError(f"{path} has no prices")
    return Prices(points, price.value * JOULES_PER_KWH)


def _columns(table: Table, time_column: int) -> tuple[int | None, int | None]:
    """The columns of the actual price and of its forecast. One of them may be missing."""
    names = table.header

    def holds_price(name: str, cell: str) -> bool:
        """A column with a unit counts whatever is in it, so that a bad cell is refused."""
        return bool(NUMBER.fullmatch(cell) or (cell and _UNIT.search(name)))

    numeric = [
        index
        for index in range(len(names))
        if index != time_column
        and any(holds_price(names[index], row.cells[index]) for row in table.rows)
    ]
    priced = [i for i in numeric if _UNIT.search(names[i]) or "price" in fold(names[i])] or numeric
    forecasts = [index for index in numeric if "forecast" in fold(names[index])]
    actuals = [index for index in priced if index not in forecasts]
    if len(actuals) > 1 or not (actuals or forecasts):
        raise SettingError(
            f"{table.path} should have one column of prices, named as in 'price (EUR/MWh)'"
        )
    return next(iter(actuals), None), next(iter(forecasts), None)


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
