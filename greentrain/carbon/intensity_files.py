"""Intensity files as people download them: Electricity Maps, NESO, WattTime, or any series."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import timezone, tzinfo
from pathlib import Path
from typing import Literal

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.places import zone_spellings
from greentrain.carbon.series import DAY, IntensitySeries, RatePoint
from greentrain.carbon.services.replies import read_saved_reply
from greentrain.carbon.timed_tables import looks_like_time, mentioned_zone, read_times
from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.io.csv_files import Row, Table, fold, read_data_table
from greentrain.settings.carbon import (
    GRAMS_PER_POUND,
    MAX_GRAMS_PER_KWH,
    CarbonSettings,
    find_intensity_unit,
)

Basis = Literal["direct", "life-cycle", "unknown"]
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.{0,14}")
_INTENSITY_NAME = re.compile(r"intensit|moer|aoer|emissionfactor|^(value|actual|forecast|ci)$")
_ZONE_COLUMNS = ("zone id", "zone", "region", "zone name", "country")


def read_series(path: Path, settings: CarbonSettings | None = None) -> IntensitySeries:
    """The file's series. `settings` gives the zone, basis, unit, time zone and date order."""
    settings = settings or CarbonSettings()
    if path.suffix.lower() == ".json":
        return read_saved_reply(path)
    table = read_data_table(path, _is_data, "a time and an intensity, such as 2024-03-01 14:00Z,57")
    if not table.rows:
        raise SettingError(f"{path} has no intensity values")
    rows, place = _rows_of_zone(table, settings.region)
    time_column = _time_column(table, rows[0])
    actual, forecast = _value_columns(table, time_column, settings.intensity_basis)
    values = [
        (table.number(row, actual), None if forecast is None else table.number(row, forecast))
        for row in rows
    ]
    largest = max((value or 0.0 for pair in values for value in pair), default=0.0)
    scale = _unit(table, actual, settings.intensity_unit, largest)
    times = row_times(table, rows, time_column, settings)
    points: dict[float, RatePoint] = {}
    for row, time, pair in zip(rows, times, values, strict=True):
        point = RatePoint(time, *(_grams(table, row, value, scale) for value in pair))
        if pair != (None, None) and points.setdefault(time, point) != point:
            raise table.error(row, f"{row.cells[time_column]} comes twice, with different values")
    if not points:
        raise SettingError(f"{path} has no intensity values")
    yearly = len(points) == 1 and re.search(
        r"yearly", " ".join([path.name, *rows[0].cells]).lower()
    )
    kind = _kind(table, actual, place, settings.intensity_basis)
    return IntensitySeries(points.values(), kind, 366 * DAY if yearly else None)


def read_timed_table(path: Path, expected: str) -> tuple[Table, int]:
    """Any table of values over time, and the column that holds the times."""
    table = read_data_table(path, _is_data, expected)
    if not table.rows:
        raise SettingError(f"{path} has no row with {expected}")
    return table, _time_column(table, table.rows[0])


def row_times(
    table: Table, rows: list[Row], column: int, settings: CarbonSettings
) -> Iterator[float]:
    zone = _timezone(table, column, settings.intensity_timezone)
    cells = [(row, _time_text(row, column)) for row in rows]
    return read_times(table, cells, zone, settings.intensity_date_order)


def _is_data(cells: list[str]) -> bool:
    if len(cells) < 2 or not any(map(looks_like_time, cells)):
        return False
    numbers = (cell for cell in cells if _NUMBER.fullmatch(cell) and not looks_like_time(cell))
    return looks_like_time(cells[0]) or any(numbers)


def _publisher(table: Table) -> str:
    names = set(map(fold, table.header))
    if "zoneid" in names and any("carbonintensity" in name for name in names):
        return "Electricity Maps"
    if "actualcarbonintensitygco2kwh" in names or {"gas", "coal", "carbonintensity"} <= names:
        return "NESO"
    return "WattTime" if {"pointtime", "value"} <= names else ""


def _rows_of_zone(table: Table, region: str | None) -> tuple[list[Row], str | None]:
    """The rows of one zone, and that zone's name."""
    rows = table.rows
    columns = [index for name in _ZONE_COLUMNS if (index := table.find(name)) is not None]
    zones = sorted({row.cells[columns[0]] for row in rows} - {""}) if columns else []
    if len(zones) <= 1:
        return rows, zones[0] if zones else None
    for spelling in zone_spellings(region) if region else ():
        for column in columns:
            chosen = [row for row in rows if fold(row.cells[column]) == fold(spelling)]
            if len({row.cells[columns[0]] for row in chosen}) == 1:
                return chosen, chosen[0].cells[columns[0]]
    raise SettingError(
        f"{table.path} holds {len(zones)} zones. Set region to one of them, such as {zones[0]!r}."
        + did_you_mean(region or "", zones)
    )


