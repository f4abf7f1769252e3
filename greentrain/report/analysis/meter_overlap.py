"""Meters that several nodes have recorded, and the part of them that each node counts."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from heapq import merge
from itertools import chain, compress
from pathlib import Path

from msgspec.structs import replace

from greentrain.core.energy import Energy, Meter, add_meters, own_joules
from greentrain.core.numeric import interpolate
from greentrain.ledger.overlap import (
    Metering,
    Span,
    by_meter,
    devices_elsewhere,
    least_parts,
    meter_key,
)
from greentrain.ledger.reader import Attempt, NodeLedger, read_node
from greentrain.report.analysis.curves import EnergyCurve
from greentrain.report.analysis.node_series import NodeSeries

MeterCurve = tuple[Sequence[float], Sequence[float]]  # times and cumulative joules
_JUST_BEFORE = 1e-6  # seconds: a reading at a span's start closes the stretch before that span


class MeterOverlap:
    """What an attempt's nodes read of each other's meters."""

    def __init__(self, attempt: Attempt) -> None:
        self.meterings: dict[str, Metering] = {}
        self.spans: list[tuple[NodeLedger, list[Span]]] = []
        self.devices: dict[str, float] = {}  # by node, those that another counts
        self.owners: dict[tuple[str, str], str] = {}  # by node and meter, the node that counts it
        firsts: dict[tuple[str, str], str] = {}
        for node, metering, spans in attempt.overlaps():
            name, least = node.header.node, least_parts(spans)
            parts, self.meterings[name] = by_meter(node.meters, least), metering
            for meter in node.meters:
                first = firsts.setdefault(meter_key(metering, meter.id), name)
                if first != name and parts.get(meter.id) == 0:
                    self.owners[name, meter.id] = first
            if spans:
                self.spans.append((node, spans))
            if devices := devices_elsewhere(metering, least):
                self.devices[name] = devices


def counted_curve(
    node: NodeLedger, raw: Sequence[MeterCurve], spans: Sequence[Span]
) -> tuple[EnergyCurve, list[float | None]]:
    """What the node counts under `spans`: its energy over time, and at the end by meter."""
    meters, start, last = node.meters, node.header.time, node.last
    readings = max((times[1:-1] for times, _ in raw), key=len, default=())
    parts, starts = [by_meter(meters, span.parts) for span in spans], [span.start for span in spans]
    edges = sorted({edge for span in spans for edge in span[:2] if start < edge < last.time})
    is_gpu = [meter.covers == "gpu" for meter in meters]
    seen, totals = [0.0] * len(meters), [0.0] * len(meters)
    times, gpu, host = array("d"), array("d"), array("d")
    for time in merge(readings, edges, [last.time]):
        at = bisect_right(starts, time - _JUST_BEFORE) - 1
        now = parts[at] if at >= 0 and time <= spans[at].end else {}
        for index, joules in enumerate(own_joules(meters, [interpolate(time, *c) for c in raw])):
            totals[index] += ((joules or 0.0) - seen[index]) * now.get(meters[index].id, 1.0)
            seen[index] = joules or 0.0
        times.append(time)
        gpu.append(sum(compress(totals, is_gpu)))
        host.append(sum(totals) - gpu[-1])
    ends = zip(own_joules(meters, last.joules), totals, strict=False)
    counted = [value and max(0.0, total) for value, total in ends]
    return EnergyCurve(add_meters(_unnested(meters), counted), start, times, gpu, host), counted


def meter_curves(node: NodeLedger, path: Path, max_readings: int) -> Sequence[MeterCurve]:
    """Each meter's times and joules, from zero at the node's start to `node.last`.

    A GPU that is named late brings all that it has used since the start, and its curve spreads
    that evenly. Readings that a live run has added since `node` was read are left out.
    """
    last, series = node.last, NodeSeries()
    read_node(path, max_readings, series.add)
    curves = [(array("d", [node.header.time]), array("d", [0.0])) for _ in last.joules]
    earlier = (row for row in zip(series.times, series.joules(), strict=True) if row[0] < last.time)
    for time, row in chain(earlier, [(last.time, [value or 0.0 for value in last.joules])]):
        for (times, values), joules in zip(curves, row, strict=False):
            times.append(max(time, times[-1]))
            values.append(joules)
    return curves


def _unnested(meters: Sequence[Meter]) -> list[Meter]:
    return [replace(meter, contains=()) for meter in meters]


def keep_counted(node: NodeLedger, joules: list[float | None]) -> None:
    """Leave the node with only the joules that it counts. Its meters then contain no others."""
    before, raw = node.energy, own_joules(node.meters, node.last.joules)
    node.readings, node.meters = [replace(node.last, joules=joules)], _unnested(node.meters)
    if (snapshot := node.snapshot) is None:
        return
    kept = [(new or 0.0) / old if old else 1.0 for new, old in zip(joules, raw, strict=True)]
    states = tuple(
        replace(
            state,
            filled_joules=state.filled_joules * ratio,
            uncertainty_joules=state.uncertainty_joules * ratio,
        )
        for state, ratio in zip(snapshot.states, kept, strict=False)
    )
    phases = {
        name: replace(phase, energy=_in_proportion(phase.energy, node.energy, before))
        for name, phase in snapshot.phases.items()
    }
    node.snapshot = replace(snapshot, states=states, phases=phases)


def _in_proportion(energy: Energy, part: Energy, whole: Energy) -> Energy:
    def scaled(name: str) -> float | None:
        value: float | None = getattr(energy, name)
        return value and value * (getattr(part, name) or 0.0) / (getattr(whole, name) or 1.0)

    return Energy(scaled("gpu_joules"), scaled("host_joules"))
