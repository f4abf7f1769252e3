"""Tables and lists for a terminal. Text goes in as `Text`, so none of it is read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from greentrain.core.formatting import printable

Cell = str | Text


def plain(cell: Cell, style: str = "") -> Text:
    """A string as one line, with no markup and no control characters. A `Text` stays as it is."""
    return cell if isinstance(cell, Text) else Text(printable(cell), style)


def table(
    columns: Sequence[str], rows: Iterable[Iterable[Cell]] = (), *, wraps_figures: bool = True
) -> Table:
    """A column whose name starts with ">" holds figures, and is aligned to the right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        has_figures = name.startswith(">")
        made.add_column(
            plain(name.removeprefix(">")),
            justify="right" if has_figures else "left",
            overflow="fold" if wraps_figures or not has_figures else "ellipsis",
            no_wrap=has_figures and not wraps_figures,
        )
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def bullets(title: str, items: Sequence[Cell], style: str = "") -> Iterator[RenderableType]:
    """An empty line, a title and a list; or nothing, if there are no items."""
    if items:
        grid = Table.grid(Column(style=style), Column(overflow="fold"), padding=(0, 1))
        for item in items:
            grid.add_row("-", plain(item))
        yield from (Text(), Text(title, f"bold {style}"), grid)
