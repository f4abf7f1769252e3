"""A start that returned before rank 0 came. The first step finishes it, at the latest."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from greentrain.settings import Settings
from greentrain.training.startup.rendezvous import Rendezvous

NO_LEAD = "Rank 0 has no Monitor, so measuring begins only now."
LATE_LEAD = (
    "Rank 0 came late, so other nodes are measured only from the end of the first step. "
    "To count all of it, put a barrier before the Monitor."
)


class PendingStart:
    def __init__(self, settings: Settings, rendezvous: Rendezvous) -> None:
        self.settings, self.rendezvous = settings, rendezvous
        self._pid, self._thread = os.getpid(), threading.get_ident()

    @property
    def is_inherited(self) -> bool:
        """By a forked child, which is no rank."""
        return self._pid != os.getpid()

    def lead_has_come(self) -> bool:
        """Only the thread that began the start asks, so that no two finish it."""
        if not self.is_inherited and self._thread == threading.get_ident():
            with suppress(Exception):  # the first step deals with a lost store
                return bool(self.rendezvous.find_lead())
        return False
