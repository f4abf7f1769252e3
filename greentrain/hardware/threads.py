"""Running driver calls where a hang does no harm: on daemon threads that nobody has to join."""

from __future__ import annotations

import threading
import time
from _thread import start_new_thread
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from greentrain.hardware.sensor import SensorError

T = TypeVar("T")
HUNG_SECONDS = 1.0


class NoAnswer(SensorError):
    """A call has not returned in time. It may still be running."""


def run_all(calls: Sequence[Callable[[], T]], seconds: float) -> list[T | Exception]:
    """Run the calls side by side, and give each one's result or error within `seconds`."""
    late = NoAnswer(f"the driver gave no answer within {seconds:g} s")
    results: list[T | Exception] = [late] * len(calls)

    def run(index: int) -> None:
        try:
            results[index] = calls[index]()
        except Exception as error:
            results[index] = error
        except BaseException as error:  # a vendor's package may call exit() when it is imported
            results[index] = SensorError(f"it raised {error!r}")

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(len(calls))]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return list(results)


class RepeatingThread:
    """Repeats `work`, which returns the seconds until its next call, or None to end."""

    def __init__(self, work: Callable[[], float | None]) -> None:
        self._work = work
        self._changed = threading.Condition(threading.Lock())
        self._asked, self._served = 1, 0
        self._busy_since: float | None = None
        self._ended = False
        start_new_thread(self._run, ())  # unlike Thread.start, it does not wait for the thread

    def wake(self) -> None:
        """Run `work` now, without waiting for the pause to end."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, deadline: float, *, even_if_hung: bool = False) -> bool:
        """Wait until a call of `work` that began after the last `wake` has returned."""
        with self._changed:
            if self._busy_since is not None and not even_if_hung:
                deadline = min(deadline, self._busy_since + HUNG_SECONDS)
            return self._changed.wait_for(
                lambda: self._ended or self._served == self._asked, deadline - time.monotonic()
            )

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause: float | None = 0.0
        try:
            while pause is not None:
                with self._changed:
                    if not self._ended and self._served == self._asked:
                        self._changed.wait(pause)
                    if self._ended:
                        return
                    asked, self._busy_since = self._asked, time.monotonic()
                pause = self._work()
                with self._changed:
                    self._served, self._busy_since = asked, None
                    self._changed.notify_all()
        finally:
            self.end()


def wake_and_wait(threads: Iterable[RepeatingThread | None], seconds: float) -> None:
    """Have each do its work once more, side by side."""
    deadline, running = time.monotonic() + seconds, list(filter(None, threads))
    for thread in running:
        thread.wake()
    for thread in running:
        thread.wait(deadline)
