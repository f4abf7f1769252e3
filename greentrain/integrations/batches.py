"""Counting a batch's tokens from its shape, so that no device is waited for."""

from __future__ import annotations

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


def unpadded_tokens(batch: Mapping[str, Any]) -> Any:
    """A tensor with their number, or None if the batch has no mask with one entry a token."""
    mask: Any = batch.get("attention_mask")
    return mask.count_nonzero() if getattr(mask, "shape", ()) == token_shape(batch) else None
