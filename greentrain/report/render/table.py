"""The report as tables in a terminal. All text goes in as `Text`, so none is read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from greentrain.core.formatting import format_carbon, format_energy, format_power, printable, utc
from greentrain.report.model import Report
from greentrain.report.text.figures import (
    Figure,
    describe_action,
    or_unmeasured,
    sections,
    verdict_tone,
)

MAX_ROWS = 16
_TONES = {"good": "green", "warn": "yellow", "bad": "red", "plain": "cyan"}
_BASES = {"measured": "green", "estimated": "yellow", "simulated": "magenta", "unmeasured": "red"}


def render_terminal(report: Report) -> RenderableType:
    return Group(*_parts(report))


def render_comparison(
    columns: Sequence[str], groups: Sequence[Sequence[Sequence[str]]], notes: Sequence[str]
) -> RenderableType:
    """`groups` holds the rows of the runs, and those of the totals."""
    table = _table(columns, groups[0])
    table.box = box.HORIZONTALS
    table.add_section()
    for row in groups[1]:
        table.add_row(*map(_text, row), style="bold")
    return Group(table, *_bullets("Notes", notes))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A column whose name starts with ">" is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        right = name.startswith(">")
        title = Text(printable(name.removeprefix(">")))
        table.add_column(title, justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _bullets(title: str, items: Sequence[str], style: str = "") -> Iterator[RenderableType]:
    if items:
        grid = Table.grid(padding=(0, 1))
        grid.add_column(style=style)
        grid.add_column(overflow="fold")
        for item in items[:MAX_ROWS]:
            grid.add_row("-", _text(item))
        yield Group(Text(), Text(title, f"bold {style}"), grid, *_more(len(items)))


def _text(text: str, style: str = "") -> Text:
    styled = Text(printable(text), style)
    if all(word in _BASES for word in text.split(" + ")):
        for word, colour in _BASES.items():
            styled.highlight_words([word], colour)
    return styled


def _more(total: int) -> Iterator[Text]:
    if total > MAX_ROWS:
        yield Text(f"{total - MAX_ROWS:,} more are in --format json", "dim")


def _parts(report: Report) -> Iterator[RenderableType]:
    tone = _TONES[verdict_tone(report)]
    about = f"{report.hardware}, from {utc(report.start_time):%Y-%m-%d %H:%M} UTC"
    name = f"{report.project} / {report.name}" if report.project else report.name
    budget, _, work = report.verdict.partition(". ")
    energy, grams = report.energy.facility_joules, report.emissions.operational_grams
    lines = [_text(f"{budget}.", f"bold {tone}"), _text(work)]
    if energy is not None and grams is not None:
        lines.append(_text(f"Used {format_energy(energy)} and emitted {format_carbon(grams)}."))
    body = Group(*lines, _text(about, "dim"))
    yield Panel(
        body, title=_text(name, "bold"), title_align="left", border_style=tone, expand=False
    )
    yield from _bullets("Read with care", report.caveats, "yellow")
    yield _Figures(sections(report))
    yield from _devices(report)
    yield from _actions(report)
    yield from _bullets("Warnings during the run", report.warnings)
    yield from _bullets("For the next run", report.advice)


class _Figures:
    """A line for each figure. A note with no room on it goes below, not into a narrow column."""

    def __init__(self, groups: dict[str, list[Figure]]) -> None:
        self._groups = groups

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for title, figures in self._groups.items():
            yield Text(f"\n{title}", "bold cyan")
            widths = [max(len(figure[column]) for figure in figures) for column in range(3)]
            for label, value, basis, span, note in figures:
                cells = (_text(label.ljust(widths[0])), _text(value.rjust(widths[1]), "bold"))
                line = Text("  ").join([Text(), *cells, _text(basis)])
                gap = " " * (widths[2] - len(basis) + 2)
                room, details = options.max_width - len(line) - len(gap), [span, note]
                fitting = next(n for n in (2, 1, 0) if not n or len(_joined(details[:n])) <= room)
                if beside := _joined(details[:fitting]):
                    line += _text(gap + beside, "dim")
                yield line
                if below := _joined(details[fitting:]):
                    yield Padding(_text(below, "dim"), (0, 0, 0, 6), expand=False)


def _joined(parts: Sequence[str]) -> str:
    return "; ".join(filter(None, parts))


def _devices(report: Report) -> Iterator[RenderableType]:
    meters = [*report.devices, *report.host_meters]
    if len(meters) <= MAX_ROWS:
        columns = ["Node", "Meter", "Id", ">Energy", ">Mean", "Method"]
        rows = [
            (
                meter.node,
                meter.name,
                meter.uuid if len(meter.uuid) < 20 else meter.uuid[:12],
                or_unmeasured(meter.joules, format_energy),
                "" if meter.mean_watts is None else format_power(round(meter.mean_watts, 2)),
                meter.method,
            )
            for meter in meters
        ]
        if rows:
            yield Group(Text(), _table(columns, rows))
        return
    nodes = [
        (
            node.name,
            or_unmeasured(node.gpu_joules, format_energy),
            or_unmeasured(node.host_joules, format_energy),
            node.state,
        )
        for node in sorted(report.nodes, key=lambda node: node.state == "recorded")
    ]
    table = _table(["Node", ">GPUs", ">Host", "Ledger"], nodes[:MAX_ROWS])
    yield Group(Text(), table, *_more(len(nodes)))


def _actions(report: Report) -> Iterator[RenderableType]:
    rows = [(f"{item.step:,}", describe_action(item), item.reason) for item in report.actions]
    if rows:
        table = _table([">Step", "Action", "Reason"], rows[-MAX_ROWS:])
        yield Group(Text(), table, *_more(len(rows)))
