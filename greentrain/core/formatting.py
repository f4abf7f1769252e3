"""Quantities and small pieces of English, as people read them. `units` parses them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from itertools import groupby
from typing import NamedTuple

# Each unit's size in joules, grams or watts, largest first.
ENERGY_UNITS = {"MWh": 3.6e9, "kWh": 3.6e6, "Wh": 3600.0, "J": 1.0}
CARBON_UNITS = {"t CO2e": 1e6, "kg CO2e": 1e3, "g CO2e": 1.0}
POWER_UNITS = {"MW": 1e6, "kW": 1e3, "W": 1.0}
_LAST_UNIX_TIME = 253_402_300_799.0  # the end of the year 9999


class Unit(NamedTuple):
    """A unit to show values in, such as `Unit("kWh", 3.6e6)` for values in joules."""

    name: str
    size: float

    def format(self, value: float, digits: int = 4) -> str:
        return f"{format_number(value / self.size, digits)} {self.name}"


def fitting_unit(value: float, units: Mapping[str, float]) -> Unit:
    """The largest of `units` that `value` fills, or else the smallest."""
    for name, size in units.items():
        if abs(value) >= size:
            return Unit(name, size)
    return Unit(name, size)


def format_number(value: float, digits: int = 3) -> str:
    """At least `digits` significant figures, in a form that `units` can parse."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    text = f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_large(number: float) -> str:
    """Such as 12,345, 1.5 billion or 3.14e23."""
    if number >= 1e15:
        return f"{number:.2e}".replace("+", "")
    for scale, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if number >= scale:
            return f"{format_number(number / scale, 4)} {word}"
    return f"{number:,.0f}" if number >= 1000 else format_number(number)


def format_loss(loss: float) -> str:
    return format_number(loss, 4) if 1e-4 <= abs(loss) < 1e6 else f"{loss:.4g}"


def format_energy(joules: float) -> str:
    return fitting_unit(joules, ENERGY_UNITS).format(joules)


def format_carbon(grams: float) -> str:
    return fitting_unit(grams, CARBON_UNITS).format(grams)


def format_power(watts: float) -> str:
    return fitting_unit(watts, POWER_UNITS).format(watts)


def format_lever(kind: str, value: float) -> str:
    """A power cap in whole watts, or a clock, given in hertz, in whole megahertz."""
    return f"{value:.0f} W" if kind == "power_cap" else f"{value / 1e6:.0f} MHz"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{format_number(seconds)} s"
    minutes = round(seconds / 60)
    if minutes < 60:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if minutes < 48 * 60:
        return "{} h {} min".format(*divmod(minutes, 60))
    return "{} d {} h".format(*divmod(round(minutes / 60), 24))


def utc(unix_time: float) -> datetime:
    """Limited to the years that can be printed, since a ledger may hold any number."""
    return datetime.fromtimestamp(min(max(0.0, unix_time), _LAST_UNIX_TIME), timezone.utc)


def format_time(unix_time: float) -> str:
    return f"{utc(unix_time):%Y-%m-%d %H:%M} UTC"


def percent(ratio: float, digits: int = 3) -> str:
    """A share that is not quite whole never reads as 100%."""
    while digits < 7 and format_number(100 * ratio, digits) == "100" and abs(ratio - 1) > 1e-7:
        digits += 1
    return f"{format_number(100 * ratio, digits)}%" if abs(ratio) >= 1e-4 or not ratio else "<0.01%"


def plural(number: int, noun: str) -> str:
    """Such as "1 GPU" or "1,024 GPUs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], most: int = 5) -> str:
    """Such as "a, b and c", or "a, b and 7 more"."""
    shown = [*items[:most], f"{len(items) - most} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def number_ranges(numbers: Sequence[int], most: int | None = None) -> str:
    """Such as "0-4, 7", of rising numbers. Ranges beyond the `most` are left out."""
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    ranges = [f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans]
    return ", ".join([*ranges[:most], *["..."] * (ranges[:most] != ranges)])


def is_printable(text: str) -> bool:
    """Unlike `str.isprintable`, it allows the joiners in Persian and Indic words, and in emoji."""
    return text.replace("\u200c", "").replace("\u200d", "").isprintable()


def printable(text: str) -> str:
    """One line without control characters, which could steer a terminal or end a table's row."""
    return "".join(char if char.isprintable() else " " for char in text)
