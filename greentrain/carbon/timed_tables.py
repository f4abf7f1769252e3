"""The one reader of intensity and price files. It finds the time, the zone and the value.

Where one of them is in doubt, the error names the setting that decides.
"""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress, islice
from operator import lt, sub
from pathlib import Path
from typing import NamedTuple

from greentrain.carbon.places import known_place
from greentrain.carbon.publishers import find_publisher
from greentrain.carbon.series import RateColumns, usual_period
from greentrain.carbon.table_times import TableTimes, is_period, is_time
from greentrain.carbon.table_zones import is_elsewhere, keep_zone_rows, naming_region, zone_in_name
from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.formatting import listed
from greentrain.core.io.csv_files import NUMBER, fold, read_long_table, words
from greentrain.core.units import HOUR
from greentrain.settings.carbon import CarbonSettings


class Quantity(NamedTuple):
    """What a file is read for."""

    name: str  # the settings <name>_column and <name>_unit are for it
    example: str  # of a value
    units: str  # examples, for a message
    words: str  # a pattern for the folded name of a column that holds it
    has_unit: Callable[[str], object]  # whether a text names one of its units
    suits: Callable[[str], object]  # whether a column of this name is better than another
    lowest: float
    highest: float
    per_kwh: str  # the unit of those two
    digits: Callable[[str, float], str] = lambda cell, scale: (
        cell
    )  # of a cell that repeats its unit


