"""Taking out of a node's ledger what other ledgers have recorded of the same meters."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from greentrain.core.energy import Energy, Meter, own_joules
from greentrain.ledger.overlap import (
    Span,
    by_meter,
    devices_elsewhere,
    least_parts,
    meter_key,
    share_out,
)
from greentrain.ledger.reader import Attempt, NodeLedger
from greentrain.ledger.recorded_overlap import in_line, recorded_metering
from greentrain.ledger.records import Reading


@dataclass
class Shared:
    """What an attempt's nodes read of each other's meters."""

    spans: list[tuple[NodeLedger, list[Span]]] = field(default_factory=list)
    devices: dict[str, float] = field(default_factory=dict)  # by node, those that another counts
    owners: dict[tuple[str, str], str] = field(default_factory=dict)  # by node and meter


def find_shared(attempt: Attempt) -> Shared:
    shared, nodes = Shared(), in_line(attempt)
    meterings = list(map(recorded_metering, nodes))
    firsts: dict[tuple[str, str], str] = {}
    for node, metering, spans in zip(nodes, meterings, share_out(meterings), strict=True):
        name, least = node.header.node, least_parts(spans)
        parts = by_meter(node.meters, least)
        for meter in node.meters:
            first = firsts.setdefault(meter_key(metering, meter.id), name)
            if first != name and parts.get(meter.id) == 0:
                shared.owners[name, meter.id] = first
        if spans:
            shared.spans.append((node, spans))
        if devices := devices_elsewhere(metering, least):
            shared.devices[name] = devices
    return shared


def drop_doubles(node: NodeLedger, spans: Sequence[Span]) -> None:
    """Leave each reading with what this node counts. Its meters then contain no others."""
    before, meters = node.energy, node.meters
    raw = own_joules(meters, node.last.joules)
    node.readings = _counted(meters, _with_edges(node, spans), spans)
    node.meters = [replace(meter, contains=()) for meter in meters]
    if (snapshot := node.snapshot) is None:
        return
    kept = [
        (new or 0.0) / old if old else 1.0 for new, old in zip(node.last.joules, raw, strict=True)
    ]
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


def _with_edges(node: NodeLedger, spans: Sequence[Span]) -> list[Reading]:
    """The readings from zero on, and one at each start and end of a span."""
    first = Reading(time=node.header.time, step=node.header.first_step)
    readings = _filled_back([first, *node.readings])
    times = [reading.time for reading in readings]
    for time in sorted({edge for span in spans for edge in span[:2]} - set(times), reverse=True):
        if 0 < (index := bisect_right(times, time)) < len(times):
            before, after = readings[index - 1], readings[index]
            share = (time - before.time) / (after.time - before.time)
            joules = [
                high and (low or 0.0) + share * (high - (low or 0.0))
                for low, high in zip(before.joules, after.joules, strict=True)
            ]
            readings.insert(index, replace(before, time=time, joules=joules, caps=after.caps))
    return readings


def _filled_back(readings: list[Reading]) -> list[Reading]:
    """A GPU that is named late brings all that it has used since the start. Spread that evenly."""
    start, later = readings[0].time, readings[-1]
    for index, reading in reversed(list(enumerate(readings[:-1]))):
        share = (reading.time - start) / (later.time - start) if later.time > start else 0.0
        more = [value and value * share for value in later.joules[len(reading.joules) :]]
        joules = [*reading.joules, *more][: len(later.joules)]
        readings[index] = later = replace(reading, joules=joules)
    return readings


def _counted(
    meters: Sequence[Meter], readings: Sequence[Reading], spans: Sequence[Span]
) -> list[Reading]:
    parts = [by_meter(meters, span.parts) for span in spans]
    starts = [span.start for span in spans]
    seen, totals, result = [0.0] * len(meters), [0.0] * len(meters), []
    for reading in readings[1:]:
        at = bisect_right(starts, reading.time - 1e-6) - 1
        now = parts[at] if at >= 0 and reading.time <= spans[at].end else {}
        own = own_joules(meters, reading.joules)
        for index, joules in enumerate(own):
            if joules is not None:
                totals[index] += (joules - seen[index]) * now.get(meters[index].id, 1.0)
                seen[index] = joules
        joules_now = [value and max(0.0, total) for value, total in zip(own, totals, strict=False)]
        result.append(replace(reading, joules=joules_now))
    return result


def _in_proportion(energy: Energy, part: Energy, whole: Energy) -> Energy:
    def scaled(name: str) -> float | None:
        value: float | None = getattr(energy, name)
        return value and value * (getattr(part, name) or 0.0) / (getattr(whole, name) or 1.0)

    return Energy(scaled("gpu_joules"), scaled("host_joules"))
