"""Settings that turn joules into carbon, water and money."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path
from typing import Literal

from greentrain.core.errors import SettingError
from greentrain.core.money import find_currency
from greentrain.core.times import parse_timezone
from greentrain.core.units import Price, parse_amount, parse_number, parse_price, split_quantity
from greentrain.settings.declare import one_of, parse_path, parse_text, quantity, setting

# Lignite is near 1200, and marginal rates reach about 1500. More is a wrong unit.
MAX_GRAMS_PER_KWH = 3000.0
GRAMS_PER_POUND = 453.59237
_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "t": 1e6, "tonne": 1e6, "lb": GRAMS_PER_POUND}
_KWH = {"": 1e-3, "k": 1.0, "m": 1e3, "g": 1e6}
# Saved as Windows-1252, which has no ₂, "CO₂" becomes "CO?".
_UNIT = re.compile(
    r"(?<![a-z])(?![gt]wh)(kg|gram|g|tonne|t|lb)s?[ _.-]*(?:of )?(?:co[2²?]?[ _.-]*(?:eq|e)?)?"
    r"[ _.]*(?:/|per)?[ _]*([kmg]?) ?wh(?![a-z])"
)
# Money that several countries share. In a file, the setting `price` tells which is meant.
_SHARED_MONEY = {
    "kr": (1.0, ["DKK", "NOK", "SEK"]),
    "¥": (1.0, ["JPY", "CNY"]),
    **dict.fromkeys(("øre", "ore"), (0.01, ["DKK", "NOK", "SEK"])),
}
_PER_ENERGY = re.compile(r"(?:/|per|_)[ _]*([km])(?: ?wh[e_]?l?|(?:ilo|ega)watt[- ]?hour)(?![a-z])")
_UNIT_EXAMPLES = "'g/kWh', 'kg/kWh' or 'lb/MWh'"
_YEARS = ("y", "yr", "year", "years")


def find_intensity_unit(text: str) -> float | None:
    """Grams per kWh in one of the unit that `text` mentions, such as `lbs_co2_per_mwh`."""
    match = _UNIT.search(text.lower().replace("₂", "2"))
    return _GRAMS[match[1]] / _KWH[match[2]] if match else None


def parse_intensity_unit(value: object) -> float:
    if (scale := find_intensity_unit(parse_text(value))) is None:
        raise SettingError(f"{value!r} is not a unit of intensity, such as {_UNIT_EXAMPLES}")
    return scale


def find_money(word: str) -> tuple[float, list[str]] | None:
    """The size of a file's unit of money, and the currencies that it may stand for."""
    return _SHARED_MONEY.get(word.lower()) or find_currency(word)


def find_price_unit(text: str) -> tuple[str, float] | None:
    """The money in the unit that `text` mentions, and the kWh that it buys."""
    if not (match := _PER_ENERGY.search(text.lower())):
        return None
    *_, before, last = "", "", *re.findall(r"[^\W\d_]+|[$€£¢¥₹₩₪]", text[: match.start()])
    if not find_money(last) and not re.fullmatch("(?!lbs)[a-z]{3}|currency", last.lower()):
        return None
    # US$ and c€ are one unit, and "EUR cent" or "ct €" must not be taken for whole euros.
    is_pair = last.lower() != "currency" and find_money(before + last)
    is_cents = (find_money(before) or [1.0])[0] < 1
    return before + last if is_pair else before if is_cents else last, _KWH[match[1]]


def parse_price_unit(value: object) -> str:
    if find_price_unit(text := parse_text(value)) is None:
        raise SettingError(f"{value!r} is not a unit of price, such as 'EUR/MWh' or 'p/kWh'")
    return text


def parse_grams_per_kwh(value: object) -> float:
    number, unit = split_quantity(value)
    grams = number * (parse_intensity_unit(unit) if unit else 1.0)
    if not 0 <= grams <= MAX_GRAMS_PER_KWH:
        raise SettingError(f"{value!r} should lie between 0 and {MAX_GRAMS_PER_KWH:g} g/kWh")
    if not unit and 0 < number < 1:
        raise SettingError(
            f"{value!r} looks like kg/kWh. Write '{number:g} kg/kWh', or '{number:g} g/kWh'"
        )
    return grams


def parse_pue(value: object) -> float:
    pue = parse_number(value)
    if not 1 <= pue <= 10:
        raise SettingError(f"{value!r} is not a PUE, which lies between 1 and 10, such as 1.2")
    return pue


def parse_embodied(value: object) -> float:
    amount = parse_amount(value)
    if amount.dimension != "grams":
        raise SettingError(f"{value!r} should be a mass of CO2e, such as '150 kg'")
    return amount.value


parse_wue = quantity(("l/kwh",), 0, 200, "litres per kWh, such as '1.8 L/kWh'")
parse_years = quantity(_YEARS, 0.1, 50, "a number of years, such as '5 years'")


@dataclass(frozen=True, repr=False, eq=False)
class CarbonSettings:
    """The part of `Settings` about where the run is, and what a kWh costs there."""

    site: str | None = setting(None, parse_text, "A site profile, such as 'frontier'.")
    region: str | None = setting(
        None,
        parse_text,
        "A country, state, grid zone or cloud region, such as 'FR', 'DE-LU' or 'us-east-1'.",
    )
    intensity: str | None = setting(
        None,
        str,
        "Grams of CO2e per kWh, a CSV file, or a service: 'electricitymaps:ZONE', "
        "'watttime:REGION' or 'neso'.",
    )
    intensity_basis: Literal["life-cycle", "direct"] | None = setting(
        None,
        one_of("life-cycle", "direct"),
        "life-cycle or direct: which to take from a source that has both, or what a number is.",
    )
    intensity_column: str | None = setting(
        None, parse_text, "The column to read, in an intensity file that has several."
    )
    intensity_unit: float | None = setting(
        None, parse_intensity_unit, "The unit of an intensity file that names none, as in 'lb/MWh'."
    )
    intensity_timezone: tzinfo | None = setting(
        None, parse_timezone, "The time zone of an intensity or price file that names none."
    )
    intensity_date_order: Literal["dmy", "mdy"] | None = setting(
        None, one_of("dmy", "mdy"), "dmy or mdy, for a series with dates like 01/02/2024."
    )
    market_intensity: float | None = setting(
        None, parse_grams_per_kwh, "g/kWh of the site's supply contract, for a market-based figure."
    )
    pue: float = setting(1.0, parse_pue, "The facility's power usage effectiveness.")
    wue: float | None = setting(None, parse_wue, "Litres of water per kWh of facility energy.")
    price: Price | None = setting(None, parse_price, "Such as '0.12 USD/kWh' or '2 EUR/GPU-hour'.")
    price_series: Path | None = setting(
        None, parse_path, "A CSV file of electricity prices over time; price holds outside it."
    )
    price_column: str | None = setting(
        None, parse_text, "The column to read, in a price file that has several."
    )
    price_unit: str | None = setting(
        None, parse_price_unit, "The unit of a price file that names none, as in 'EUR/MWh'."
    )
    embodied_gpu: float | None = setting(
        None, parse_embodied, "CO2e of making one GPU, such as '164 kg'."
    )
    embodied_node: float | None = setting(
        None, parse_embodied, "CO2e of making one node without its GPUs, such as '2500 kg'."
    )
    hardware_years: float = setting(
        5.0, parse_years, "The service life over which embodied carbon is spread."
    )
