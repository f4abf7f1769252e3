"""The energy that GPUs spent waiting for each other, the stragglers, and what was recovered."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from greentrain.core.energy import Lever
from greentrain.report.analysis.attempts import RecordedAttempt
from greentrain.report.model import BalanceUse, GpuGroup, MeterUse, SlowestGpu

STRAGGLER_SHARE = 0.25  # more GPUs than this are a heavy stage, and are not named


class BalanceTotals:
    """Adds up waits over attempts. The groups are those of the latest whose GPUs drew unlike."""

    def __init__(self) -> None:
        self._use: BalanceUse | None = None
        self._lever: Lever | None = None

    def add(self, attempt: RecordedAttempt) -> None:
        lead = attempt.ledger.lead
        if not (lead and (snapshot := lead.snapshot) and (balance := snapshot.balance)):
            return
        meters = {
            node.header.node: [meter.id for meter in node.meters if meter.covers == "gpu"]
            for node in attempt.ledger.nodes
        }
        count, slowest = sum(group.gpus for group in balance.groups), balance.groups[-1].gpus
        named = snapshot.busiest if slowest <= max(1, STRAGGLER_SHARE * count) else ()
        old, waiting = self._use, balance.waiting_ratio * (attempt.summary.energy.gpu_joules or 0.0)
        self._lever = snapshot.job.lever if snapshot.job else None
        self._use = BalanceUse(
            waiting_ratio=balance.waiting_ratio,
            waiting_joules=(old.waiting_joules if old else 0.0) + waiting,
            recovered_joules=(old.recovered_joules if old else 0.0) + balance.recovered_joules,
            changes=(old.changes if old else 0) + balance.changes,
            groups=[
                GpuGroup(gpus=g.gpus, watts=g.watts, waiting_ratio=g.waiting_ratio, level=g.level)
                for g in balance.groups
            ],
            stragglers=[
                SlowestGpu(node=node, uuid=meters[node][place])
                for node, place in named
                if place < len(meters.get(node, ()))
            ],
        )

    def use(self, gpus: Sequence[MeterUse]) -> BalanceUse | None:
        if self._use is None:
            return None
        limit = next((gpu.found_cap_watts for gpu in gpus), None)
        if lever := self._lever:
            limit = lever.found if lever.kind == "power_cap" else None
        groups = [replace(g, cap_watts=limit and limit * g.level) for g in self._use.groups]
        return replace(self._use, groups=groups)
