"""Orders that give each GPU its own level, made small enough for every rank to read.

Nodes' lists are joined in the order of their indices, and compressed: replicas repeat one pattern.
"""

from __future__ import annotations

import zlib
from functools import lru_cache
from itertools import accumulate

from greentrain.control.types import Sharing

_BETWEEN_NODES = b"\xff"
_MAX_BYTES = 1 << 20


def pack(sharing: Sharing, gpus_by_node: tuple[int, ...]) -> Sharing:
    levels = tuple(round(level, 5) for level in sharing.levels)
    return Sharing(_packed(sharing.members, gpus_by_node), levels)


def node_levels(packed: Sharing, node_index: int) -> tuple[float, ...]:
    """The level of each of this node's GPUs. Empty if the orders do not say."""
    try:
        return tuple(packed.levels[group] for group in _unpacked(packed.members)[node_index])
    except (zlib.error, IndexError):
        return ()


@lru_cache(maxsize=1)
def _packed(members: bytes, gpus_by_node: tuple[int, ...]) -> bytes:
    ends = zip(accumulate(gpus_by_node), gpus_by_node, strict=True)
    return zlib.compress(_BETWEEN_NODES.join(members[end - count : end] for end, count in ends), 9)


@lru_cache(maxsize=1)
def _unpacked(members: bytes) -> list[bytes]:
    return zlib.decompressobj().decompress(members, _MAX_BYTES).split(_BETWEEN_NODES)
