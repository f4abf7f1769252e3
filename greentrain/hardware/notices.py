"""Collects notices for the user from any thread. Each key is told once."""

from __future__ import annotations

import threading

from greentrain.hardware.interface import HardwareNotice


class NoticeQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._waiting: list[HardwareNotice] = []

    def add(self, key: str, text: str, *, warning: bool = True, detail: str = "") -> None:
        with self._lock:
            if key not in self._seen:
                self._seen.add(key)
                self._waiting.append(HardwareNotice(key, text, warning, detail))

    def take(self) -> list[HardwareNotice]:
        with self._lock:
            taken, self._waiting = self._waiting, []
        return taken
