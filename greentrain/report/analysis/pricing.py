"""Pricing an attempt's energy, each interval at the intensity in force during it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.core.energy import Energy, Totals
from greentrain.report.analysis.curves import AttemptTrack
from greentrain.report.model import IntensityUse


@dataclass(frozen=True)
class Tariff:
    """A PUE, and the intensity from each time on. The first also holds before its time."""

    pue: float
    changes: Sequence[tuple[float, Intensity]]
    surcharges: Sequence[tuple[float, float]] = ()  # per joule, by a price series


@dataclass(frozen=True)
class Slice:
    """A stretch with one intensity, inside one row of the series."""

    start: float
    end: float
    row: int
    totals: Totals
    intensity: Intensity


def price_attempt(track: AttemptTrack, tariff: Tariff, rows: int) -> list[Slice]:
    """Slices that add up to the attempt exactly. There is always at least one."""
    start, end = track.start, track.end
    edges = [start + (end - start) * row / rows for row in range(rows)]
    changes = [time for time, _ in tariff.changes]
    repricings = [time for time, _ in tariff.surcharges]
    knots = [
        *sorted({start, *(time for time in (*edges, *changes, *repricings) if start < time < end)}),
        end,
    ]
    gpu, host = track.sample(knots)
    total, nodes, gpus = track.energy, track.machine_count, track.gpu_count
    # What other nodes used just before the lead's start, or after its end, counts at that edge.
    gpu[0], gpu[-1] = 0.0, total.gpu_joules or 0.0
    host[0], host[-1] = 0.0, total.host_joules or 0.0
    slices = []
    for index, (begin, finish) in enumerate(pairwise(knots)):
        energy = Energy(
            None if total.gpu_joules is None else gpu[index + 1] - gpu[index],
            None if total.host_joules is None else host[index + 1] - host[index],
        )
        intensity = tariff.changes[max(0, bisect_right(changes, begin) - 1)][1]
        seconds = finish - begin
        unused = sum(n * (min(finish, time) - begin) for time, n in track.late_gpus if time > begin)
        surcharge = (
            tariff.surcharges[max(0, bisect_right(repricings, begin) - 1)][1] if repricings else 0.0
        )
        totals = replace(
            Totals.priced(energy, tariff.pue, intensity.grams_per_kwh, surcharge),
            seconds=seconds,
            node_seconds=seconds * nodes,
            gpu_seconds=max(0.0, seconds * gpus - unused),
        )
        slices.append(Slice(begin, finish, bisect_right(edges, begin) - 1, totals, intensity))
    return slices


def total_of(slices: Iterable[Slice]) -> Totals:
    return sum((item.totals for item in slices), Totals())


def intensity_uses(slices: Iterable[Slice]) -> list[IntensityUse]:
    """One entry for each source and rule, the largest first."""
    groups: dict[Intensity, list[Slice]] = {}
    for item in slices:
        groups.setdefault(replace(item.intensity, grams_per_kwh=0.0), []).append(item)
    uses = [
        IntensityUse(
            source=kind.source,
            place=kind.place,
            signal=kind.signal,
            basis=kind.basis,
            resolution=kind.resolution,
            filled=kind.filled,
            seconds=sum(item.totals.seconds for item in items),
            facility_joules=sum(item.totals.facility_joules for item in items),
            grams=sum(item.totals.facility_grams for item in items),
            lowest_grams_per_kwh=min(item.intensity.grams_per_kwh for item in items),
            highest_grams_per_kwh=max(item.intensity.grams_per_kwh for item in items),
        )
        for kind, items in groups.items()
    ]
    return sorted(uses, key=lambda use: -use.facility_joules)
