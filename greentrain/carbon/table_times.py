"""Finding a table's times: their column, their zone, and when each row starts and ends."""

from __future__ import annotations

import math
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache, cached_property, lru_cache
from itertools import chain, compress, count

from greentrain.carbon.publishers import Publisher
from greentrain.core.io.csv_files import NUMBER, SEPARATORS, LongTable, fold, words
from greentrain.core.times import TimeParts, parse_timezone, split_time, to_datetime
from greentrain.settings.carbon import CarbonSettings

_EPOCH = datetime(1970, 1, 1)
_BETWEEN = re.compile(r"\s(?:[-\u2013]|to)\s|/(?=\d{4}-\d\d-)")
_YEAR = r"(?:19|20|21)\d\d"
_PERIOD = re.compile(
    rf"(?P<year>{_YEAR})(?:[-/M](?P<month>\d\d?)|\.0)?|(?P<of>\w{{1,9}})[-/. ](?P<in>{_YEAR})"
)
_TIME_OF_DAY = re.compile(r"\d\d?(:\d\d.{0,24}|\s?-\s?\d\d?)")
_NUMBER_WITH_CLOCK = re.compile(r"\d{10,}|\d{5,}[.,]\d+")  # a Unix time, or a spreadsheet's
_NAMED = re.compile(r"time|date|datum|from|start|period|hour|minute|utc|month|^(year|jahr)$")
_ENDING = {"end", "ending", "ended", "to", "until", "bis", "ende", "fin"}
_EXACT = {"zone", "unix", "unix_ms"}  # with one of these parts, a time needs no zone
_CALENDAR = ("year", "month", "day")
_HOUR = re.compile(r"(local|utc)?(hours?|heures?|stunde|he)(ending|beginning|number)?(utc)?")
_FIXED_ZONE = re.compile(r"(?i:utc|(?<![a-z])gmt)(?: ?[-+]\d\d?(?::\d\d)?)?(?![a-z])")
_NAMED_ZONE = re.compile(r"(?:Africa|America|Asia|Australia|Europe|Pacific)/\w+")
# The first that a name has counts, so that CET/CEST and GMT/BST follow the seasons.
_ZONE_WORDS = {"bst": "Europe/London"} | {
    word: word for word in ("cet", "mez", "eet", "wet", "cest", "mesz", "aest", "awst", "jst")
}


def is_time(cell: str) -> bool:
    """A time or an interval. A year or a month does not count, since a title may have one."""
    start, *ends = _BETWEEN.split(cell)
    # Under the wrong separator, an interval's end would hold the next cells.
    return all(map(_split, (start, *(end for end in ends if set(end) & set(SEPARATORS)))))


def is_period(cell: str) -> bool:
    return _period(cell) is not None


