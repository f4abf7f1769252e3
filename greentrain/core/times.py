"""Dates, times and time zones as people, spreadsheets and services write them.

Nothing ambiguous is guessed.
"""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache

from greentrain.core.errors import SettingError

# The parts of a written time, by the names of the groups in the patterns below.
TimeParts = dict[str, str]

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
_UNIX = r"(?P<unix>[12]\d{9}(?:\.\d+)?)|(?P<unix_ms>[12]\d{12})"
_SERIAL = r"(?P<serial>[3-6]\d{4}(?:[.,]\d+)?)"  # a spreadsheet's days since 1899-12-30
# Others, such as CST and IST, mean different offsets in different countries.
_ABBREVIATIONS = {"cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "edt": -4, "pdt": -7}


def parse_time(value: object, zone: tzinfo | None = None) -> float:
    """Unix time. One that names no zone is in `zone`, or else in this machine's."""
    text = str(value).strip()
    parts = split_time(text)
    # A lone 01/02/2024 has no other dates to tell its order by, and a lone number may be anything.
    if parts and not parts.keys() & {"first", "serial"}:
        with suppress(ValueError, OverflowError):
            moment = to_datetime(parts)
            return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    raise SettingError(f"{text[:60]!r} should be a time such as '2027-03-01 18:00+01:00'")


def split_time(text: str) -> TimeParts | None:
    """None if it is no time. A date such as 01/02/2024 has a "first" and a "second" part."""
    if len(text) > 60:
        return None
    text = " ".join(text.lower().split())
    for pattern in _patterns():
        if match := pattern.fullmatch(text):
            return {key: value for key, value in match.groupdict().items() if value}
    return None


@cache
def _patterns() -> list[re.Pattern[str]]:
    """Compiled on first use, since every rank imports this module and few parse a time."""
    dates = (_WEEKDAY + date + _CLOCK for date in _DATES)
    return [re.compile(pattern, re.ASCII) for pattern in (_UNIX, _SERIAL, *dates)]


def to_datetime(parts: TimeParts, day_first: bool = True) -> datetime:
    """It has no zone unless the text had one. Raises ValueError for a time that does not exist."""
    if "unix" in parts or "unix_ms" in parts:
        seconds = float(parts["unix"]) if "unix" in parts else int(parts["unix_ms"]) / 1e3
        return datetime.fromtimestamp(seconds, timezone.utc)
    if "serial" in parts:
        days = float(parts["serial"].replace(",", "."))
        return datetime(1899, 12, 30) + timedelta(minutes=round(days * 1440))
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
    if "half" in parts:
        hour = hour % 12 + 12 * (parts["half"] == "p")
    midnight = datetime(year, month, day, tzinfo=_zone(parts["zone"]) if "zone" in parts else None)
    return midnight + timedelta(hours=hour, minutes=minute, seconds=seconds)


def _zone(text: str) -> tzinfo:
    if text in _ABBREVIATIONS:
        return timezone(timedelta(hours=_ABBREVIATIONS[text]))
    if text.isalpha() and text not in ("z", "utc", "gmt"):
        raise SettingError(f"the time zone {text.upper()} is ambiguous; write its offset instead")
    return parse_timezone(text)


def parse_timezone(value: object) -> tzinfo:
    text = str(value).strip()[:200]
    if text.upper() in {"UTC", "GMT", "Z"}:
        return timezone.utc
    if match := re.fullmatch(r"(?:UTC|GMT)? ?([-+])(1[0-4]|0?\d)(?::?([0-5]\d))?", text.upper()):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(text)
    except (KeyError, ValueError, OSError):
        raise SettingError(
            f"{text!r} is not a time zone, such as 'UTC', '+01:00' or 'Europe/Paris'"
        ) from None
