"""How the node spent its time, as far as the report's advice needs to know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from greentrain.agent.measuring.ranks import Rank
from greentrain.agent.measuring.timeline import Timeline
from greentrain.control.types import CHECKPOINT_PHASE
from greentrain.hardware.node import NodeHardware
from greentrain.ledger.records import Activity

_NEVER_TRAINING = {CHECKPOINT_PHASE, "eval"}  # even if they follow every step


class ActivityLog:
    """Owns what an earlier agent of this attempt found, and adds this one's findings to it."""

    def __init__(self, earlier: Activity | None, has_same_ranks: bool, replicas: int) -> None:
        self._earlier, self._has_same_ranks, self._replicas = earlier, has_same_ranks, replicas

    def now(self, ranks: Sequence[Rank], timeline: Timeline, hardware: NodeHardware) -> Activity:
        earlier = self._earlier or Activity()
        in_steps = {*earlier.step_phases, *timeline.phases.keys() - timeline.overheads.keys()}
        in_steps -= _NEVER_TRAINING
        # All wait for the slowest loader. Later stages of a pipeline would have waited anyway.
        feeding = [rank.state.observed for rank in ranks if self._feeds_the_model(rank)]
        counted = ("", *in_steps)
        waits = [sum(one.data_seconds.get(name, 0.0) for name in counted) for one in feeding]
        seen = next((r.state.observed for r in ranks if r.state.observed.precision), earlier)
        idle_watts, unused = hardware.idle_gpus()
        if self._earlier:
            unused = {name: watts for name, watts in unused.items() if name in earlier.unused_gpus}
        return Activity(
            start_up=earlier.start_up or timeline.start_up,
            step_phases=tuple(sorted(in_steps)),
            resolved_seconds=dict(
                Counter(earlier.resolved_seconds) + Counter(timeline.resolved_seconds)
            ),
            data_seconds=self._total(earlier.data_seconds, waits),
            long_data_seconds=self._total(
                earlier.long_data_seconds, [one.long_data_seconds for one in feeding]
            ),
            precision=seen.precision,
            has_bf16=seen.has_bf16,
            idle_watts={
                name: min(watts, earlier.idle_watts.get(name, watts))
                for name, watts in idle_watts.items()
            },
            unused_gpus=unused,
        )

    def _feeds_the_model(self, rank: Rank) -> bool:
        if rank.state.stage is not None:
            return rank.state.stage == 0
        return self._replicas == 1 or rank.hello.rank == 0

    def _total(self, earlier: float, by_rank: Sequence[float]) -> float:
        own = max(by_rank, default=0.0)
        return round(max(earlier, own) if self._has_same_ranks else earlier + own, 3)
