"""Who counts a meter that several agents read: containers on one machine, or runs side by side.

Each agent records all that its meters show. Wherever those records are added up, the agents are
put in an order. The first counts a shared meter, and later ones count only the share that is left.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

from msgspec import Struct

from greentrain.core.energy import OVERHEAD_SOURCE, Meter, own_joules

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
    """A stretch of time, and the fractions of an agent's readings that it counts during it."""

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
    """The host meters that another agent may read too. Estimates of its own processes are not."""
    hosts = [m for m in meters if m.covers != "gpu" and m.source != OVERHEAD_SOURCE]
    whole = [meter for meter in hosts if meter.covers == "node"]
    if whole and any(meter.covers == "gpu" for meter in meters):
        return hosts  # together they make up the figure for the GPUs' share of the node
    return [meter for meter in hosts if meter.source != "estimate" or meter in whole]


def shared_joules(meters: Sequence[Meter], joules: Sequence[float | None]) -> tuple[float, ...]:
    """The joules of the host and then of each GPU, in the order of a span's `parts`."""
    own, hosts = list(zip(meters, own_joules(meters, joules), strict=False)), _of_host(meters)
    host = sum(value or 0.0 for meter, value in own if meter in hosts)
    return (host, *(value or 0.0 for meter, value in own if meter.covers == "gpu"))


def by_meter(meters: Sequence[Meter], parts: Sequence[float]) -> dict[str, float]:
    """A span's `parts` by meter id, for the meters that do not count in full."""
    gpus = (meter.id for meter in meters if meter.covers == "gpu")
    found = dict(zip(gpus, parts[1:], strict=False))
    found |= {meter.id: part for part in parts[:1] for meter in _of_host(meters)}
    return {key: part for key, part in found.items() if part < 1}


class _Claim(NamedTuple):
    """A share of one meter that an earlier agent counts for a time."""

    start: float
    end: float
    share: float
    by_cpus: bool = False  # a share of the host that does not go with any GPUs


def share_out(meterings: Sequence[Metering]) -> list[list[Span]]:
    """For each agent, the spans in which an earlier one counts some of what it reads."""
    claimed: dict[tuple[str, str], list[_Claim]] = defaultdict(list)
    result = []
    starts_to_come = list(accumulate((item.start for item in reversed(meterings)), min))
    for metering in meterings:
        gpu_claims = [claimed[meter_key(metering, gpu.id)] for gpu in metering.gpus]
        host, soonest = claimed[metering.machine, ""], starts_to_come.pop()
        for claims in (host, *gpu_claims):  # or thousands of runs would take quadratic time
            claims[:] = [item for item in claims if item.share and item.end > soonest]
        spans = list(_spans(metering, gpu_claims, host))
        for start, end, (host_part, *gpu_parts) in spans:
            shares, host_share = _shares(metering, start), _host_share(metering, start)
            for claims, share, part in zip(gpu_claims, shares, gpu_parts, strict=True):
                claims.append(_Claim(start, end, part * share))
            host.append(_Claim(start, end, host_part * host_share, by_cpus=not metering.gpus))
        result.append([span for span in spans if min(span.parts) < 1])
    return result


def least_parts(spans: Sequence[Span]) -> tuple[float, ...]:
    return tuple(map(min, zip(*(span.parts for span in spans), strict=True)))


def devices_elsewhere(metering: Metering, parts: Sequence[float]) -> float:
    """How many of the agent's devices are counted by other agents."""
    pairs = zip(metering.gpus, parts[1:], strict=False)
    return sum(gpu.devices * (1 - part) for gpu, part in pairs)


def meter_key(metering: Metering, meter_id: str) -> tuple[str, str]:
    """Only NVIDIA's ids are unique in the world. Intel's are made from the PCI address."""
    return "" if meter_id.startswith("GPU-") else metering.machine, meter_id


def _spans(
    metering: Metering, gpu_claims: list[list[_Claim]], host: list[_Claim]
) -> Iterator[Span]:
    begin, finish = metering.start, math.inf if metering.end is None else metering.end
    # Shares that go with GPUs overlap only where the GPUs do.
    if metering.gpus and not any(item.by_cpus for item in host):
        host = []
    host, *gpu_claims = (
        [item for item in claims if item.share and item.start < finish and item.end > begin]
        for claims in (host, *gpu_claims)
    )
    edges = {time for claims in (host, *gpu_claims) for item in claims for time in item[:2]}
    edges.update(begin + gpu.from_seconds for gpu in metering.gpus)
    for start, end in pairwise((begin, *sorted(t for t in edges if begin < t < finish), finish)):
        shares, host_share = _shares(metering, start), _host_share(metering, start)
        left = list(map(_left, gpu_claims, repeat(start), shares))
        of_gpus = _part(sum(left), sum(shares))
        of_host = _part(_left(host, start, host_share), host_share)
        yield Span(start, end, (min(of_gpus, of_host), *map(_part, left, shares)))


def _shares(metering: Metering, time: float) -> list[float]:
    start = metering.start
    return [gpu.share if time >= start + gpu.from_seconds else 0.0 for gpu in metering.gpus]


def _host_share(metering: Metering, time: float) -> float:
    """The agent's share of the host, which grows as it comes to use more of its GPUs."""
    now, final = sum(_shares(metering, time)), sum(_shares(metering, math.inf))
    return metering.host_share * _part(now, final)


def _left(claims: Sequence[_Claim], time: float, wanted: float) -> float:
    free = 1 - sum(item.share for item in claims if item.start <= time < item.end)
    return wanted if free >= _WHOLE * wanted else free if free > 1 - _WHOLE else 0.0


def _part(left: float, wanted: float) -> float:
    return left / wanted if wanted else 1.0