class TableTimes:
    """The time of each row of a table. `columns` are those that hold a time or a part of one."""

    def __init__(self, table: LongTable, publisher: Publisher, settings: CarbonSettings) -> None:
        self._table, self._publisher, self._settings = table, publisher, settings
        self._first = table.rows[0].cells[: len(table.header)]
        found = [i for i, cell in enumerate(self._first) if is_time(cell) or is_period(cell)]
        # A real-time price of 2000 is no year.
        rates = (i for i in found if re.search("price|intensity|[km]wh", fold(table.header[i])))
        found = sorted({*found} - {i for i in rates if NUMBER.fullmatch(self._first[i])})
        if not found:
            raise table.error(table.rows[0], "it has no time, such as 2024-03-01 14:00Z")
        self._column, *others = sorted(found, key=self._rank)
        self._clock = self._clock_column(self._column)
        own = [self._column, *([] if self._clock is None else [self._clock])]
        name = " ".join(table.header[index] for index in own)
        stated = _mentioned_zone(name)
        self.doubts: list[str] = []
        self.zone = stated or self._unstated_zone(name)
        ends = (i for i in others if self._ends(i) and ":" in self._first[i])
        self._end = next((i for i in ends if _mentioned_zone(table.header[i]) == stated), None)
        self._between = _BETWEEN.search(self._first[self._column])
        self.are_ends = not self._between and (
            publisher.times_end
            or any(map(self._ends, own))
            or bool(re.search(r"(hour|interval)[- ]ending", " ".join(table.titles).lower()))
            or (self._clock is not None and self._counts_from_one(self._clock))
        )
        self.columns = {*own, *(i for i in others if _NAMED.search(fold(table.header[i])))}
        self.columns |= {i for i, name in enumerate(table.header) if fold(name) in _CALENDAR}
        self.columns |= {i for i, name in enumerate(table.header) if _HOUR.fullmatch(fold(name))}
        self._repeated: dict[float, float] = {}  # when clocks go back: the first time, the second
        self._day = cache(self._parse_day)

    def read(self) -> tuple[array[float], array[float]]:
        """Each row's time, and each row's end if the table gives those. Unknown ends are 0."""
        texts, end_texts = self._texts()
        times = self._table.convert(self._unix_time, texts, array("d"))
        if self._repeated:
            rows = list(compress(count(), map(self._repeated.__contains__, times)))
            seen: set[float] = set()
            for row in rows if times[0] <= times[-1] else reversed(rows):
                seen ^= {times[row]}
                times[row] = times[row] if times[row] in seen else self._repeated[times[row]]
        return times, array("d", map(self._end_time, end_texts, times))

    def _rank(self, index: int) -> tuple[bool, ...]:
        """The lowest is best."""
        name, cell = self._table.header[index], self._first[index]
        parts = _split(_BETWEEN.split(cell)[0]) or {}
        is_named = bool(_NAMED.search(fold(name)))
        is_exact = bool(parts.keys() & _EXACT or _FIXED_ZONE.search(name))
        has_clock = bool(parts.keys() & {"hour", "unix", "unix_ms", "serial"})
        return (
            bool(NUMBER.fullmatch(cell)) and not is_named and cell.count(".") < 2,  # a load, say
            bool(re.search("updated|created|generated|published", fold(name))),
            not parts,
            not has_clock and self._clock_column(index) is None,
            not is_exact,
            _mentioned_zone(name) is None and not is_exact,
            self._ends(index),
            not is_named,
            len(cell) == 4,  # a year, where another column may have its month
        )

    def _ends(self, index: int) -> bool:
        name = self._table.header[index]
        return bool(_ENDING & set(words(name))) or fold(name) in ("he", "hourending")

    def _clock_column(self, index: int) -> int | None:
        """The column with the time of day, if this one has only a date."""
        dates = (row.cells[index] for row in self._table.rows)
        if ":" in self._first[index] or any(map(_NUMBER_WITH_CLOCK.fullmatch, dates)):
            return None
        for other in chain(range(index + 1, len(self._first)), range(index)):
            cell, name = self._first[other], fold(self._table.header[other])
            if _TIME_OF_DAY.fullmatch(cell) or (NUMBER.fullmatch(cell) and _HOUR.fullmatch(name)):
                return other
        return None

    def _counts_from_one(self, clock: int) -> bool:
        """Hours from 1 to 24 are named after their ends."""
        hours = {re.split("[:.]", text)[0] for text in set(self._table.column(clock))}
        return "24" in hours and not hours & {"0", "00"}

    def _unstated_zone(self, name: str) -> tzinfo | None:
        given = self._settings.intensity_timezone
        usual = parse_timezone(self._publisher.timezone) if self._publisher.timezone else None
        has_offset = (_split(self._first[self._column]) or {}).keys() & _EXACT
        if given and usual and not has_offset and _offsets(given) != _offsets(usual):
            return self._either(given, usual)
        if given or "local" in fold(name):
            return given
        titles = (one for one in self._table.titles if re.search(r"time ?zone|times", one.lower()))
        return usual or _mentioned_zone(" ".join(titles))

    def _either(self, given: tzinfo, usual: tzinfo) -> tzinfo:
        """The setting holds, unless the run has a second file for which it may be meant."""
        zone, fix = given, "Unless you converted them, leave that setting out"
        intensity = self._settings.intensity or ""
        if self._settings.price_series and os.path.isfile(intensity):  # noqa: PTH113 (never raises)
            zone, fix = usual, "If you converted them, put their zone in their column's name"
        self.doubts.append(
            f"{self._table.path.name} is read in {zone}. {self._publisher.name} writes its times "
            f"in {usual}, and intensity_timezone is {given}. {fix}."
        )
        return zone

    def _texts(self) -> tuple[Iterator[str], Iterable[str]]:
        """Each row's time in one piece, and likewise its end."""
        table, first = self._table, self._first[self._column]

        def cells() -> Iterator[str]:
            names = _CALENDAR[1:] if re.fullmatch(_YEAR, first) else ()
            parts = [self._column, *(i for i in map(table.find, names) if i is not None)]
            columns = list(map(table.column, parts))
            return map("-".join, zip(*columns, strict=True)) if parts[1:] else columns[0]

        if self._between:
            mark = self._between[0]

            def halves(text: str) -> Sequence[str]:
                return text.split(mark) if mark in text else (*_BETWEEN.split(text), "")

            return (halves(text)[0] for text in cells()), (halves(text)[1] for text in cells())
        if self._clock is not None:
            clocks = map(cache(_time_of_day), table.column(self._clock))
            return map(" ".join, zip(cells(), clocks, strict=True)), ()
        if is_period(next(cells())):
            span = cache(lambda text: _period(text) or (text, ""))
            return (span(text)[0] for text in cells()), (span(text)[1] for text in cells())
        return cells(), () if self._end is None or self.are_ends else table.column(self._end)

    def _unix_time(self, text: str) -> float:
        """Few dates and few times of day make up millions of rows, so each is parsed only once."""
        if (cut := text.find(":") - 2) > 0:
            if (day := self._day(text[:cut])) and (clock := _parse_clock(text[cut:])):
                offset = day[1] if clock[1] is None else clock[1]
                if offset is not None:
                    return day[0] + clock[0] - offset
        elif _is_unix(text):
            return float(text) if len(text) != 13 or "." in text else float(text) / 1e3
        if not text.strip():
            return math.nan
        moment = self._parse(text)
        if moment.tzinfo:
            return moment.timestamp()
        if self.zone is None and (":" in text or moment.day > 1 or moment.hour):
            raise ValueError(
                f"{text!r} has no time zone, and its column names none. "
                "Set intensity_timezone, such as 'UTC' or 'Europe/Paris'"
            )
        zone = self.zone or timezone.utc  # a few hours do not matter to a month or a year
        first, second = (moment.replace(tzinfo=zone, fold=n).timestamp() for n in (0, 1))
        if second > first:
            self._repeated[first] = second
        return first

    def _end_time(self, text: str, start: float) -> float:
        try:
            end = self._unix_time(text)
        except ValueError:
            return 0.0
        if end <= start:
            return self._repeated.get(end, 0.0)
        # An interval that is written to end at 12:59 or 12:59:59 includes that minute.
        return end + -end % 60 + 60 * (end % 900 == 840 and end - start > 60) if end > 0 else 0.0

    def _parse_day(self, text: str) -> tuple[float, float | None] | None:
        """Its midnight as if in UTC, and the zone's offset unless that changes around the day."""
        text = re.sub(r"(T|,? ?(at)? ?)$", "", text)
        if (split_time(text) or {"hour": ""}).keys() & {"hour", *_EXACT}:
            return None
        try:
            midnight = self._parse(text)
        except ValueError:
            return None
        zone = self.zone
        offsets = {zone.utcoffset(midnight + timedelta(n)) for n in (-1, 2)} if zone else set()
        offset = offsets.pop() if len(offsets) == 1 else None
        return (
            midnight - _EPOCH
        ).total_seconds(), None if offset is None else offset.total_seconds()

    def _parse(self, text: str) -> datetime:
        if (parts := _split(text)) is None:
            raise ValueError(f"{text[:40]!r} is not a time, such as 2024-03-01 14:00Z")
        if _is_unclear(parts) and not self._date_order:
            raise ValueError(
                f"{text!r} could have the day or the month first. "
                "Set intensity_date_order to 'dmy' or 'mdy'"
            )
        try:
            moment = to_datetime(parts, not _is_unclear(parts) or self._date_order == "dmy")
            if not 1900 <= moment.year <= 2200:
                raise ValueError("the year is out of range")
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{text!r} is not a valid time: {error}") from None
        return moment

    @cached_property
    def _date_order(self) -> str | None:
        """Told from the dates such as 13/02/2024 that can be read in only one way."""
        dates = {text[:10] for text in self._table.column(self._column)}
        found = [
            m for date in dates if (m := re.search(r"(?<![-/\d])(\d\d?)[-/](\d\d?)[-/]", date))
        ]
        orders = [
            order for order, n in (("dmy", 1), ("mdy", 2)) if any(int(m[n]) > 12 for m in found)
        ]
        given = self._settings.intensity_date_order or self._publisher.date_order
        return orders[0] if len(orders) == 1 else given


