"""The store of torch's default process group, borrowed for as long as a monitor runs.

Rank 0 may host it, and it serves while anything there refers to it. So borrowing it keeps the
nodes in touch after destroy_process_group(), but would also show the next group the old one's keys.
"""

from __future__ import annotations

import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from greentrain.training.cluster.store import LocalStore

# torch names its keys group//device//..., and numbers the groups from 0 again after a destroy.
BACKEND_KEYS = re.compile(r"[0-9a-f]+//(cpu|cuda|xpu)//.*")
GLOO_ADDRESSES = re.compile(r"[0-9a-f]+//(cpu|cuda|xpu)//\d+/\d+")
_NEXT_GROUP_SECONDS = 0.01


class GroupStore:
    def __init__(self, distributed: Any, from_start: bool = False) -> None:
        """`from_start` also counts the collectives from before it was borrowed."""
        self._groups = distributed.distributed_c10d._world
        self._counts_at_start = {} if from_start else self._collective_counts()
        self._borrowed = inner = distributed.distributed_c10d._get_default_store()
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        is_tcp = type(inner).__name__ == "TCPStore"
        self.port: int | None = inner.port if is_tcp else None
        # One client serves one call at a time, so sharing torch's could hold up training.
        can_clone = is_tcp and hasattr(self._borrowed, "clone")
        self._client: Any = self._borrowed.clone() if can_clone else self._borrowed
        self._is_lost = False
        self._watch: Any = None

    def __getattr__(self, method: str) -> Any:
        """The methods of `Store`, passed on to torch's client."""
        return partial(self._call, method)

    @property
    def group_is_gone(self) -> bool:
        return self._groups.default_pg is None

    def on_destroy(self, callback: Callable[[], None]) -> None:
        """Call it when torch drops this group, and each later one, until `release`."""

        def dropped() -> None:
            # A group can be collected late, when the next one already uses the same keys.
            if self.group_is_gone:
                callback()
            with suppress(RuntimeError):  # no thread can start while Python exits
                threading.Thread(target=watch, name="greentrain-group", daemon=True).start()

        def watch() -> None:
            while (group := self._groups.default_pg) is None and self._borrowed is not None:
                time.sleep(_NEXT_GROUP_SECONDS)
            if self._borrowed is not None:
                self._watch = weakref.finalize(group, dropped)
                self._watch.atexit = False

        if not self.group_is_gone:
            watch()

    def release(self) -> None:
        """Let go of torch's store. Later calls reach no other rank."""
        self._borrowed, self._client = None, LocalStore()
        if self._watch:
            self._watch.detach()

    def remove_torch_keys(self, pattern: re.Pattern[str]) -> None:
        store = getattr(self._client, "underlying_store", None)
        if store is not None and hasattr(store, "list_keys"):  # older releases cannot list them
            for key in filter(pattern.fullmatch, store.list_keys()):
                store.delete_key(key)

    def collective_partners(self) -> Iterator[int]:
        """The ranks with which this one has finished a collective since the monitor started."""
        cuda: Any = sys.modules["torch"].cuda
        if cuda.is_initialized():
            cuda.synchronize()  # NCCL only queues a collective
        counts = self._collective_counts()
        for group, name in self._groups.pg_names.items():
            if counts.get(name, 0) > self._counts_at_start.get(name, 0):
                yield from self._groups.pg_group_ranks[group]

    def _collective_counts(self) -> dict[str, int]:
        counts = {}
        for group, name in list(self._groups.pg_names.items()):
            with suppress(RuntimeError, AttributeError):  # not every backend counts
                counts[name] = group._get_sequence_number_for_group()
        return counts

    def _call(self, method: str, *arguments: object) -> Any:
        # torch's client never reconnects, and logs a stack trace for every further call.
        if self._is_lost:
            raise ConnectionError("torch's store is lost")
        try:
            return getattr(self._client, method)(*arguments)
        except RuntimeError:
            self._is_lost = True
            raise
