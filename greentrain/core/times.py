"""Dates, times and time zones as people, spreadsheets and services write them.

Nothing ambiguous is guessed.
"""

from __future__ import annotations

import re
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
# Hours east of UTC.
_ABBREVIATIONS = {
    "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3,
    "MSK": 3, "SAST": 2, "PKT": 5, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AWST": 8, "ACST": 9.5,
    "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "BRT": -3, "EST": -5, "EDT": -4,
    "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10,
    "AOE": -12,  # "anywhere on Earth", as conferences say
}  # fmt: skip
_AMBIGUOUS = {
    "CST": "-06:00 in North America or +08:00 in China",
    "IST": "+05:30 in India, +02:00 in Israel or +01:00 in Ireland",
    "AST": "-04:00 in the Americas or +03:00 in Arabia",
}
# Names that people also use for a region's clocks all year round, summer time included.
_REGIONS = {
    "WET": "Europe/Lisbon", "CET": "Europe/Brussels", "MEZ": "Europe/Berlin",
    "EET": "Europe/Athens", "ET": "America/New_York", "CT": "America/Chicago",
    "MT": "America/Denver", "PT": "America/Los_Angeles",
}  # fmt: skip
_USED_LOOSELY = {**_REGIONS, "EST": _REGIONS["ET"], "PST": _REGIONS["PT"]}
_ZONE_LAST = re.compile(r"(.+?) \(?([A-Za-z]+/[-+\w/]+|[ECMP]T|(?<=\()[^()]+(?=\)))\)?")


def parse_time(value: object, zone: tzinfo | None = None) -> float:
    """Unix time. One that names no zone is in `zone`, or else in this machine's."""
    text = str(value).strip()[:100]
    parts, named = _typed_time(text)
    cause = ""
    # A lone 01/02/2024 has no other dates to tell its order by, and a lone number may be anything.
    if parts and not parts.keys() & {"first", "serial"}:
        try:
            moment, zone = to_datetime(parts), parse_timezone(named) if named else zone
            _check_season(moment, parts.get("zone", "").upper())
            return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
        except (ValueError, OverflowError) as error:
            cause = f": {error}" if isinstance(error, SettingError) else ""
    raise SettingError(f"{text[:60]!r} should be a time such as '2027-03-01 18:00+01:00'{cause}")


def is_time(text: str) -> bool:
    """Whether it is meant as a date rather than as a duration, be it valid or not."""
    parts, _ = _typed_time(text.strip()[:100])
    return bool(re.match(r"\s*\d{4}-\d", text) or (parts and "serial" not in parts))


def _typed_time(text: str) -> tuple[TimeParts | None, str]:
    """Its parts, and a zone after them such as Europe/Paris, which no file's cell has."""
    match = _ZONE_LAST.fullmatch(text)
    return (split_time(match[1]), match[2]) if match else (split_time(text), "")


def _check_season(moment: datetime, name: str) -> None:
    """Whoever types CET for a day in July probably means CEST, but may not."""
    try:
        local = moment.replace(tzinfo=parse_timezone(_USED_LOOSELY[name]))
    except (KeyError, SettingError):  # or this machine has no list of zones
        return
    if local.utcoffset() != moment.utcoffset():
        raise SettingError(
            f"{name} is winter time, but summer time holds on {moment:%Y-%m-%d}; "
            f"write {local.tzname()}, or {moment:%z} if you mean {name}"
        )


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


@cache
def _zone(text: str) -> tzinfo:
    """Beside a time, an abbreviation is one offset, which tells the repeated hour's two apart."""
    hours = _ABBREVIATIONS.get(text.upper())
    return parse_timezone(text) if hours is None else timezone(timedelta(hours=hours))


def parse_timezone(value: object) -> tzinfo:
    text = str(value).strip()[:200]
    name = text.upper()
    if name in {"UTC", "GMT", "Z"}:
        return timezone.utc
    if match := re.fullmatch(r"(?:UTC|GMT)? ?([-+])(1[0-4]|0?\d)(?::?([0-5]\d))?", name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if name in _AMBIGUOUS:
        raise SettingError(f"the time zone {name} is ambiguous; write {_AMBIGUOUS[name]}")
    if name in _ABBREVIATIONS.keys() - _REGIONS.keys():
        return _zone(name)
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(_REGIONS.get(name, text))
    except (KeyError, ValueError, OSError):
        raise SettingError(
            f"{text!r} is not a time zone, such as 'UTC', '+01:00' or 'Europe/Paris'"
        ) from None