_is_unix = re.compile(r"[12]\d{9}(?:\d{3}|\.\d{3,9}|\.\d)?", re.ASCII).fullmatch


def _offsets(zone: tzinfo) -> list[timedelta | None]:
    """In winter and in summer."""
    return [zone.utcoffset(datetime(2025, month, 1)) for month in (1, 7)]


def _is_unclear(parts: TimeParts) -> bool:
    return int(parts.get("first", 0)) != int(parts.get("second", 0))


def _split(text: str) -> TimeParts | None:
    """A label such as (CEST) tells apart the two hours that have one name. (CET/CEST) does not."""
    return split_time(re.sub(r"\((?:([A-Z]+)|[A-Z]+/[A-Z]+)\)$", r"\1", text))


@lru_cache(maxsize=1 << 17)
def _parse_clock(text: str) -> tuple[float, float | None] | None:
    """Seconds since midnight, and the offset if it has one."""
    if (fraction := re.search(r"(?<=:\d\d:\d\d)\.\d+", text)) is not None:
        whole = _parse_clock(text.replace(fraction[0], "", 1))
        return whole and (whole[0] + float(fraction[0]), whole[1])
    with suppress(ValueError):
        if parts := _split(f"1970-01-01 {text.lstrip('T')}"):
            moment = to_datetime(parts)
            offset = moment.utcoffset()
            seconds = (moment.replace(tzinfo=None) - _EPOCH).total_seconds()
            return seconds, None if offset is None else offset.total_seconds()
    return None


