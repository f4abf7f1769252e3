"""The table of GPUs in `greentrain top`, with the odd ones first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from rich.table import Table
from rich.text import Text

from greentrain.core.energy import MeterState, add_known
from greentrain.core.formatting import format_energy, format_lever, printable
from greentrain.ledger.reader import is_live
from greentrain.ledger.records import Snapshot
from greentrain_exporters.metrics.node_values import gpus_of, is_lowered, throttle_reasons

_IDLE_RATIO = 0.05
_ODD_RATIO = 0.15  # off the run's median
_WIDE_COLUMNS = 110


@dataclass(frozen=True)
class GpuRow:
    node: str
    index: int
    model: str
    state: MeterState
    joules: float | None
    live: bool
    trouble: str
    severity: float  # of the trouble; the worst rows come first


def gpu_rows(nodes: Iterable[Snapshot]) -> list[GpuRow]:
    nodes = sorted(nodes, key=lambda node: node.header.node)
    alive = [is_live(node) for node in nodes]
    states = [
        state for node, live in zip(nodes, alive, strict=True) if live for _, state in gpus_of(node)
    ]
    usual = MeterState(
        "unmeasured",
        watts=_median(state.watts for state in states),
        clock_hertz=_median(state.clock_hertz for state in states),
    )
    rows = []
    for node, live in zip(nodes, alive, strict=True):
        for index, (meter, state) in enumerate(gpus_of(node)):
            joules = add_known((node.earlier_joules.get(meter.id), state.joules))
            trouble = _trouble(state, usual) if live else _left_behind(node, state)
            rows.append(GpuRow(node.header.node, index, meter.name, state, joules, live, *trouble))
    return sorted(rows, key=lambda row: -row.severity)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _left_behind(node: Snapshot, state: MeterState) -> tuple[str, float]:
    if is_lowered(state):
        return "cap left low?", 6
    return ("silent", 5) if node.status == "running" else ("", 0)


def _trouble(state: MeterState, usual: MeterState) -> tuple[str, float]:
    if "thermal" in throttle_reasons(state):
        return "too hot", 4
    if state.utilization_ratio is not None and state.utilization_ratio < _IDLE_RATIO:
        return "idle", 3
    for what, field, severity in (("clock", "clock_hertz", 2), ("power", "watts", 1)):
        value, middle = getattr(state, field), getattr(usual, field)
        if value is not None and middle and abs(off := value / middle - 1) > _ODD_RATIO:
            return f"{what} {off:+.0%}", severity + min(0.99, abs(off))
    return "", 0


def gpu_table(rows: Sequence[GpuRow], width: int) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    wide = width >= _WIDE_COLUMNS
    table.add_column("Node", no_wrap=True, max_width=max(8, width // 6))
    for title in ("GPU", "Power", "Cap", "Clock", "Temp", "Busy", "Energy"):
        table.add_column(title, justify="right", no_wrap=True)
    for title in ("Method", "Model", "") if wide else ("",):
        table.add_column(title, no_wrap=True)
    for row in rows:
        state = row.state
        now = state if row.live else MeterState(state.method, cap_watts=state.cap_watts)
        about = (state.method, printable(row.model)) if wide else ()
        cells = (
            printable(row.node),
            str(row.index),
            _shown(now.watts, "{:.0f} W".format),
            _shown(now.cap_watts, "{:.0f} W".format),
            _shown(now.clock_hertz, lambda hertz: format_lever("clock", hertz)),
            _shown(now.temperature_celsius, "{:.0f} C".format),
            _shown(now.utilization_ratio, "{:.0%}".format),
            _shown(row.joules, format_energy),
            *about,
        )
        table.add_row(*map(Text, cells), Text(row.trouble, "yellow"))
    return table


def _shown(value: float | None, format: Callable[[float], str]) -> str:
    return "-" if value is None else format(value)
