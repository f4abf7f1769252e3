"""Electricity prices that change by the hour, from a file as people save it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from functools import partial

from greentrain.carbon.series import RateColumns, RatePoint, RateSeries, SeriesValue
from greentrain.carbon.timed_tables import Quantity, TimedTable
from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import words
from greentrain.core.units import JOULES_PER_KWH
from greentrain.settings import Settings
from greentrain.settings.carbon import find_money, find_price_unit

MAX_PER_KWH = 1e5
# Those that may stand alone in a column's name, as in SpotPriceDKK.
_CODES = "eur usd gbp aud cad nzd chf dkk nok sek pln czk huf ron bgn jpy"
_MONEY_IN_CELL = re.compile(r"[^-+\u2212\d\s.,]+")


class Prices(RateSeries):
    """The price of electricity over time. Where the file has none, the setting `price` holds."""

    default_per_kwh: float
    is_picked_by_region = False  # another region would get other prices from the file

    def __init__(
        self,
        points: Iterable[RatePoint] | RateColumns,
        default_per_kwh: float,
        period_seconds: float | None = None,
    ) -> None:
        super().__init__(points, period_seconds)
        self.default_per_kwh = default_per_kwh

    def surcharge(self, time: float) -> float:
        """Money per joule, over `price`. It is negative in cheap hours."""
        return self._surcharge(self.value_at(time))

    def history(self, start: float, end: float) -> list[tuple[float, float, bool]]:
        """Each change: its time, the surcharge, and whether the file has no price then."""
        return [(t, self._surcharge(value), value.is_gap) for t, value in self.changes(start, end)]

    def _surcharge(self, value: SeriesValue) -> float:
        return 0.0 if value.is_gap else (value.per_kwh - self.default_per_kwh) / JOULES_PER_KWH


def open_prices(
    settings: Settings, warn: Callable[[str, str], None] | None = None
) -> Prices | None:
    """`warn` gets a key and a text for each doubt about the file, and at its first gap."""
    path, price = settings.price_series, settings.price
    if path is None or price is None:
        return None
    currency = price.currency
    quantity = Quantity(
        name="price",
        example="0.21",
        units=f"'{currency}/MWh' or '{currency}/kWh'",
        words=r"price|preis|prix|pris|lmp$",
        has_unit=find_price_unit,
        suits=lambda name: not _foreign(_money(name), currency) and "export" not in words(name),
        lowest=-MAX_PER_KWH,
        highest=MAX_PER_KWH,
        per_kwh=f"{currency}/kWh",
        digits=partial(_digits, currency),
    )
    file = TimedTable(path, quantity, settings)
    find = partial(_scale, str(path), currency)
    given = _scale("price_unit", currency, settings.price_unit or "")
    scales = {}
    for column in file.columns:
        money = [*_money(file.table.header[column]), *file.table.distinct("currency")]
        _check(str(path), money, currency)
        if (scale := file.scale(column, find, given)) is None:
            raise file.no_unit(column)
        scales[column] = scale
    rates, period = file.read(scales)
    prices = Prices(rates, price.value * JOULES_PER_KWH, period)
    prices.doubts, prices.is_picked_by_region = file.doubts, file.is_picked_by_region
    if warn:
        for number, doubt in enumerate(prices.doubts):
            warn(f"price-file:{number}", doubt)
        text = (
            f"{path} covers {prices.span}, and has no price for now. "
            f"Where it has none, {prices.default_per_kwh:g} {currency}/kWh is used."
        )
        prices.on_gap = lambda _: warn("price-gap", text)
    return prices


def _scale(origin: str, currency: str, text: str) -> float | None:
    """Money per kWh in one of the unit that `text` mentions."""
    if (unit := find_price_unit(text)) is None:
        return None
    money, kwh = unit
    _check(origin, [money], currency)
    return (find_money(money) or [1.0])[0] / kwh


def _digits(currency: str, cell: str, scale: float) -> str:
    """`-80` of `-€80`, `-80 EUR` or `(€80)`, if that is the money of the column's unit."""
    if cell[:1].isdigit() and cell[-1].isdigit():
        return cell
    cell = re.sub(r"^\((.*\d.*)\)$", r"-\1", cell)
    match = _MONEY_IN_CELL.search(cell)
    size, codes = (match and find_money(match[0])) or (0.0, [])
    is_own = currency in codes and any(math.isclose(size, scale * kwh) for kwh in (1, 1e3))
    return re.sub(r"^(-?) +", r"\1", _MONEY_IN_CELL.sub("", cell, 1).strip()) if is_own else cell


def _money(name: str) -> list[str]:
    """All that a column's name says of its currency."""
    parts = words(re.sub("(?i)price", " ", name))
    codes = [word.upper() for word in parts if word in _CODES.split()]
    return [*codes, unit[0]] if (unit := find_price_unit(name)) else codes


def _foreign(money: list[str], currency: str) -> list[str]:
    """The words among `money` that cannot mean `currency`."""
    named = (word for word in money if word.lower() != "currency")
    return [word for word in named if currency not in (find_money(word) or (1.0, []))[1]]


def _check(origin: str, money: list[str], currency: str) -> None:
    for word in _foreign(money, currency):
        raise SettingError(
            f"{origin} is in {'pence' if word == 'p' else word[:20]}, but price is in {currency}. "
            "Give price, and any budget of money, in the file's currency"
        )
