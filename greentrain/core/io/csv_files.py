"""CSV files as people save them: any separator, decimal commas, titles and blank rows."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, islice, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from greentrain.core.errors import SettingError
from greentrain.core.io.text_files import MAX_FILE_BYTES, read_text

MAX_TITLE_ROWS = 50
SEPARATORS = (",", ";", "\t", "|")
NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'\u2019_ \u00a0\u202f]*([eE][-+]?\d+)?")
_BATCH_ROWS, _BATCH_CELLS = 32, 1000  # larger batches keep the garbage collector busy
_SAMPLE_CELLS = 20_000
_MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "n/e", "nd", "nan", "null", "none"})
_TOTALS = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})
_ERROR_CELL = re.compile(r"#N/A|#[A-Z/0]+[!?]")  # a spreadsheet's, which is no comment
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_UNIT = re.compile(
    r"|-+|[%$€£]|\(.*\)|\[.*\]|[a-zA-Z$€£¢][\w₂? ]*/\w+|(?i:units?|utc|[km]?(s|g|w|wh|j))"
)
_NUMBER_IN_BATCH = re.compile(rf"\0[\s$€£]*{NUMBER.pattern}[\s$€£]*(\0|$)")
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)  # 1,234 or 1.234
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?", re.ASCII
    )
    for mark, group in (".,", ",.")
}
T = TypeVar("T", bound="MutableSequence[Any]")


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and at least as many as the header has
    is_short: bool = False  # in the file, it has fewer


def fold(name: str) -> str:
    """A column name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def words(name: str) -> list[str]:
    """In lower case. `HourUTC`, `hour_utc` and `Hour (UTC)` have the same."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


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
        try:
            return self.parse_number(self.text(row, column), column)
        except ValueError as error:
            raise self.error(row, str(error)) from None

    def parse_number(self, text: str, column: int | str) -> float | None:
        if self._usual_number.fullmatch(text):
            return float(text.replace(",", "."))
        if text.casefold() in _MISSING:
            return None
        digits = _plain(text)
        mark = "." if _NUMBER["."].fullmatch(digits) else ","
        if _AMBIGUOUS.fullmatch(digits) and not (mark := self._mark_for(digits)):
            raise ValueError(
                f"{digits!r} under {self.name(column)!r} could have a thousands mark or a decimal "
                "mark. Save the file with commas between columns and decimal points"
            )
        with suppress(ValueError):
            if _NUMBER[mark].fullmatch(digits):
                value = float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
                if math.isfinite(value):
                    return value
        raise ValueError(f"{text[:40]!r} under {self.name(column)!r} is not a number")

    def error(self, row: Row, message: str) -> SettingError:
        return SettingError(f"{self.path}, line {row.line}: {message}")

    def name(self, column: int | str) -> str:
        return column if isinstance(column, str) else self.header[column] or f"column {column + 1}"

    def _mark_for(self, digits: str) -> str:
        """The decimal mark by which to read a number such as 1,234, or "" if that is in doubt."""
        if "." in digits and self.separator == "," and "," not in self._marks:
            return "."
        return next(iter(self._marks)) if len(self._marks) == 1 else ""

    @cached_property
    def _usual_number(self) -> re.Pattern[str]:
        """One that needs no closer look."""
        mark = self._mark_for(".")
        return re.compile(r"-?\d{1,20}" + (rf"(?:\{mark}\d+)?" if mark else ""), re.ASCII)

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


@dataclass
class LongTable(Table):
    """A table that may have millions of rows, and is read by column. `rows` has only the first."""

    lines: array[int] = field(default_factory=lambda: array("I"))
    short_rows: dict[int, Row] = field(default_factory=dict)  # the first of each length
    # Each batch has one string for each column, since a string for each cell is ten times as large.
    _batches: list[list[str]] = field(default_factory=list)
    _masks: list[bytes] = field(default_factory=list)

    def column(self, index: int) -> Iterator[str]:
        batches = (batch[index].split("\0")[1:] for batch in self._batches)
        cells: Iterator[str] = chain.from_iterable(batches)
        for mask in self._masks:
            cells = compress(cells, mask)
        return map(str.strip, cells)

    def distinct(self, *names: str) -> set[str]:
        """The texts in the first of these columns that the table has."""
        return set() if (index := self.find(*names)) is None else set(self.column(index)) - {""}

    def has_numbers(self, index: int) -> bool:
        return any(_NUMBER_IN_BATCH.search(batch[index]) for batch in self._batches)

    def keep(self, is_kept: Iterable[bool]) -> None:
        """Leave the other rows out from now on."""
        mask = bytes(is_kept)
        self._masks.append(mask)
        self.lines = array("I", compress(self.lines, mask))

    def convert(self, function: Callable[[str], object], texts: Iterable[str], into: T) -> T:
        """`into`, a list or an array, with a result for each row. A ValueError gets its line."""
        try:
            into.extend(map(function, texts))
        except ValueError as error:
            raise self.error_at(len(into), str(error)) from None
        return into

    def error_at(self, position: int, message: str) -> SettingError:
        return self.error(Row(self.lines[position], []), message)

    def add_batch(self, rows: list[list[str]]) -> None:
        columns = zip_longest([""] * len(self.header), *rows, fillvalue="")
        self._batches.append(list(map("\0".join, columns)))


def _plain(text: str) -> str:
    return _GROUPING.sub("", text).replace("\u2212", "-")


def read_table(path: Path, columns: Sequence[str], max_bytes: int = MAX_FILE_BYTES) -> Table:
    """The table under the first row that names all of `columns`."""
    text, wanted = read_text(path, max_bytes), set(map(fold, columns))
    what = f"header row with the columns {', '.join(columns)}"
    top, separator = _locate(path, text, lambda cells: wanted <= set(map(fold, cells)), what)
    table = Table(path, top.cells, [], [], separator)
    for row in _rows(path, text, separator):
        if row.line <= top.line or row.cells == top.cells or _is_remark(row, len(top.cells)):
            continue
        if table.rows or not _holds_units(row):
            table.rows.append(_fitted(table, row))
    return table


def read_long_table(path: Path, is_data: Callable[[list[str]], bool], expected: str) -> LongTable:
    """The table whose columns can have any names, or none: it starts where `is_data` first holds.

    The header is the row above that one. Without such a row, every column's name is "".
    """
    text = read_text(path)
    first, separator = _locate(path, text, is_data, f"row with {expected}")
    above = list(takewhile(lambda row: row.line < first.line, _rows(path, text, separator)))
    while above and _looks_alike(above[-1], first):  # it only lacks its value
        first = above.pop()
    names = [row.cells for row in above[-2:]]
    if len(names) == 2 and any(names[0][1:]) and (_holds_units(above[-1]) or not names[1][0]):
        pairs = zip_longest(*names, fillvalue="")
        header = [f"{name} ({unit})" if unit.strip("-") else name for name, unit in pairs]
    else:
        names = [cells for cells in names[-1:] if any(cells[1:])]
        header = names[0] if names else [""] * len(first.cells)
    titles = [" ".join(filter(None, row.cells)) for row in above[: len(above) - len(names)]]
    table = LongTable(path, header, [], titles, separator)
    records = _records(table, text, first, names)
    while batch := list(islice(records, _BATCH_ROWS + _BATCH_CELLS // len(header))):
        table.add_batch(batch)
        if len(table.rows) * len(header) < _SAMPLE_CELLS:
            rows = map(Row, table.lines[-len(batch) :], map(_stripped, batch))
            table.rows += (_fitted(table, row) for row in rows)
    if not table.rows:
        raise SettingError(f"{path} has no row with {expected}")
    return table


def _records(
    table: LongTable, text: str, first: Row, headers: list[list[str]]
) -> Iterator[list[str]]:
    """The rows from `first` on that hold data. Only one that is unlike the others is examined."""
    reader, width = _reader(text, table.separator), len(table.header)
    usual, labels, add_line = 0, set[str](), table.lines.append
    with _reading(table.path, reader):
        for cells in reader:
            if not (
                0 < len(cells) == usual
                and (cells[0][:1].isdigit() or cells[0] in labels)
                and (usual <= width or not any(cells[width:]))
            ):
                row = Row(reader.line_num, _stripped(cells))
                is_record = row.line >= first.line and any(row.cells) and row.cells not in headers
                if not is_record or _is_remark(row, width):
                    continue
                if _fitted(table, row).is_short:
                    table.short_rows.setdefault(len(cells), row)
                usual = len(cells)
                if len(labels) < _SAMPLE_CELLS:
                    labels.add(cells[0])
            add_line(reader.line_num)
            yield cells


def _looks_alike(row: Row, other: Row) -> bool:
    """Whether they have a date or the like, of the same form, in the same column."""
    forms = ([re.sub(r"\d", "0", cell) for cell in one.cells] for one in (row, other))
    return any(a == b and a.count("0") >= 4 for a, b in zip(*forms, strict=False))


def _locate(
    path: Path, text: str, accepts: Callable[[list[str]], bool], what: str
) -> tuple[Row, str]:
    """The first row that is accepted, and its separator."""
    found = [match for mark in SEPARATORS if (match := _find_row(path, text, mark, accepts))]
    if not found:
        raise SettingError(f"{path} has no {what}")
    widest = max(found, key=lambda match: len(match[0].cells))
    # Dates and numbers hold commas, so any other separator that suits that row is the true one.
    others = (one for one in found if one[1] != "," and one[0].cells[1:])
    return next((one for one in others if one[0].line == widest[0].line), widest)


def _is_remark(row: Row, width: int) -> bool:
    """A comment, a footer such as "Source: ...", or a spreadsheet's row of totals."""
    first = row.cells[0]
    is_prose = width > 1 and not any(row.cells[1:]) and not first[:1].isdigit()
    # A row that has a time is a record, whatever its name.
    is_total = first.casefold().rstrip(":") in _TOTALS and not any(map(_TIME.match, row.cells))
    return is_prose or is_total or (first.startswith("#") and not _ERROR_CELL.fullmatch(first))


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
    reader = _reader(text, separator)
    with _reading(path, reader):
        for cells in map(_stripped, reader):
            if any(cells):
                yield Row(reader.line_num, cells)


def _reader(text: str, separator: str) -> Any:
    # One StringIO would copy it all, at four bytes for each character.
    pieces = (io.StringIO(match[0]) for match in re.finditer(r"(?s).{1,65536}[^\n]*\n?", text))
    return csv.reader(chain.from_iterable(pieces), delimiter=separator, skipinitialspace=True)


@contextmanager
def _reading(path: Path, reader: Any) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise SettingError(f"{path}, line {reader.line_num}: {error}") from None


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff") for cell in cells]
