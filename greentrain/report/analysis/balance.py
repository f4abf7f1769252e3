"""The energy that GPUs spent waiting for each other, the stragglers, and what was recovered."""

from __future__ import annotations

from collections.abc import Sequence

from greentrain.report.analysis.curves import AttemptTrack
from greentrain.report.model import BalanceUse, Device, GpuGroup, Straggler

STRAGGLER_SHARE = 0.25  # more GPUs than this are a heavy stage, and are not named


def balance_of(tracks: Sequence[AttemptTrack], gpus: Sequence[Device]) -> BalanceUse | None:
    """The groups are those of the latest attempt in which the GPUs drew unlike."""
    found = [
        (track, lead.snapshot, lead.snapshot.balance)
        for track in tracks
        if (lead := track.attempt.lead) and lead.snapshot and lead.snapshot.balance
    ]
    if not found:
        return None
    track, snapshot, balance = found[-1]
    meters = {
        node.header.node: [meter.id for meter in node.meters if meter.covers == "gpu"]
        for node in track.attempt.nodes
    }
    count, slowest = sum(group.gpus for group in balance.groups), balance.groups[-1].gpus
    named = snapshot.busiest if slowest <= max(1, STRAGGLER_SHARE * count) else ()
    lever = snapshot.job.lever if snapshot.job else None
    found_watts = next((gpu.found_cap_watts for gpu in gpus), None)
    if lever is not None:
        found_watts = lever.found if lever.kind == "power_cap" else None
    return BalanceUse(
        waiting_ratio=balance.waiting_ratio,
        waiting_joules=sum(
            one.waiting_ratio * (part.energy.gpu_joules or 0.0) for part, _, one in found
        ),
        recovered_joules=sum(one.recovered_joules for _, _, one in found),
        changes=sum(one.changes for _, _, one in found),
        groups=[
            GpuGroup(
                gpus=group.gpus,
                watts=group.watts,
                waiting_ratio=group.waiting_ratio,
                level=group.level,
                cap_watts=found_watts and found_watts * group.level,
            )
            for group in balance.groups
        ],
        stragglers=[
            Straggler(node=node, uuid=meters[node][place])
            for node, place in named
            if place < len(meters.get(node, ()))
        ],
    )
