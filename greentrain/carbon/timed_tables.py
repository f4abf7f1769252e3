"""What files of intensity and of price share: a column of times, and a rate for each time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone, tzinfo
from pathlib import Path

from greentrain.carbon.series import RatePoint
from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import Row, Table, fold, read_data_table
from greentrain.core.times import TimeParts, parse_timezone, split_time, to_datetime
from greentrain.settings.carbon import CarbonSettings

NUMBER = re.compile(r"[-+\u2212]?[\d.,]+([eE][-+]?\d+)?")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.{0,14}")
_ZONE_MENTION = re.compile(
    r"(?<![A-Za-z])(?:(?i:utc|gmt)(?: ?[-+]\d\d?(?::\d\d)?)?"
    r"|(?:Africa|America|Asia|Australia|Europe|Pacific)/\w+)(?![A-Za-z])"
)


def read_timed_table(path: Path, what: str, example: str) -> Table:
    """A table that has rows. `what` is its kind of value, and `example` one such value."""
    expected = f"a time and {what}, such as 2024-03-01 14:00Z,{example}"
    table = read_data_table(path, _is_data, expected)
    if not table.rows:
        raise SettingError(f"{path} has no row with {expected}")
    return table


def find_publisher(table: Table) -> str:
    """The service whose download has these columns, or ""."""
    names = set(map(fold, table.header))
    if "zoneid" in names and any("carbonintensity" in name for name in names):
        return "Electricity Maps"
    if "actualcarbonintensitygco2kwh" in names or {"gas", "coal", "carbonintensity"} <= names:
        return "NESO"
    return "WattTime" if {"pointtime", "value"} <= names else ""


def find_time_column(table: Table, first: Row) -> int:
    """Of several, one in UTC is best; failing that, the first that is not an end or an update."""
    found = [index for index, cell in enumerate(first.cells) if split_time(cell)]

    def rank(index: int) -> tuple[bool, bool, bool]:
        name = fold(table.header[index] if index < len(table.header) else "")
        other = re.search(r"^to$|^end|end(utc)?$|updated|created|generated", name)
        return bool(other), not re.search(r"time|date|from|start", name), "utc" not in name

    if not found:
        raise table.error(first, "it has no time, such as 2024-03-01 14:00Z")
    return min(found, key=rank)


def rate_points(
    table: Table,
    rows: Sequence[Row],
    time_column: int,
    rates: Iterable[Sequence[float | None]],
    settings: CarbonSettings,
) -> list[RatePoint]:
    """`rates` has an actual value and a forecast for each row. A row with neither is left out."""
    points: dict[float, RatePoint] = {}
    times = _unix_times(table, rows, time_column, settings)
    for row, time, (actual, forecast) in zip(rows, times, rates, strict=True):
        point = RatePoint(time, actual, forecast)
        if (actual, forecast) != (None, None) and points.setdefault(time, point) != point:
            raise table.error(row, f"{row.cells[time_column]} comes twice, with different values")
    return list(points.values())


def _is_data(cells: list[str]) -> bool:
    if len(cells) < 2 or not any(map(split_time, cells)):
        return False
    numbers = (cell for cell in cells if NUMBER.fullmatch(cell) and not split_time(cell))
    return bool(split_time(cells[0])) or any(numbers)


def _unix_times(
    table: Table, rows: Sequence[Row], column: int, settings: CarbonSettings
) -> Iterator[float]:
    zone = _column_zone(table, column, settings.intensity_timezone)
    written = []
    for row in rows:
        text = _time_text(row, column)
        if (parts := split_time(text)) is None:
            raise table.error(row, f"{text[:40]!r} is not a time, such as 2024-03-01 14:00Z")
        written.append((row, text, parts))
    day_first = (settings.intensity_date_order or _date_order(table, written)) == "dmy"
    seen: set[datetime] = set()
    for row, text, parts in written:
        try:
            moment = to_datetime(parts, day_first)
            if not 1990 <= moment.year <= 2200:
                raise ValueError("the year is out of range")
        except (ValueError, OverflowError) as error:
            raise table.error(row, f"{text!r} is not a valid time: {error}") from None
        if moment.tzinfo is None and zone is None:
            raise table.error(
                row,
                f"{text!r} has no time zone, and its column names none. "
                "Set intensity_timezone, such as 'UTC' or 'Europe/Paris'",
            )
        # When clocks go back, an hour comes twice; `fold` picks the second.
        yield moment.replace(tzinfo=moment.tzinfo or zone, fold=int(moment in seen)).timestamp()
        seen.add(moment)


def _time_text(row: Row, column: int) -> str:
    """The date, with the time of day if that has the next column."""
    date, clock = row.cells[column], "".join(row.cells[column + 1 : column + 2])
    return f"{date} {clock}" if ":" not in date and _TIME_OF_DAY.fullmatch(clock) else date


def _date_order(table: Table, written: Sequence[tuple[Row, str, TimeParts]]) -> str:
    """Told from the dates such as 13/02/2024 that can be read in only one way."""
    unclear = [
        (row, text, parts)
        for row, text, parts in written
        if int(parts.get("first", 0)) != int(parts.get("second", 0))
    ]
    orders = {
        order
        for order, key in (("dmy", "first"), ("mdy", "second"))
        if any(int(parts[key]) > 12 for _, _, parts in unclear)
    }
    if unclear and len(orders) != 1:
        row, text, _ = unclear[0]
        raise table.error(
            row,
            f"{text!r} could have the day or the month first. "
            "Set intensity_date_order to 'dmy' or 'mdy'",
        )
    return orders.pop() if orders else "dmy"


def _column_zone(table: Table, column: int, given: tzinfo | None) -> tzinfo | None:
    if stated := _mentioned_zone(table.header[column]) or given:
        return stated
    if "local" in fold(table.header[column]):
        return None
    if find_publisher(table) in ("NESO", "WattTime"):
        return timezone.utc
    titles = (title for title in table.titles if re.search(r"time ?zone|times", title.lower()))
    return _mentioned_zone(" ".join(titles))


def _mentioned_zone(text: str) -> tzinfo | None:
    """The time zone that a column's name or a title states, as "Datetime (UTC)" does."""
    match = _ZONE_MENTION.search(text)
    return parse_timezone(match[0]) if match else None
