"""A store in a shared folder, for nodes with no torch store between them. It takes no locks."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

_VISIBLE_WITHIN_SECONDS = 90.0  # NFS may hide a new file for as long as it caches a folder


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        missing = sum(not parent.exists() for parent in folder.parents)
        folder.mkdir(parents=True, exist_ok=True)
        if missing:  # for the last to close it, since a start that is refused must leave nothing
            (folder / f".made-{missing}").touch()
        self.add("opened", 1)

    def close(self) -> None:
        """The last to close it removes it. Until then, others may have a stop to hear of."""
        with suppress(OSError):
            if self.add("closed", 1) >= self.add("opened", 0):
                parents = self._folder.parents
                notes = {n for n in range(len(parents)) if (self._folder / f".made-{n}").exists()}
                shutil.rmtree(self._folder, ignore_errors=True)
                for parent in parents[: max(notes, default=0)]:
                    parent.rmdir()  # only while it is empty

    def set(self, key: str, value: str, /) -> None:
        self._draft(value).replace(self._path(key))

    def add(self, key: str, amount: int, /) -> int:
        """A count is a folder of numbered entries, and only one node can create each."""
        folder = self._path(key)
        folder.mkdir(exist_ok=True)
        total = sum(1 for _ in folder.iterdir())
        while amount > 0:
            total += 1
            with suppress(FileExistsError):
                (folder / str(total)).mkdir()
                amount -= 1
        return total

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes:
        """Only the two uses that greentrain has: to create a key once, and to look at one."""
        path = self._path(key)
        if expected:
            try:
                return path.read_bytes()
            except FileNotFoundError:
                return expected.encode()
        draft = self._draft(desired)
        with suppress(FileExistsError):
            os.link(draft, path)  # atomic, on NFS too
        draft.unlink()
        return self._read(path)

    def multi_get(self, keys: list[str], /) -> list[bytes]:
        return [self._read(self._path(key)) for key in keys]

    def delete_key(self, key: str, /) -> bool:
        self._path(key).unlink(missing_ok=True)
        return True

    def _path(self, key: str) -> Path:
        return self._folder / quote(key, safe="")

    def _draft(self, value: str) -> Path:
        draft = self._folder / f".draft-{os.urandom(6).hex()}"
        draft.write_text(value)
        return draft

    def _read(self, path: Path) -> bytes:
        """Another node may be replacing the file, or may have made it a moment ago."""
        give_up = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while True:
            try:
                return path.read_bytes()
            except OSError:
                if time.monotonic() > give_up or not self._folder.is_dir():
                    raise
                time.sleep(0.05)