def _time_of_day(text: str) -> str:
    """Of `7`, `07:00` or `07 - 08`."""
    start = re.split(r"\s[-\u2013]\s|(?<=^\d\d)-|(?<=^\d)-", text)[0]
    return f"{float(start):g}:00" if re.fullmatch(r"[\d.]+(?i:e\+\d+)?", start) else start


def _period(text: str) -> tuple[str, str] | None:
    """The first day of a year or a month, and that of the next."""
    if not (match := _PERIOD.fullmatch(text)):
        return None
    year, name = int(match["year"] or match["in"]), match["month"] or match["of"]
    if not name:
        return f"{year}-01-01", f"{year + 1}-01-01"
    with suppress(ValueError):
        if parts := split_time(f"{year}-{name}-1") or split_time(f"1 {name} {year}"):
            start = to_datetime(parts)
            return f"{start:%Y-%m-%d}", f"{start + timedelta(32):%Y-%m}-01"
    return None


def _mentioned_zone(text: str) -> tzinfo | None:
    """The time zone that a column's name or a title states, as "Datetime (UTC)" does."""
    named = [zone for word, zone in _ZONE_WORDS.items() if word in words(text)]
    if match := _NAMED_ZONE.search(text) or (None if named else _FIXED_ZONE.search(text)):
        return parse_timezone(match[0])
    return parse_timezone(named[0]) if named else None
