"""Counting a batch's tokens and samples from its shape, so that no device is waited for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_ID_KEYS = ("input_ids", "tokens", "text")
_ID_TYPES = ("torch.int64", "torch.int32")


def token_shape(batch: Any) -> tuple[int, ...] | None:
    """The shape of the batch's input tokens, with the sequence last. None if it has none."""
    if isinstance(batch, Mapping):
        for key in _ID_KEYS:
            if shape := getattr(batch.get(key), "shape", None):
                return tuple(shape)
        embedded = getattr(batch.get("inputs_embeds"), "shape", None)
        return tuple(embedded[:-1]) if embedded else None
    if isinstance(batch, tuple | list):
        return token_shape(batch[0]) if batch else None
    is_ids = str(getattr(batch, "dtype", "")) in _ID_TYPES and batch.ndim == 2
    return tuple(batch.shape) if is_ids else None


def sample_count(batch: Any) -> int | None:
    """The batch's rows: the first size of its tokens, or else of its first tensor."""
    if shape := token_shape(batch):
        return math.prod(shape[:-1])
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):  # PyTorch Geometric's
        return graphs
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif isinstance(batch, tuple | list):
        parts = list(batch)
    else:
        return None
    if sized := [part for part in parts if getattr(part, "shape", None)]:
        return int(sized[0].shape[0])
    for part in parts:
        if isinstance(part, tuple | list) and part and _is_one_sample(part[0]):
            return len(part)
        if count := sample_count(part):
            return count
    return None


def _is_one_sample(item: Any) -> bool:
    """A text, or an image in a list of its own because sizes differ, as in detection."""
    return isinstance(item, str) or getattr(item, "ndim", None) == 3


def packed_positions(batch: Any) -> Any:
    """Each token's place in its document, if that, and no mask, says where documents end."""
    if isinstance(batch, Mapping) and batch.get("attention_mask") is None:
        positions = batch.get("position_ids")
        if getattr(positions, "shape", ()) == token_shape(batch):
            return positions
    return None


def unpadded_tokens(batch: Mapping[str, Any]) -> Any:
    """A tensor with their number, or None if the batch has no mask with one entry a token."""
    mask: Any = batch.get("attention_mask")
    return mask.count_nonzero() if getattr(mask, "shape", ()) == token_shape(batch) else None
