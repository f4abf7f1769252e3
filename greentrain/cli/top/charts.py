"""Bars and sparklines that fill whatever width they are given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

_LEVELS, _ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-~=+*#"


@dataclass(frozen=True)
class ProgressBar:
    """Solid up to `ratio`, and shaded from there to `expected`."""

    ratio: float
    style: str
    expected: float | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        solid, shaded, empty = "#+." if options.ascii_only else "█▒·"
        done = min(width, max(0, int(self.ratio * width)))
        ahead = min(width, max(done, round((self.expected or 0.0) * width))) - done
        yield Text.assemble(
            (solid * done + shaded * ahead, self.style), (empty * (width - done - ahead), "dim")
        )


@dataclass(frozen=True)
class Sparkline:
    """Values over time. The scale spans a quarter of the values at least, so noise stays flat."""

    points: Sequence[tuple[float, float]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        levels = _ASCII_LEVELS if options.ascii_only else _LEVELS
        means = self._means(options.max_width)
        low, high = min(means), max(means)
        span = max(high - low, high / 4) or 1.0
        steps = (3.4 + 6.9 * (mean - (low + high) / 2) / span for mean in means)
        yield Text("".join(levels[round(step)] for step in steps), "cyan")

    def _means(self, width: int) -> list[float]:
        """One for each column. A column without a point repeats the one before."""
        start, end = self.points[0][0], self.points[-1][0]
        columns: list[list[float]] = [[] for _ in range(max(1, width))]
        for time, value in self.points:
            index = int((time - start) / (end - start) * width) if end > start else 0
            columns[min(max(0, index), len(columns) - 1)].append(value)
        means = [self.points[0][1]]
        for values in columns:
            means.append(sum(values) / len(values) if values else means[-1])
        return means[1:]
