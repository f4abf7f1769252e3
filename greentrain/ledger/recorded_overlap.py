"""What the ledgers of one attempt have recorded of each other's meters."""

from __future__ import annotations

from greentrain.core.energy import Energy, add_meters
from greentrain.ledger.overlap import (
    Metering,
    by_meter,
    devices_elsewhere,
    metering_of,
    share_out,
)
from greentrain.ledger.reader import Attempt, NodeLedger


def in_counting_order(attempt: Attempt) -> list[NodeLedger]:
    """Its nodes. Of those that share a meter, the first here counts it."""
    return sorted(attempt.nodes, key=lambda node: (not node.header.lead, node.header.ranks))


def recorded_metering(node: NodeLedger) -> Metering:
    machine = (node.snapshot and node.snapshot.machine) or node.header.node
    return metering_of(machine, node.header.time, node.last.time, node.meters)


def read_twice(attempt: Attempt) -> tuple[Energy, float, float]:
    """The energy, GPU time and node time that two nodes both hold, each at its mean power."""
    nodes, energy, gpu_seconds, node_seconds = in_counting_order(attempt), Energy(), 0.0, 0.0
    meterings = list(map(recorded_metering, nodes))
    for node, metering, spans in zip(nodes, meterings, share_out(meterings), strict=True):
        for start, end, parts in (span for span in spans if span.end > span.start):
            kept = add_meters(node.meters, node.last.joules, by_meter(node.meters, parts))
            energy += node.energy.minus(kept).times(
                (end - start) / (node.last.time - metering.start)
            )
            devices = devices_elsewhere(metering, parts)
            gpu_seconds += devices * (end - start)
            node_seconds += bool(devices) * (end - start)
    return energy, gpu_seconds, node_seconds
