"""Ranks with unequal numbers of batches, under torch's `Join` (`with model.join():`).

A rank that has run out of data takes no steps while the others finish. All leave the context
together, and there it catches up with their count, so that a step means the same on every rank.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_followers: dict[object, tuple[int, Callable[[], object], Callable[[], None]]] = {}
_original_exit: Any = None


def follow_joins(
    key: object, ranks: int, out: Callable[[], object], back: Callable[[], None]
) -> None:
    """`out` is called when this rank has run out of data, and `back` when all have."""
    global _original_exit
    if (join := _join_class()) is not None:
        _followers[key] = (ranks, out, back)
        if _original_exit is None:
            _original_exit, join.__exit__ = join.__exit__, _exit_with(join.__exit__)


def leave_joins(key: object) -> None:
    global _original_exit
    if _followers.pop(key, None) and not _followers:
        _join_class().__exit__, _original_exit = _original_exit, None


def _join_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.algorithms.join"), "Join", None)


def _exit_with(original: Callable[..., Any]) -> Callable[..., Any]:
    def leave(join: Any, kind: Any, *error: Any) -> Any:
        # torch waits for the other ranks only if the join is enabled and nothing was raised.
        waits = kind is None and getattr(join, "_enable", False)
        group = getattr(join, "_process_group", None)
        size = group.size() if waits and group is not None else None
        followers = [(out, back) for ranks, out, back in _followers.values() if ranks == size]
        for out, _ in followers:
            out()
        result = original(join, kind, *error)
        for _, back in followers:
            back()
        return result

    return leave