class TimedTable:
    """A file's rows for one zone, and the columns of its actual values and of their forecast."""

    def __init__(self, path: Path, quantity: Quantity, settings: CarbonSettings) -> None:
        expected = f"a time and its {quantity.name}, such as 2024-03-01 14:00Z,{quantity.example}"
        self.table = table = read_long_table(path, _is_data, expected)
        self.publisher = find_publisher(table)
        self._quantity, self._settings = quantity, settings
        self._times = TableTimes(table, self.publisher, settings)
        name, pattern = self.publisher.rows
        wanted = {text for text in table.distinct(name) if re.search(pattern, fold(text))}
        if name and wanted and (index := table.find(name)) is not None:
            table.keep(map(wanted.__contains__, table.column(index)))
        zone, self.is_picked_by_region = keep_zone_rows(table, settings.region)
        self.actual, self.forecast = self._find_values()
        self.columns = [index for index in (self.actual, self.forecast) if index is not None]
        self._check_short_rows()
        label = zone_in_name(table.header[self.columns[0]])
        if not getattr(settings, f"{quantity.name}_column"):
            is_regions = bool(self._of_region(self.columns[:1]))
            self.is_picked_by_region |= is_regions
            # In a file of someone's own making, CI is not Côte d'Ivoire.
            if is_regions or (self.publisher.name and known_place(label)):
                zone = zone or label
        self.zone = self.publisher.place or zone
        self.doubts = self._times.doubts  # what the user should hear, though the file can be read
        if is_elsewhere(self.zone or "", region := settings.region or ""):
            self.doubts.append(
                f"{path.name} holds the {quantity.name} of {self.zone}, but region is {region}. "
                "The file is used."
            )

    def scale(
        self, column: int, find: Callable[[str], float | None], given: float | None
    ) -> float | None:
        """The rate per kWh in one of the column's unit. `find` gives that for a text's unit."""
        table = self.table
        cells = table.distinct("unit", "units")
        stated = set(map(find, cells)) or {find(table.header[column])}
        if len(stated) > 1 or (cells and None in stated):
            found, expected = sorted(cells)[:3], self._quantity.units
            raise SettingError(f"{table.path} has the units {found}, not one like {expected}")
        stated |= {find(table.header[other]) for other in self.columns if stated == {None}}
        own = next(filter(None, stated), None)
        if own and given and not math.isclose(own, given):
            raise SettingError(
                f"{table.path} states a unit other than {self._quantity.name}_unit; leave that out"
            )
        return own or given or find(" ".join(table.titles)) or find(self.publisher.unit)

    def no_unit(self, column: int) -> SettingError:
        return SettingError(
            f"{self.table.path} names no unit for {self.table.name(column)!r}. "
            f"Set {self._quantity.name}_unit, such as {self._quantity.units}"
        )

    def read(self, scales: dict[int, float]) -> tuple[RateColumns, float | None]:
        """The rows that have a value, by `scales` for each column, and their period if known."""
        times, ends = self._times.read()
        actual, forecast = (
            [None] * len(times) if column is None else self._values(column, scales[column])
            for column in (self.actual, self.forecast)
        )
        rates = RateColumns(times, actual, forecast, ends)
        if not all(map(lt, times, islice(times, 1, None))) or math.isnan(times[0]):
            rates = _picked(rates, self._order(rates))
        if self._times.are_ends:
            rates = rates._replace(times=_starts(rates.times), ends=rates.times)
        period = rates.ends[0] - rates.times[0] if len(rates.ends) == 1 else 0.0
        pairs = zip(rates.actual, rates.forecast, strict=True)
        if not all(is_known := bytes(map((None, None).__ne__, pairs))):
            period = usual_period(rates.times)[0]  # so that an empty row is a gap
            rates = _picked(rates, array("I", compress(range(len(is_known)), is_known)))
        if not rates.times:
            raise self._no_values()
        return rates, period if period > 0 else None

    def _find_values(self) -> tuple[int | None, int | None]:
        table, quantity, names = self.table, self._quantity, self.table.header
        others = [index for index in range(len(names)) if index not in self._times.columns]
        # One that should hold the values counts whatever is in it, so that a bad cell is refused.
        meant = {*self._of_region(others), *(i for i in others if quantity.has_unit(names[i]))}
        found = [index for index in others if index in meant or table.has_numbers(index)]
        forecasts = [index for index in found if "forecast" in fold(names[index])]
        if chosen := getattr(self._settings, f"{quantity.name}_column"):
            actuals = [self._named(chosen, found)]
        else:
            actuals = self._best([index for index in found if index not in forecasts])
            # Beside a forecast of the right kind, a column of loads is not the actual value.
            if any(map(self._is_named, forecasts)) and not any(map(self._is_named, actuals)):
                actuals = [index for index in actuals if quantity.has_unit(" ".join(table.titles))]
        columns = actuals or self._best(forecasts)
        if not columns:
            raise self._no_values()
        if len(columns) > 1:
            raise self._in_doubt(columns)
        if (column := columns[0]) in forecasts:
            return None, column
        zone = zone_in_name(names[column])
        # That of the same zone, and not one of the wind or the load.
        forecasts = [
            index
            for index in forecasts
            if (self._is_named(index) and len(forecasts) == 1 and not chosen)
            or fold(zone_in_name(names[index])) in ("", fold(zone))
        ]
        return column, next(iter(self._best(forecasts)), None)

    def _best(self, columns: list[int]) -> list[int]:
        """Each test narrows the choice, unless no column passes it."""
        quantity, names = self._quantity, self.table.header
        tests: tuple[Callable[[int], object], ...] = (
            lambda index: re.match(self.publisher.value, fold(names[index])),
            lambda index: quantity.has_unit(names[index]),
            self._is_named,
            lambda index: quantity.suits(names[index]),
        )
        for test in tests:
            columns = list(filter(test, columns)) or columns
        filled = list(filter(self.table.has_numbers, columns))
        return self._of_region(filled) or self._of_region(columns) or filled or columns[:1]

    def _is_named(self, index: int) -> bool:
        name = self.table.header[index]
        return bool(self._quantity.has_unit(name) or re.search(self._quantity.words, fold(name)))

    def _of_region(self, columns: list[int]) -> list[int]:
        labels = {index: {zone_in_name(self.table.header[index])} for index in columns}
        return naming_region(labels, self._settings.region)

    def _named(self, text: str, columns: list[int]) -> int:
        """The column with that name, or else the only one with those words in its name."""
        names, wanted = {index: self.table.name(index) for index in columns}, set(words(text))
        found = [index for index in columns if fold(names[index]) == fold(text)] or [
            index for index in columns if wanted and wanted <= set(words(names[index]))
        ]
        found = [index for index in found if "forecast" not in fold(names[index])] or found
        if len(found) == 1:
            return found[0]
        hint = "" if found else did_you_mean(text, names.values())
        raise SettingError(
            f"{self._quantity.name}_column: {self.table.path} has "
            f"{'more than one' if found else 'no'} column of numbers named {text!r}."
            + (hint or f" It has {self._listed(found or columns)}")
        )

    def _in_doubt(self, columns: list[int]) -> SettingError:
        name, table = self._quantity.name, self.table
        texts = (table.header[columns[0]], *table.titles, self.publisher.unit)
        has_unit = any(map(self._quantity.has_unit, texts)) or table.distinct("unit", "units")
        unit = f", and {name}_unit to its unit, such as {self._quantity.units}"
        is_unit_open = not has_unit and not getattr(self._settings, f"{name}_unit")
        return SettingError(
            f"{table.path} could have its {name} in any of {self._listed(columns)}. "
            f"Set {name}_column to one of them{unit * is_unit_open}"
            + ". If they are zones, region also picks one"
            * (not self._settings.region)
        )

    def _listed(self, columns: list[int]) -> str:
        return listed([repr(self.table.name(index)[:80]) for index in columns])

    def _no_values(self) -> SettingError:
        return SettingError(f"{self.table.path} has no {self._quantity.name} values")

    def _check_short_rows(self) -> None:
        """A row may leave off what is optional. If it lacks a number, the others may have moved."""
        table = self.table
        for length, row in table.short_rows.items():
            others = set(range(len(table.header))) - self._times.columns - {self.forecast}
            numeric = list(filter(table.has_numbers, others))
            cells = {index: row.cells[index] for index in numeric if index < length}
            unread = (cell for index, cell in cells.items() if index != self.actual)
            has_moved = any(len(cell) > 4 and not NUMBER.fullmatch(cell) for cell in unread)
            if has_moved or (any(cells.values()) and len(cells) < len(numeric)):
                raise table.error(
                    row,
                    f"it has {length} cells and the header has {len(table.header)}, so a value may "
                    "stand under the wrong column. Add the empty cells, or delete the row",
                )

    def _values(self, column: int, scale: float) -> list[float | None]:
        parse, (*_, lowest, highest, unit, digits) = self.table.parse_number, self._quantity

        @lru_cache(maxsize=1 << 12)
        def per_kwh(text: str) -> float | None:
            if (value := parse(digits(text, scale), column)) is None:
                return None
            if not lowest <= (value := value * scale) <= highest:
                raise ValueError(
                    f"{value:g} {unit} is outside {lowest:g} to {highest:g}. "
                    "Check the unit, or empty the cell if the value is missing"
                )
            return value if scale == 1 else round(value * 1e10) / 1e10

        return self.table.convert(per_kwh, self.table.column(column), list[float | None]())

    def _order(self, rates: RateColumns) -> Sequence[int]:
        """The positions of the rows in the order of time, with one row for each time."""
        times, actual, forecast, _ = rates
        rows = [row for row, time in enumerate(times) if not math.isnan(time)]
        for row in set(range(len(times))) - set(rows) if len(rows) < len(times) else ():
            if (actual[row], forecast[row]) != (None, None):
                raise self.table.error_at(row, "it has a value, but no time")
        rows.sort(key=times.__getitem__)
        order = array("I", rows[:1])
        for row in rows:
            if times[row] != times[kept := order[-1]]:
                order.append(row)
            elif (actual[kept], forecast[kept]) == (None, None):
                order[-1] = row
            elif (actual[row], forecast[row]) not in ((None, None), (actual[kept], forecast[kept])):
                raise self.table.error_at(
                    row,
                    f"its time comes twice, and line {self.table.lines[kept]} has another value. "
                    "Keep the rows of one series",
                )
        return order


