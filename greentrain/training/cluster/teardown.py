"""How a rank leaves its run, and its process group, without harm to a group that may follow.

torch starts a second group safely only if the ranks come to it together and find no old keys.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from greentrain.training.cluster.folder_store import FolderStore
from greentrain.training.cluster.group_store import BACKEND_KEYS, GLOO_ADDRESSES, GroupStore
from greentrain.training.cluster.store import Board, poll
from greentrain.training.cluster.world import World

_OTHERS_SECONDS = 5.0  # the lead ends last, by as long as its report takes
_STORE_SECONDS = 2.0
_PORT_CLOSES_SECONDS = 0.5


class Teardown:
    """Cleans up the store when a rank leaves the run or destroys its group, within seconds."""

    def __init__(self, world: World, board: Board, leads: bool) -> None:
        self._world, self._board, self._leads = world, board, leads
        self._pid = os.getpid()
        self._groups_destroyed = 0

    def watch_group(self, ranks_ahead: int) -> None:
        if isinstance(store := self._world.store, GroupStore):
            clean_up = partial(self._after_destroy, store, ranks_ahead)
            store.on_destroy(lambda: self._within(2 * _STORE_SECONDS, clean_up))

    def leave(self, together: bool) -> None:
        """`together` waits a few seconds for the other ranks to leave too."""
        try:
            seconds = _OTHERS_SECONDS + _STORE_SECONDS if together else _STORE_SECONDS / 4
            self._within(seconds, partial(self._leave, together))
        finally:
            if isinstance(store := self._world.store, GroupStore):
                store.release()

    def _leave(self, together: bool) -> None:
        world, board = self._world, self._board
        if self._leads:
            board.post("closed", b"1")
        if isinstance(world.store, FolderStore) and not world.wrapper:  # it has further turns
            world.store.close()
        elif isinstance(world.store, GroupStore) and board.count("joined") >= world.size:
            if together:
                self._leave_together(world.store)
            else:
                board.post("may-leave", b"1")
                board.count("left", 1)

    def _leave_together(self, store: GroupStore) -> None:
        board, size = self._board, self._world.size
        if board.count("leaving", 1) == size:
            # All ranks are here, so none is connecting. torchrun's store would keep these keys.
            is_lazy = "TORCH_GLOO_LAZY_INIT" in os.environ
            if not (board.count("left") or is_lazy):
                store.remove_torch_keys(GLOO_ADDRESSES)
            board.post("may-leave", b"1")
        poll(lambda: board.peek("may-leave"), size, _OTHERS_SECONDS)
        board.count("left", 1)
        if self._world.rank == 0:  # the store may end with it
            poll(lambda: board.count("left") >= board.count("leaving"), size, _STORE_SECONDS)
        elif store.group_is_gone:  # the next group must not connect to a store about to end
            time.sleep(_PORT_CLOSES_SECONDS)

    def _after_destroy(self, store: GroupStore, ranks_ahead: int) -> None:
        """The group has been destroyed, and the monitor runs on."""
        board = self._board
        if not ranks_ahead:  # those have yet to join
            board.post("closed", b"1")
        self._groups_destroyed += 1
        group = board.section(f"group-{self._groups_destroyed}")
        if board.count("joined") + ranks_ahead == 1:  # no other rank needs the store
            store.release()
        elif group.count("destroyed", 1) == 1:
            store.remove_torch_keys(BACKEND_KEYS)
            group.post("cleared", b"1")
        else:
            poll(lambda: group.peek("cleared"), self._world.size, _STORE_SECONDS)

    def _within(self, seconds: float, work: Callable[[], None]) -> None:
        """A store that stalls or is lost must not hold up the user's thread."""

        def quietly() -> None:
            with suppress(Exception):
                work()

        if os.getpid() != self._pid:  # a forked child shares the parent's connection
            return
        thread = threading.Thread(target=quietly, name="greentrain-teardown", daemon=True)
        with suppress(RuntimeError):  # no thread can start while Python exits
            thread.start()
            thread.join(seconds)
