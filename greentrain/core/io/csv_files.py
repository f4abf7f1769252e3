"""CSV files as people save them: any separator, decimal commas, titles and blank rows."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from greentrain.core.errors import SettingError
from greentrain.core.io.text_files import MAX_FILE_BYTES, read_text

MAX_TITLE_ROWS = 50
_SEPARATORS = (",", ";", "\t", "|")
_MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"})
_TOTALS = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_UNIT = re.compile(r"|-+|%|\(.*\)|\[.*\]|[a-zA-Z][\w₂ ]*/\w+|(?i:units?|utc|[km]?(s|g|w|wh|j))")
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)  # 1,234 or 1.234
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?", re.ASCII
    )
    for mark, group in (".,", ",.")
}


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and at least as many as the header has
    is_short: bool = False  # in the file, it has fewer


def fold(name: str) -> str:
    """A column name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold().replace("₂", "2"))


@dataclass
class Table:
    """A CSV file's rows, and its way of writing numbers. Columns are given by index or by name."""

    path: Path
    header: list[str]
    rows: list[Row]
    titles: list[str]  # the text above the header
    separator: str

    def find(self, *names: str) -> int | None:
        """The first of `names` that is a column."""
        return next((self._index[key] for key in map(fold, names) if key in self._index), None)

    def text(self, row: Row, column: int | str) -> str:
        """The cell, or "" if there is no such column."""
        index = self.find(column) if isinstance(column, str) else column
        return "" if index is None else row.cells[index]

    def number(self, row: Row, column: int | str) -> float | None:
        """None for an empty cell, a mark such as N/A, or a column that is not there."""
        text = self.text(row, column)
        if text.casefold() in _MISSING:
            return None
        digits = _plain(text)
        mark = self._mark_of(digits, row, column)
        try:
            if _NUMBER[mark].fullmatch(digits):
                value = float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
                if math.isfinite(value):
                    return value
        except ValueError:
            pass
        raise self.error(row, f"{text[:40]!r} under {self._name(column)!r} is not a number")

    def error(self, row: Row, message: str) -> SettingError:
        return SettingError(f"{self.path}, line {row.line}: {message}")

    def _name(self, column: int | str) -> str:
        return column if isinstance(column, str) else self.header[column] or f"column {column + 1}"

    def _mark_of(self, digits: str, row: Row, column: int | str) -> str:
        if not _AMBIGUOUS.fullmatch(digits):
            return "." if _NUMBER["."].fullmatch(digits) else ","
        if "." in digits and self.separator == "," and "," not in self._marks:
            return "."
        if len(self._marks) == 1:
            return next(iter(self._marks))
        raise self.error(
            row,
            f"{digits!r} under {self._name(column)!r} could have a thousands mark or a decimal "
            "mark. Save the file with commas between columns and decimal points",
        )

    @cached_property
    def _index(self) -> dict[str, int]:
        return {fold(name): index for index, name in reversed(list(enumerate(self.header)))}

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the file's unambiguous numbers show."""
        cells = {_plain(cell) for row in self.rows[:5000] for cell in row.cells if len(cell) < 40}
        clear = [cell for cell in cells if not _AMBIGUOUS.fullmatch(cell)]
        return {
            mark
            for mark, pattern in _NUMBER.items()
            for cell in clear
            if cell.strip(".,") != "" and cell.strip("+-0123456789eE") and pattern.fullmatch(cell)
        }


def _plain(text: str) -> str:
    return _GROUPING.sub("", text).replace("\u2212", "-")


def read_table(path: Path, columns: Sequence[str], max_bytes: int = MAX_FILE_BYTES) -> Table:
    """The table under the first row that names all of `columns`."""
    text, wanted = read_text(path, max_bytes), set(map(fold, columns))
    what = f"header row with the columns {', '.join(columns)}"
    top, separator = _locate(path, text, lambda cells: wanted <= set(map(fold, cells)), what)
    return _table(path, text, separator, top)


def read_data_table(path: Path, is_data: Callable[[list[str]], bool], expected: str) -> Table:
    """The table whose columns can have any names, or none: it starts where `is_data` first holds.

    The header is the row above that one. Without such a row, every column's name is "".
    """
    text = read_text(path)
    first, separator = _locate(path, text, is_data, f"row with {expected}")
    above = list(takewhile(lambda row: row.line < first.line, _rows(path, text, separator)))
    headers = [row for row in above[-2:] if sum(map(bool, row.cells)) > 1]
    if len(headers) == 2 and _holds_units(headers[1]):
        table = _table(path, text, separator, headers[0])
        units = (*headers[1].cells, *[""] * len(table.header))
        pairs = zip(table.header, units, strict=False)
        table.header = [f"{name} ({unit})" if fold(unit) else name for name, unit in pairs]
        return table
    if above[-1:] == headers[-1:] != []:
        return _table(path, text, separator, above[-1])
    return _table(path, text, separator, Row(first.line - 1, [""] * len(first.cells)))


def _locate(
    path: Path, text: str, accepts: Callable[[list[str]], bool], what: str
) -> tuple[Row, str]:
    """The first row that is accepted, under the separator that splits it most."""
    found = [match for mark in _SEPARATORS if (match := _find_row(path, text, mark, accepts))]
    if not found:
        raise SettingError(f"{path} has no {what}")
    return max(found, key=lambda match: len(match[0].cells))


def _table(path: Path, text: str, separator: str, top: Row) -> Table:
    table = Table(path, top.cells, [], [], separator)
    for row in _rows(path, text, separator):
        if row.line <= top.line and row != top:
            table.titles.append(" ".join(filter(None, row.cells)))
        elif row.cells == top.cells or _is_remark(row, len(top.cells)):
            continue
        elif table.rows or not _holds_units(row):
            table.rows.append(_fitted(table, row))
    return table


def _is_remark(row: Row, width: int) -> bool:
    """A comment, a footer such as "Source: ...", or a spreadsheet's row of totals."""
    first = row.cells[0]
    is_prose = width > 1 and not any(row.cells[1:]) and not first[:1].isdigit()
    # A row that has a time is a record, whatever its name.
    is_total = first.casefold().rstrip(":") in _TOTALS and not any(map(_TIME.match, row.cells))
    return is_prose or is_total or first.startswith("#")


def _holds_units(row: Row) -> bool:
    return all(_UNIT.fullmatch(cell) for cell in row.cells)


def _fitted(table: Table, row: Row) -> Row:
    width = len(table.header)
    if any(row.cells[width:]):
        raise table.error(
            row,
            f"it has more cells than the header's {width}. If its numbers have decimal commas, "
            "save the file with semicolons between columns",
        )
    return Row(row.line, row.cells + [""] * (width - len(row.cells)), len(row.cells) < width)


def _find_row(
    path: Path, text: str, separator: str, accepts: Callable[[list[str]], bool]
) -> tuple[Row, str] | None:
    try:
        rows = islice(_rows(path, text[: 1 << 18], separator), MAX_TITLE_ROWS)
        return next(((row, separator) for row in rows if accepts(row.cells)), None)
    except SettingError:
        return None


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # StringIO would copy it all
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip().lstrip("\ufeff") for cell in raw]
            if any(cells):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise SettingError(f"{path}, line {reader.line_num}: {error}") from None
