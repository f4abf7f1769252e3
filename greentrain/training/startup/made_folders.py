"""The folders that a start makes, so that one which is refused can take them away again."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


class MadeFolders(set[Path]):
    def make(self, folder: Path) -> bool:
        """With its parents. False if it was there, or another process has made it first."""
        for path in reversed((folder, *folder.parents)):
            if not path.exists():
                with suppress(FileExistsError, FileNotFoundError):
                    path.mkdir()
                    self.add(path)
        folder.mkdir(parents=True, exist_ok=True)  # to raise if a file is in the way
        return folder in self

    def remove_empty(self) -> None:
        """One that has gone is forgotten, since another job may make it anew."""
        for folder in sorted(self, reverse=True):
            with suppress(OSError):
                folder.rmdir()
                self.remove(folder)
