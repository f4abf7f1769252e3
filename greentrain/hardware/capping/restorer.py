"""Putting settings back for as long as it takes. A driver that fails or hangs may come back."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from greentrain.hardware.capping.leased_knob import LeasedKnob
from greentrain.hardware.interface import NoticeQueue
from greentrain.hardware.sensor import explain

RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 30.0
TRIES_AT_CLOSE = 3


class Restorer:
    """Ends leased knobs, each on a thread that retries until the setting is back."""

    def __init__(self, notices: NoticeQueue) -> None:
        self._notices = notices
        self._threads: dict[LeasedKnob, threading.Thread] = {}
        self._closing = threading.Event()

    def restore(self, knobs: Sequence[LeasedKnob], seconds: float) -> None:
        """Waits for the first try at each. Retries go on in the background."""
        deadline = time.monotonic() + seconds
        tried = {leased: threading.Event() for leased in knobs}
        for leased, event in tried.items():
            thread = threading.Thread(target=self._retry, args=(leased, event), daemon=True)
            thread.start()
            self._threads = self._threads | {leased: thread}
        for event in tried.values():
            event.wait(max(0.0, deadline - time.monotonic()))

    def close(self, deadline: float) -> bool:
        """Wait for calls that are stuck, and for a few last tries. False if one is still stuck."""
        self._closing.set()
        pending = [thread for leased, thread in self._threads.items() if leased.changed]
        for thread in pending:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in pending)

    def _retry(self, leased: LeasedKnob, tried: threading.Event) -> None:
        gpu, pause, tries_left, failed = leased.sensor.id, RETRY_SECONDS, TRIES_AT_CLOSE, False
        while tries_left:
            try:
                leased.end()
            except Exception as error:
                failed = True
                text = f"The setting of {gpu} could not be put back ({explain(error)})."
                self._notices.add(f"retrying-{gpu}", f"{text} greentrain keeps trying.")
            else:
                if failed:
                    self._notices.add(f"back-{gpu}", f"{gpu} is restored.", warning=False)
                return
            finally:
                tried.set()
            if self._closing.wait(pause):
                tries_left -= 1
                time.sleep(RETRY_SECONDS * bool(tries_left))
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        leased.abandon()
        text = f"{gpu} is still changed. Run `greentrain restore` on this node."
        self._notices.add(f"restore-{gpu}", text)
