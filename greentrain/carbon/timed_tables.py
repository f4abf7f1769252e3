"""Dates and times as spreadsheets and people write them. Nothing ambiguous is guessed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import Row, Table
from greentrain.settings.carbon import parse_timezone

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<year>[12]\d{3})(?P<month>[01]\d)(?P<day>[0-3]\d)",
    rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?{_YEAR}",
    rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}",
    rf"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_MONTH}[-/ ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[-/ ]{_YEAR}",
)
_CLOCK = (
    r"(?:(?:t|,? (?:at )?)(?P<hour>\d\d?)(?:[:.h]?(?P<minute>\d\d)"
    r"(?:[:.]?(?P<seconds>\d\d(?:[.,]\d+)?))?)? ?(?P<half>[ap])?(?(half)\.?m\.?))?"
    r" ?(?P<zone>z|[a-z]{3,4}|(?:utc|gmt)?[-+]\d\d?(?::?\d\d)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_PATTERNS = [re.compile(_WEEKDAY + date + _CLOCK, re.ASCII) for date in _DATES]
_UNIX = re.compile(r"[12]\d{9}(\.\d+)?|([12]\d{12})", re.ASCII)
_SERIAL = re.compile(r"[3-6]\d{4}([.,]\d+)?", re.ASCII)  # a spreadsheet's days since 1899-12-30
# Others, such as CST and IST, mean different offsets in different countries.
_ABBREVIATIONS = {"cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "edt": -4, "pdt": -7}
_ZONE_MENTION = re.compile(
    r"(?<![A-Za-z])(?:(?i:utc|gmt)(?: ?[-+]\d\d?(?::\d\d)?)?"
    r"|(?:Africa|America|Asia|Australia|Europe|Pacific)/\w+)(?![A-Za-z])"
)


class _Stamp(NamedTuple):
    row: Row
    text: str
    parts: dict[str, str]


def looks_like_time(text: str) -> bool:
    return _parts(text) is not None


def mentioned_zone(text: str) -> tzinfo | None:
    """The time zone that a column's name or a title states, as "Datetime (UTC)" does."""
    match = _ZONE_MENTION.search(text)
    return parse_timezone(match[0]) if match else None


def read_times(
    table: Table,
    cells: Sequence[tuple[Row, str]],
    zone: tzinfo | None,
    date_order: str | None,
) -> Iterator[float]:
    """Unix times. `zone` applies to those without an offset of their own."""
    stamps = []
    for row, text in cells:
        if (parts := _parts(text)) is None:
            raise table.error(row, f"{text[:40]!r} is not a time, such as 2024-03-01 14:00Z")
        stamps.append(_Stamp(row, text, parts))
    day_first = (date_order or _date_order(table, stamps)) == "dmy"
    repeated: set[datetime] = set()
    for row, text, parts in stamps:
        if "unix" in parts:
            yield float(parts["unix"])
            continue
        try:
            moment = _wall_clock(parts, day_first)
            own_zone = _zone(parts["zone"]) if "zone" in parts else zone
        except (ValueError, OverflowError) as error:
            raise table.error(row, f"{text!r} is not a valid time: {error}") from None
        if own_zone is None:
            raise table.error(
                row,
                f"{text!r} has no time zone, and its column names none. "
                "Set intensity_timezone, such as 'UTC' or 'Europe/Paris'",
            )
        # When clocks go back, an hour comes twice; `fold` picks the second.
        yield moment.replace(tzinfo=own_zone, fold=int(moment in repeated)).timestamp()
        repeated.add(moment)


def _parts(text: str) -> dict[str, str] | None:
    if len(text) > 60:
        return None
    text = " ".join(text.lower().split())
    if match := _UNIX.fullmatch(text):
        return {"unix": f"{text}e-3" if match[2] else text}
    if _SERIAL.fullmatch(text):
        return {"serial": text.replace(",", ".")}
    for pattern in _PATTERNS:
        if match := pattern.fullmatch(text):
            return {key: value for key, value in match.groupdict().items() if value}
    return None


def _date_order(table: Table, stamps: Sequence[_Stamp]) -> str:
    unclear = [s for s in stamps if int(s.parts.get("first", 0)) != int(s.parts.get("second", 0))]
    orders = {
        order
        for order, key in (("dmy", "first"), ("mdy", "second"))
        if any(int(stamp.parts[key]) > 12 for stamp in unclear)
    }
    if unclear and len(orders) != 1:
        raise table.error(
            unclear[0].row,
            f"{unclear[0].text!r} could have the day or the month first. "
            "Set intensity_date_order to 'dmy' or 'mdy'",
        )
    return orders.pop() if orders else "dmy"


def _wall_clock(parts: dict[str, str], day_first: bool) -> datetime:
    if "serial" in parts:
        return datetime(1899, 12, 30) + timedelta(minutes=round(float(parts["serial"]) * 1440))
    if "first" in parts:
        day, month = int(parts["first"]), int(parts["second"])
        day, month = (day, month) if day_first else (month, day)
    else:
        day = int(parts["day"])
        month = _MONTHS.index(parts["name"]) + 1 if "name" in parts else int(parts["month"])
    year = int(parts["year"]) + (2000 if len(parts["year"]) == 2 else 0)
    hour, minute = int(parts.get("hour", 0)), int(parts.get("minute", 0))
    seconds = float(parts.get("seconds", "0").replace(",", "."))
    if hour > (12 if "half" in parts else 24) or minute > 59 or seconds >= 61:
        raise ValueError("the time of day is out of range")
    if not 1990 <= year <= 2200:
        raise ValueError("the year is out of range")
    if "half" in parts:
        hour = hour % 12 + 12 * (parts["half"] == "p")
    return datetime(year, month, day) + timedelta(hours=hour, minutes=minute, seconds=seconds)


def _zone(text: str) -> tzinfo:
    if text in _ABBREVIATIONS:
        return timezone(timedelta(hours=_ABBREVIATIONS[text]))
    if text.isalpha() and text not in ("z", "utc", "gmt"):
        raise SettingError(f"the time zone {text.upper()} is ambiguous; write its offset instead")
    return parse_timezone(text)