def _is_data(cells: list[str]) -> bool:
    """It has a time and a number, or else starts with a time."""
    times = [index for index, cell in enumerate(cells) if is_time(cell) or is_period(cell)]
    numbers = [index for index, cell in enumerate(cells) if NUMBER.fullmatch(cell.strip("$€£ "))]
    has_both = bool(times) and any(index not in times for index in numbers)
    return has_both or (len(cells) > 1 and is_time(cells[0]))


def _picked(rates: RateColumns, rows: Sequence[int]) -> RateColumns:
    times, actual, forecast, ends = rates
    return RateColumns(
        array("d", map(times.__getitem__, rows)),
        list(map(actual.__getitem__, rows)),
        list(map(forecast.__getitem__, rows)),
        array("d", map(ends.__getitem__, rows if ends else ())),
    )


def _starts(ends: Sequence[float]) -> array[float]:
    """An interval starts where the one before it ends, unless rows seem to be missing there."""
    longest = max(HOUR, usual_period(ends)[0])
    steps = array("d", [0.0, longest, *map(sub, islice(ends, 1, None), ends), longest])
    return array(
        "d",
        (
            end - min(step, longest, step if step == earlier else later)
            for end, earlier, step, later in zip(ends, steps, steps[1:], steps[2:], strict=False)
        ),
    )
