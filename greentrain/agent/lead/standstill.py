"""What all nodes' stacks say together: whether the job is at work, and which ranks hold it up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import RankGroup
from greentrain.agent.lead.node_totals import NodeTotals
from greentrain.control.types import Standstill

_OUT_OF_LOOP = ("after", "prompt", "ended")
Located = tuple[RankGroup, list[str]]  # and the names of its nodes


def job_standstill(nodes: Iterable[NodeTotals], now: float) -> Standstill:
    running = [node for node in nodes if node.running]
    heard = [node.report.standstill for node in running if not node.silent]
    groups = [group for still in heard for group in still.groups]
    is_seen = bool(groups) and all(still.groups or still.has_finished for still in heard)
    has_left = is_seen and all(group.place in _OUT_OF_LOOP for group in groups)
    is_idle = has_left and any(group.place == "prompt" for group in groups)
    is_suspended = is_seen and all(group.place == "suspended" for group in groups)
    is_winding_up = has_left and any(group.moves or group.computes for group in groups)
    is_aside = any(group.is_aside and group.moves for group in groups)
    seconds = (node.report.standstill.seconds + node.age_seconds(now) for node in running)
    return Standstill(
        seconds=min(seconds, default=0.0),
        is_excused=any(s.is_excused for s in heard) or all(s.has_finished for s in heard),
        is_working=is_idle or is_suspended or is_winding_up or is_aside,
        may_be_working=not is_seen or any(group.is_aside or group.moves for group in groups),
        has_left_loop=has_left,
    )


def is_fully_seen(nodes: Iterable[NodeTotals]) -> bool:
    stills = (node.report.standstill for node in nodes if node.running and not node.silent)
    return all(still.groups or still.has_finished for still in stills)


def job_groups(nodes: Iterable[NodeTotals]) -> list[Located]:
    """Ranks that are alike, over all nodes. Those likeliest to hold the job up come first."""
    alike: dict[RankGroup, list[tuple[RankGroup, str]]] = {}
    for node in nodes:
        still = node.report.standstill
        groups = still.groups if node.running and not node.silent else ()
        if not groups and still.ranks:
            condition = "has not been heard from" if node.running else "has ended"
            groups = (RankGroup(ranks=still.ranks, condition=condition),)
        for group in groups:
            key = replace(group, ranks=(), moves=False, computes=False)
            alike.setdefault(key, []).append((group, node.report.node))
    located = [
        (RankGroup.joined([group for group, _ in pairs]), [name for _, name in pairs])
        for pairs in alike.values()
    ]
    return sorted(located, key=lambda pair: (*_suspicion(pair[0]), len(pair[0].ranks)))


def ranks_behind(groups: Sequence[RankGroup]) -> list[int]:
    """Of groups in that order: those that the others wait for, or else a small minority."""
    if not groups:
        return []
    first, most = _suspicion(groups[0]), max(len(group.ranks) for group in groups)
    odd = [group for group in groups if _suspicion(group) == first]
    if len(odd) == len(groups) or any(len(group.ranks) == most > 1 for group in odd):
        odd = [group for group in odd if 2 * len(group.ranks) <= most] or (
            odd if len(odd) < len(groups) else []
        )
    return sorted(rank for group in odd for rank in group.ranks)


def _suspicion(group: RankGroup) -> tuple[bool, int, bool]:
    """Lower for ranks that are out of reach, then for fewer steps, then outside a collective."""
    if group.step is None or group.place in ("suspended", "ended"):
        return False, 0, False
    return True, group.step, group.waits
