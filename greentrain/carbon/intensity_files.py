"""Intensity files as people download them: the unit of their values, and their kind."""

from __future__ import annotations

import re
from pathlib import Path

from greentrain.carbon.intensity import Basis, Intensity
from greentrain.carbon.series import IntensitySeries
from greentrain.carbon.services.replies import read_saved_reply
from greentrain.carbon.timed_tables import Quantity, TimedTable
from greentrain.core.errors import SettingError
from greentrain.core.io.csv_files import NUMBER, fold
from greentrain.core.units import DAY
from greentrain.settings.carbon import (
    GRAMS_PER_POUND,
    MAX_GRAMS_PER_KWH,
    CarbonSettings,
    find_intensity_unit,
)


def read_series(path: Path, settings: CarbonSettings | None = None) -> IntensitySeries:
    """The file's series. `settings` gives what the file leaves open."""
    settings = settings or CarbonSettings()
    if path.suffix.lower() == ".json":
        return read_saved_reply(path)
    basis = settings.intensity_basis
    quantity = Quantity(
        name="intensity",
        example="57",
        units="'g/kWh', 'kg/kWh' or 'lb/MWh'",
        words=r"intensit|moer|aoer|emissionfactor|^(value|actual|ci)$",
        has_unit=find_intensity_unit,
        suits=lambda name: _basis(name) == (basis or "life-cycle"),
        lowest=0.0,
        highest=MAX_GRAMS_PER_KWH,
        per_kwh="g/kWh",
    )
    file = TimedTable(path, quantity, settings)
    if basis and _basis(file.table.header[file.columns[0]]) not in (basis, "unknown"):
        raise SettingError(f"{path} has no {basis} intensity; leave intensity_basis out")
    given = settings.intensity_unit
    rates, period = file.read(
        {n: file.scale(n, find_intensity_unit, given) or _usual_scale(file) for n in file.columns}
    )
    about = " ".join([path.name, *file.table.rows[0].cells]).lower()
    if len(rates.times) == 1 and "yearly" in about:
        period = 366 * DAY
    series = IntensitySeries(rates, _kind(file, basis), period)
    series.doubts = file.doubts
    return series


def _basis(name: str) -> Basis:
    if re.search(r"lifecycle|lca$", fold(name)):
        return "life-cycle"
    return "direct" if "direct" in fold(name) else "unknown"


def _usual_scale(file: TimedTable) -> float:
    """Grams per kWh in the unit of a file that names none."""
    table, column = file.table, file.columns[0]
    if file.publisher.name == "WattTime" and not re.search("health|index", table.path.name):
        return GRAMS_PER_POUND / 1e3
    # A plain "intensity" is in g/kWh, like the setting. Values up to 2 would rather be kg/kWh.
    if re.fullmatch(r"(grid|carbon|co2e?)*intensity(actual|elec)?", fold(table.header[column])):
        cells = (cell for index in file.columns for cell in table.column(index))
        wholes = (re.split("[.,]", cell)[0] for cell in filter(NUMBER.fullmatch, cells))
        if any(whole not in ("", "0", "1", "2") for whole in wholes):
            return 1.0
    raise file.no_unit(column)


def _kind(file: TimedTable, given: Basis | None) -> Intensity:
    """What kind of figure the column holds, and who says so."""
    table, publisher, place = file.table, file.publisher.name, file.zone
    name = table.header[file.columns[0]]
    source = f"{publisher}, {table.path.name}" if publisher else table.path.name
    basis = _basis(name)
    if publisher == "WattTime":
        average = "aoer" in table.path.name + table.text(table.rows[0], "signal_type")
        return Intensity(0.0, source, place, "average" if average else "marginal", "direct")
    if publisher in ("NESO", "RTE", "EIA"):
        return Intensity(0.0, source, place, "average", "direct")
    basis = given if given and basis == "unknown" else basis
    if re.search("marginal|moer", fold(name)):
        return Intensity(0.0, source, place, "marginal", basis)
    return Intensity(0.0, source, place, "average" if publisher else "unknown", basis)