def _time_column(table: Table, first: Row) -> int:
    """Of several, one in UTC is best; failing that, the first that is not an end or an update."""
    found = [index for index, cell in enumerate(first.cells) if looks_like_time(cell)]

    def rank(index: int) -> tuple[bool, bool, bool]:
        name = fold(table.header[index] if index < len(table.header) else "")
        other = re.search(r"^to$|^end|end(utc)?$|updated|created|generated", name)
        return bool(other), not re.search(r"time|date|from|start", name), "utc" not in name

    if not found:
        raise table.error(first, "it has no time, such as 2024-03-01 14:00Z")
    return min(found, key=rank)


def _time_text(row: Row, column: int) -> str:
    """The date, with the time of day if that has the next column."""
    date, clock = row.cells[column], "".join(row.cells[column + 1 : column + 2])
    return f"{date} {clock}" if ":" not in date and _TIME_OF_DAY.fullmatch(clock) else date


def _value_columns(table: Table, time_column: int, basis: str | None) -> tuple[int, int | None]:
    names = table.header
    others = [
        index
        for index in range(len(names))
        if index != time_column and any(_NUMBER.fullmatch(row.cells[index]) for row in table.rows)
    ]
    with_unit = [index for index in others if find_intensity_unit(names[index])]
    named = [index for index in others if _INTENSITY_NAME.search(fold(names[index]))]
    forecasts = [index for index in others if "forecast" in fold(names[index])]
    choices = next(
        (kept for group in (with_unit, named, others) if (kept := sorted({*group} - {*forecasts}))),
        forecasts,
    )
    wanted = [index for index in choices if _basis(names[index]) == (basis or "life-cycle")]
    choices = wanted or choices
    if not choices:
        raise SettingError(f"{table.path} has no intensity values")
    if len(choices) > 1:
        found = ", ".join(repr(names[index] or f"column {index + 1}") for index in choices[:6])
        raise SettingError(
            f"{table.path} could have its intensity in any of {found}. "
            "Keep one of them, and name it with its unit, as in 'intensity (g/kWh)'"
        )
    if basis and _basis(names[choices[0]]) not in (basis, "unknown"):
        raise SettingError(f"{table.path} has no {basis} intensity; leave intensity_basis out")
    return choices[0], forecasts[0] if forecasts else None


def _basis(name: str) -> Basis:
    if re.search(r"lifecycle|lca$", fold(name)):
        return "life-cycle"
    return "direct" if "direct" in fold(name) else "unknown"


def _unit(table: Table, column: int, given: float | None, largest: float) -> float:
    name = table.header[column]
    in_cells = {table.text(row, "unit") or table.text(row, "units") for row in table.rows} - {""}
    stated = {find_intensity_unit(text) for text in in_cells} or {find_intensity_unit(name)}
    if len(stated) > 1 or (in_cells and None in stated):
        raise SettingError(f"{table.path} has the units {sorted(in_cells)[:3]}, not one like g/kWh")
    own = stated.pop()
    if own and given and own != given:
        raise SettingError(f"{table.path} states a unit other than intensity_unit; leave that out")
    if scale := own or given or find_intensity_unit(" ".join(table.titles)):
        return scale
    if _publisher(table) == "WattTime" and not re.search("health|index", table.path.name):
        return GRAMS_PER_POUND / 1e3
    # As the setting of that name is, unless the name hints at another unit or the values do.
    if re.fullmatch(r"(grid|carbon|co2e?)*intensity(actual)?", fold(name)) and largest > 2:
        return 1.0
    raise SettingError(
        f"{table.path} names no unit for {name or 'its values'!r}. "
        "Set intensity_unit to 'g/kWh', 'kg/kWh' or 'lb/MWh'"
    )


def _timezone(table: Table, column: int, given: tzinfo | None) -> tzinfo | None:
    if stated := mentioned_zone(table.header[column]) or given:
        return stated
    if "local" in fold(table.header[column]):
        return None
    if _publisher(table) in ("NESO", "WattTime"):
        return timezone.utc
    titles = (title for title in table.titles if re.search(r"time ?zone|times", title.lower()))
    return mentioned_zone(" ".join(titles))


def _grams(table: Table, row: Row, value: float | None, scale: float) -> float | None:
    if value is not None and not 0 <= value * scale <= MAX_GRAMS_PER_KWH:
        raise table.error(
            row,
            f"{value * scale:g} g/kWh is outside 0 to {MAX_GRAMS_PER_KWH:g}. "
            "Check the unit, or empty the cell if the value is missing",
        )
    return None if value is None else round(value * scale, 9)


def _kind(table: Table, column: int, place: str | None, given: Basis | None) -> Intensity:
    publisher, name = _publisher(table), table.header[column]
    source = f"{publisher}, {table.path.name}" if publisher else table.path.name
    basis = _basis(name)
    if publisher == "Electricity Maps":
        return Intensity(0.0, source, place, "average", basis)
    if publisher == "NESO":
        return Intensity(0.0, source, "Great Britain", "average", "direct")
    if publisher == "WattTime":
        average = "aoer" in table.path.name + table.text(table.rows[0], "signal_type")
        return Intensity(0.0, source, place, "average" if average else "marginal", "direct")
    marginal = re.search("marginal|moer", fold(name))
    basis = given if given and basis == "unknown" else basis
    return Intensity(0.0, source, place, "marginal" if marginal else "unknown", basis)
