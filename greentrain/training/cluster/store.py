"""The key-value store through which ranks agree: torch's, or a dictionary for a lone process."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Store(Protocol):
    """The part of `torch.distributed.Store` that greentrain uses."""

    def set(self, key: str, value: str, /) -> None: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def delete_key(self, key: str, /) -> bool: ...


class LocalStore:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def set(self, key: str, value: str, /) -> None:
        self._values[key] = value

    def add(self, key: str, amount: int, /) -> int:
        total = int(self._values.get(key, 0)) + amount
        self._values[key] = str(total)
        return total

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes:
        if self._values.get(key, "") == expected:
            self._values[key] = desired
        return self._values.get(key, expected).encode()

    def multi_get(self, keys: list[str], /) -> list[bytes]:
        return [self._values[key].encode() for key in keys]

    def delete_key(self, key: str, /) -> bool:
        return self._values.pop(key, None) is not None


class Board:
    """The keys of a store under one prefix. No call waits for a key, as torch's `get` would."""

    def __init__(self, store: Store, prefix: str = "greentrain/") -> None:
        self._store = store
        self._prefix = prefix

    def section(self, name: str) -> Board:
        return Board(self._store, f"{self._prefix}{name}/")

    def post(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value.decode())

    def peek(self, key: str) -> bytes | None:
        # For a missing key, compare_set creates nothing and answers with what was expected.
        value = self._store.compare_set(self._prefix + key, "?", "?")
        return None if value == b"?" else value

    def post_once(self, key: str, proposal: bytes) -> bytes:
        """Set `key` unless some rank already has. Returns the value that it then holds."""
        return self._store.compare_set(self._prefix + key, "", proposal.decode())

    def count(self, key: str, amount: int = 0) -> int:
        return self._store.add(self._prefix + key, amount)

    def raise_to(self, key: str, count: int) -> int:
        """The highest of all counts that were given for `key`."""
        known = self.post_once(key, b"%d" % count).decode()
        while int(known) < count:
            known = self._store.compare_set(self._prefix + key, known, str(count)).decode()
        return int(known)

    def read_posted(self, keys: list[str]) -> list[str]:
        """The values of keys that are known to exist."""
        values = self._store.multi_get([self._prefix + key for key in keys]) if keys else []
        return [value.decode() for value in values]

    def remove(self, key: str) -> None:
        self._store.delete_key(self._prefix + key)


def poll(attempt: Callable[[], T | None], ranks: int, seconds: float) -> T | None:
    """The first true value that `attempt` gives within `seconds`."""
    # The longest pause grows with the job, so that thousands of ranks do not swamp the store.
    pause, longest = 0.002, max(0.02, ranks * 2e-4)
    give_up = time.monotonic() + seconds
    while not (result := attempt()) and time.monotonic() < give_up:
        time.sleep(pause)
        pause = min(longest, pause * 1.5)
    return result
