"""Putting settings back for as long as it takes. A driver that fails or hangs may come back."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from greentrain.hardware.capping.leased_knob import LeasedKnob
from greentrain.hardware.notices import NoticeQueue
from greentrain.hardware.sensor import explain

RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 30.0
TRIES_AT_CLOSE = 3


class Restorer:
    def __init__(self, notices: NoticeQueue) -> None:
        self._notices = notices
        self._threads: dict[LeasedKnob, threading.Thread] = {}
        self._closing = threading.Event()

    def give_back(self, holds: Sequence[LeasedKnob], seconds: float) -> None:
        """Wait for one try at each. Any further ones are made in the background."""
        deadline = time.monotonic() + seconds
        tried = {hold: threading.Event() for hold in holds}
        for hold, event in tried.items():
            thread = threading.Thread(target=self._persist, args=(hold, event), daemon=True)
            thread.start()
            self._threads = self._threads | {hold: thread}
        for event in tried.values():
            event.wait(max(0.0, deadline - time.monotonic()))

    def close(self, deadline: float) -> bool:
        """Wait for calls that are stuck, and for a few last tries. False if one is still stuck."""
        self._closing.set()
        owed = [thread for hold, thread in self._threads.items() if hold.changed]
        for thread in owed:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in owed)

    def _persist(self, hold: LeasedKnob, tried: threading.Event) -> None:
        gpu, pause, tries_left, failed = hold.sensor.id, RETRY_SECONDS, TRIES_AT_CLOSE, False
        while tries_left:
            try:
                hold.end()
            except Exception as error:
                failed = True
                text = f"{gpu} could not be put back as it was found ({explain(error)})."
                self._notices.add(f"retrying-{gpu}", f"{text} greentrain keeps trying.")
            else:
                if failed:
                    self._notices.add(f"back-{gpu}", f"{gpu} is as it was found.", warning=False)
                return
            finally:
                tried.set()
            if self._closing.wait(pause):
                tries_left -= 1
                time.sleep(RETRY_SECONDS * bool(tries_left))
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        hold.abandon()
        text = f"{gpu} is not as it was found. Run `greentrain restore` on this node."
        self._notices.add(f"restore-{gpu}", text)
