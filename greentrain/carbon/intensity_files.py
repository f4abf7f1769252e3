"""Intensity files as people download them: Electricity Maps, NESO, WattTime, or any series."""

from __future__ import annotations

import re
from pathlib import Path

from greentrain.carbon.intensity import Basis, Intensity
from greentrain.carbon.places import zone_spellings
from greentrain.carbon.series import IntensitySeries
from greentrain.carbon.services.replies import read_saved_reply
from greentrain.carbon.timed_tables import (
    NUMBER,
    find_publisher,
    find_time_column,
    rate_points,
    read_timed_table,
)
from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.io.csv_files import Row, Table, fold
from greentrain.core.units import DAY
from greentrain.settings.carbon import (
    GRAMS_PER_POUND,
    MAX_GRAMS_PER_KWH,
    CarbonSettings,
    find_intensity_unit,
)

_INTENSITY_NAME = re.compile(r"intensit|moer|aoer|emissionfactor|^(value|actual|forecast|ci)$")
_ZONE_COLUMNS = ("zone id", "zone", "region", "zone name", "country")


def read_series(path: Path, settings: CarbonSettings | None = None) -> IntensitySeries:
    """The file's series. `settings` gives the zone, basis, unit, time zone and date order."""
    settings = settings or CarbonSettings()
    if path.suffix.lower() == ".json":
        return read_saved_reply(path)
    table = read_timed_table(path, "an intensity", "57")
    rows, place = _rows_of_zone(table, settings.region)
    time_column = find_time_column(table, rows[0])
    actual, forecast = _value_columns(table, time_column, settings.intensity_basis)
    values = [
        (table.number(row, actual), None if forecast is None else table.number(row, forecast))
        for row in rows
    ]
    largest = max((value or 0.0 for pair in values for value in pair), default=0.0)
    scale = _unit(table, actual, settings.intensity_unit, largest)
    grams = (
        [_grams(table, row, value, scale) for value in pair]
        for row, pair in zip(rows, values, strict=True)
    )
    points = rate_points(table, rows, time_column, grams, settings)
    if not points:
        raise SettingError(f"{path} has no intensity values")
    yearly = len(points) == 1 and re.search(
        r"yearly", " ".join([path.name, *rows[0].cells]).lower()
    )
    kind = _kind(table, actual, place, settings.intensity_basis)
    return IntensitySeries(points, kind, 366 * DAY if yearly else None)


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


def _value_columns(table: Table, time_column: int, basis: str | None) -> tuple[int, int | None]:
    """The columns of the actual intensity and of its forecast."""
    names = table.header
    others = [
        index
        for index in range(len(names))
        if index != time_column and any(NUMBER.fullmatch(row.cells[index]) for row in table.rows)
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
    """Grams per kWh in one of the column's unit."""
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
    if find_publisher(table) == "WattTime" and not re.search("health|index", table.path.name):
        return GRAMS_PER_POUND / 1e3
    # A plain "intensity" is in g/kWh, like the setting. Values up to 2 would rather be kg/kWh.
    if re.fullmatch(r"(grid|carbon|co2e?)*intensity(actual)?", fold(name)) and largest > 2:
        return 1.0
    raise SettingError(
        f"{table.path} names no unit for {name or 'its values'!r}. "
        "Set intensity_unit to 'g/kWh', 'kg/kWh' or 'lb/MWh'"
    )


def _grams(table: Table, row: Row, value: float | None, scale: float) -> float | None:
    if value is not None and not 0 <= value * scale <= MAX_GRAMS_PER_KWH:
        raise table.error(
            row,
            f"{value * scale:g} g/kWh is outside 0 to {MAX_GRAMS_PER_KWH:g}. "
            "Check the unit, or empty the cell if the value is missing",
        )
    return None if value is None else round(value * scale, 9)


def _kind(table: Table, column: int, place: str | None, given: Basis | None) -> Intensity:
    """What kind of figure the column holds, and who says so."""
    publisher, name = find_publisher(table), table.header[column]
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
