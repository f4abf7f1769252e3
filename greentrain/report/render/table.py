"""The report as tables in a terminal."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult, group
from rich.padding import Padding
from rich.panel import Panel
from rich.text import Text

from greentrain.core.formatting import format_carbon, format_energy, format_time
from greentrain.core.terminal import bullets, plain, table
from greentrain.report.model import Report
from greentrain.report.text.figures import (
    Figure,
    describe_action,
    energy_text,
    ownership,
    power_text,
    sections,
)
from greentrain.report.text.outcome import budget_sentence, outcome_tone, work_sentence

MAX_ROWS = 16
FILE_COLUMNS = 120
_TONES = {"good": "green", "warn": "yellow", "bad": "red", "plain": "cyan"}
_BASES = {"measured": "green", "estimated": "yellow", "simulated": "magenta", "unmeasured": "red"}


def render(report: Report) -> str:
    return as_plain_text(for_terminal(report))


def as_plain_text(shown: RenderableType) -> str:
    """Without colours, for a file."""
    buffer = io.StringIO()
    Console(file=buffer, width=FILE_COLUMNS, color_system=None).print(shown)
    return "".join(f"{line.rstrip()}\n" for line in buffer.getvalue().splitlines())


def _table(columns: list[str], rows: Sequence[Iterable[str]], total: int) -> Iterator[Group]:
    if rows:
        yield Group(Text(), table(columns, (map(_text, row) for row in rows)), *_more(total))


def short_list(title: str, items: Sequence[str], style: str = "") -> Iterator[RenderableType]:
    yield from bullets(title, items[:MAX_ROWS], style)
    yield from _more(len(items))


def _text(text: str, style: str = "") -> Text:
    styled = plain(text, style)
    if all(word in _BASES for word in text.split(" + ")):
        for word, colour in _BASES.items():
            styled.highlight_words([word], colour)
    return styled


def _more(total: int) -> Iterator[Text]:
    if total > MAX_ROWS:
        yield Text(f"{total - MAX_ROWS:,} more are in --format json", "dim")


@group()
def for_terminal(report: Report) -> Iterator[RenderableType]:
    tone = _TONES[outcome_tone(report)]
    about = [f"{report.hardware}, from {format_time(report.start_time)}", *ownership(report)]
    name = f"{report.project} / {report.name}" if report.project else report.name
    energy, grams = report.energy.facility_joules, report.emissions.operational_grams
    lines = [_text(budget_sentence(report), f"bold {tone}"), _text(work_sentence(report))]
    if energy is not None and grams is not None:
        lines.append(_text(f"Used {format_energy(energy)} and emitted {format_carbon(grams)}."))
    body, title = Group(*lines, *(_text(line, "dim") for line in about)), _text(name, "bold")
    yield Panel(body, title=title, title_align="left", border_style=tone, expand=False)
    yield from short_list("Read with care", report.caveats, "yellow")
    yield _Figures(sections(report))
    yield from _devices(report)
    actions = [(f"{a.step:,}", describe_action(a), a.reason) for a in report.actions[-MAX_ROWS:]]
    yield from _table([">Step", "Action", "Reason"], actions, len(report.actions))
    yield from short_list("Warnings during the run", report.warnings)
    yield from short_list("For the next run", report.advice)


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
    """Every meter, or else the nodes, with those first whose ledger is not whole."""
    meters = [*report.devices, *report.host_meters]
    if len(meters) <= MAX_ROWS:
        rows = [
            (
                meter.node,
                meter.name,
                meter.uuid if len(meter.uuid) < 20 else meter.uuid[:12],
                energy_text(meter.joules),
                power_text(meter.mean_watts),
                meter.method,
            )
            for meter in meters
        ]
        return _table(["Node", "Meter", "Id", ">Energy", ">Mean", "Method"], rows, len(rows))
    nodes = [
        (node.name, energy_text(node.gpu_joules), energy_text(node.host_joules), node.state)
        for node in sorted(report.nodes, key=lambda node: node.state == "recorded")
    ]
    return _table(["Node", ">GPUs", ">Host", "Ledger"], nodes[:MAX_ROWS], len(nodes))
