"""Who counts a meter that several agents read: containers on one machine, or runs side by side.

Each agent records all that its meters show. Wherever those records are added up, the first in
line counts a shared meter, and the others count only what it leaves.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from greentrain.core.energy import OVERHEAD_SOURCE, Energy, Meter, add_known, own_joules

_WHOLE = 0.999  # shares are rounded fractions


class MeteredGpu(Struct, frozen=True, array_like=True):
    id: str
    share: float
    devices: int
    from_seconds: float = 0.0  # after the metering's start


class Metering(Struct, frozen=True, array_like=True):
    """What one agent reads, and when, by its machine's clock."""

    machine: str
    start: float
    end: float | None  # None while it goes on
    gpus: tuple[MeteredGpu, ...]
    host_share: float


class Span(NamedTuple):
    """A stretch of a metering, and the part of its readings that it counts then."""

    start: float
    end: float
    parts: tuple[float, ...]  # of the host, then of each GPU


def metering_of(machine: str, start: float, end: float | None, meters: Sequence[Meter]) -> Metering:
    """`machine` is a `machine_id`. Its containers have the same part before the slash."""
    if any(meter.source == "simulated" for meter in meters):
        meters = ()  # every rank has a machine of its own
    gpus = (
        MeteredGpu(m.id, m.share, m.devices, m.from_seconds) for m in meters if m.covers == "gpu"
    )
    hosts = (m.share for m in _of_host(meters) if m.covers != "module")
    return Metering(machine.partition("/")[0], start, end, tuple(gpus), max(hosts, default=0.0))


def _of_host(meters: Sequence[Meter]) -> list[Meter]:
    """Without estimates from the agent's own processes, which no other agent counts."""
    hosts = [m for m in meters if m.covers != "gpu" and m.source != OVERHEAD_SOURCE]
    whole = [meter for meter in hosts if meter.covers == "node"]
    if whole and any(meter.covers == "gpu" for meter in meters):
        return hosts  # together they make up the figure for the GPUs' share of the node
    return [meter for meter in hosts if meter.source != "estimate" or meter in whole]


def shared_joules(meters: Sequence[Meter], joules: Sequence[float | None]) -> tuple[float, ...]:
    """The totals that a span's parts apply to."""
    own, hosts = list(zip(meters, own_joules(meters, joules), strict=False)), _of_host(meters)
    host = sum(value or 0.0 for meter, value in own if meter in hosts)
    return (host, *(value or 0.0 for meter, value in own if meter.covers == "gpu"))


def by_meter(meters: Sequence[Meter], parts: Sequence[float]) -> dict[str, float]:
    """A span's parts, for the meters that do not count in full."""
    gpus = (meter.id for meter in meters if meter.covers == "gpu")
    found = dict(zip(gpus, parts[1:], strict=False))
    found |= {meter.id: part for part in parts[:1] for meter in _of_host(meters)}
    return {key: part for key, part in found.items() if part < 1}


def counted_energy(
    meters: Sequence[Meter], joules: Sequence[float | None], parts: Mapping[str, float]
) -> Energy:
    """`add_meters`, without what other nodes count."""
    own = zip(meters, own_joules(meters, joules), strict=False)
    values = [(m.covers == "gpu", value and value * parts.get(m.id, 1.0)) for m, value in own]
    return Energy(
        add_known(value for is_gpu, value in values if is_gpu),
        add_known(value for is_gpu, value in values if not is_gpu),
    )


class _Taken(NamedTuple):
    start: float
    end: float
    share: float
    by_cpus: bool = False  # a share of the host that does not go with any GPUs


def share_out(meterings: Sequence[Metering]) -> list[list[Span]]:
    """For each metering, the stretches in which those before it count some of what it reads."""
    taken: dict[tuple[str, str], list[_Taken]] = defaultdict(list)
    result = []
    for metering in meterings:
        books = [taken[meter_key(metering, gpu.id)] for gpu in metering.gpus]
        host = taken[metering.machine, ""]
        spans = list(_spans(metering, books, host))
        for start, end, (host_part, *gpu_parts) in spans:
            for book, share, part in zip(books, _shares(metering, start), gpu_parts, strict=True):
                book.append(_Taken(start, end, part * share))
            host.append(
                _Taken(start, end, host_part * _host_share(metering, start), not metering.gpus)
            )
        result.append([span for span in spans if min(span.parts) < 1])
    return result


def least_parts(spans: Sequence[Span]) -> tuple[float, ...]:
    return tuple(map(min, zip(*(span.parts for span in spans), strict=True)))


def devices_elsewhere(metering: Metering, parts: Sequence[float]) -> float:
    """How many of its devices others count."""
    return sum(
        gpu.devices * (1 - part) for gpu, part in zip(metering.gpus, parts[1:], strict=False)
    )


def meter_key(metering: Metering, meter_id: str) -> tuple[str, str]:
    """Only NVIDIA's ids are unique in the world. Intel's are made from the PCI address."""
    return "" if meter_id.startswith("GPU-") else metering.machine, meter_id


def _spans(metering: Metering, books: list[list[_Taken]], host: list[_Taken]) -> Iterator[Span]:
    begin, finish = metering.start, math.inf if metering.end is None else metering.end
    # Shares that go with GPUs overlap only where the GPUs do.
    if metering.gpus and not any(item.by_cpus for item in host):
        host = []
    host, *books = (
        [item for item in book if item.share and item.start < finish and item.end > begin]
        for book in (host, *books)
    )
    edges = {time for book in (host, *books) for item in book for time in item[:2]}
    edges.update(begin + gpu.from_seconds for gpu in metering.gpus)
    for start, end in pairwise((begin, *sorted(t for t in edges if begin < t < finish), finish)):
        shares = _shares(metering, start)
        left = [_left(book, start, share) for book, share in zip(books, shares, strict=True)]
        of_gpus = sum(left) / sum(shares) if sum(shares) else 1.0
        host_share = _host_share(metering, start)
        of_host = _part(_left(host, start, host_share), host_share)
        yield Span(start, end, (min(of_gpus, of_host), *map(_part, left, shares)))


def _shares(metering: Metering, time: float) -> list[float]:
    return [
        gpu.share if time >= metering.start + gpu.from_seconds else 0.0 for gpu in metering.gpus
    ]


def _host_share(metering: Metering, time: float) -> float:
    """The part of its final share of the host that goes with the GPUs held at that time."""
    return metering.host_share * _part(
        sum(_shares(metering, time)), sum(_shares(metering, math.inf))
    )


def _left(book: Sequence[_Taken], time: float, wanted: float) -> float:
    free = 1 - sum(item.share for item in book if item.start <= time < item.end)
    return wanted if free >= _WHOLE * wanted else free if free > 1 - _WHOLE else 0.0


def _part(left: float, wanted: float) -> float:
    return left / wanted if wanted else 1.0
