"""Things the user should hear: each is passed on once, and counted after that."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from greentrain.control.types import Notice

MAX_KEYS = 500


class Notices:
    """Owns the agent's notices until the loop passes them on, and counts each warning."""

    def __init__(self) -> None:
        self.already_said: set[str] = set()  # the texts that an agent before this one passed on
        self._seen: set[str] = set()
        self._new: deque[Notice] = deque()
        self.faults: Counter[str] = Counter()
        self.latest_warnings: deque[Notice] = deque(maxlen=4)

    def add(self, notice: Notice) -> None:
        """Raise a notice. Any thread may."""
        if notice.warning and (notice.key in self.faults or len(self.faults) < MAX_KEYS):
            self.faults[notice.key] += 1
        if notice.key not in self._seen and len(self._seen) < MAX_KEYS:
            self._seen.add(notice.key)
            self._new.append(notice)

    def add_once(self, notice: Notice) -> None:
        """For a notice that its source repeats in every message, so that it is not counted."""
        if notice.key not in self._seen:
            self.add(notice)

    def add_again(self, notice: Notice) -> None:
        """For news that is passed on each time that it comes."""
        self._new.append(notice)

    def warn(self, key: str, text: str) -> None:
        self.add(Notice(key, text))

    def take_new(self) -> list[Notice]:
        new = [self._new.popleft() for _ in range(len(self._new))]
        self.latest_warnings.extend(notice for notice in new if notice.warning)
        return [notice for notice in new if notice.text not in self.already_said]

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """The agent's one catch-all: a part that fails is reported, and the others go on."""
        try:
            yield
        except Exception as error:
            if part not in self._seen:
                sys.excepthook(type(error), error, error.__traceback__)
            self.warn(part, f"{part} failed, and training goes on: {error!r}")
