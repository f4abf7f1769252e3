"""A rank's part in a stall: it shows its stacks, and ends when the job is aborted."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from greentrain.agent.ipc.protocol import ABORT_CODE
from greentrain.training.log import inform

if TYPE_CHECKING:
    from greentrain.agent.ipc.stack_tap import StackTap


class Stalling:
    """Owns the rank's `StackTap`, from its first step on. A wrapper's workers have their own."""

    def __init__(self, is_wrapper: bool) -> None:
        self.is_aborted = False
        self._is_wrapper = self._has_tried = is_wrapper
        self._tap: StackTap | None = None

    def note_step(self) -> None:
        if not self._has_tried:
            self._has_tried = True
            with suppress(Exception):  # off Linux, or with no thread to spare: there are no stacks
                from greentrain.agent.ipc.stack_tap import StackTap

                self._tap = StackTap()
        if self._tap:
            self._tap.note_step()

    def abort(self, summary: str) -> None:
        """No handler runs: one could wait for the ranks that hang, or exit as if all were well."""
        self.is_aborted = True
        if self._is_wrapper:
            return  # it has a command to end first
        if summary:
            inform(summary)
        with suppress(Exception):
            sys.stdout.flush()
        with suppress(Exception):
            _kill_loader_workers()
        os._exit(ABORT_CODE)

    def close(self) -> None:
        if self._tap:
            self._tap.close()


def _kill_loader_workers() -> None:
    """A normal exit ends daemonic processes too. One that is stuck would outlive the job."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for pid in [child.pid for child in multiprocessing.active_children() if child.daemon]:
            os.kill(pid, signal.SIGKILL)
