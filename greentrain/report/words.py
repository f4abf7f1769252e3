"""Small pieces of English and of number formatting that every format shares."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone

from greentrain.core.units import format_number

_LAST_UNIX_TIME = 253_402_300_799.0  # the end of the year 9999


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], most: int = 5) -> str:
    shown = [*items[:most], f"{len(items) - most} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def percent(ratio: float) -> str:
    """A share that is not quite whole never reads as 100%."""
    digits = 3
    while digits < 7 and format_number(100 * ratio, digits) == "100" and abs(ratio - 1) > 1e-7:
        digits += 1
    return f"{format_number(100 * ratio, digits)}%" if abs(ratio) >= 1e-4 or not ratio else "<0.01%"


def large(number: float) -> str:
    """Such as 12,345, 1.5 billion or 3.14e23."""
    if number >= 1e15:
        return f"{number:.2e}".replace("+", "")
    for scale, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if number >= scale:
            return f"{format_number(number / scale, 4)} {word}"
    return f"{number:,.0f}" if number >= 1000 else format_number(number)


def utc(unix_time: float) -> datetime:
    return datetime.fromtimestamp(min(max(0.0, unix_time), _LAST_UNIX_TIME), timezone.utc)


def printable(text: str) -> str:
    """One line without control characters, which could steer a terminal or end a table's row."""
    return "".join(char if char.isprintable() else " " for char in text)
