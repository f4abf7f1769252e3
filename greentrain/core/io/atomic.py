"""Writing a file so that a reader sees the old one or the new one, and never a part."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

STALE_TURN_SECONDS = 10.0
_LOOK_SECONDS = 0.02


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Without a `mode`, a file that is replaced keeps its permissions."""
    draft = path.with_name(f".{path.name[:200]}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            with suppress(OSError):  # not by name: in a shared folder, that may be a link by now
                os.fchmod(file.fileno(), mode or path.stat().st_mode & 0o777)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def update_atomically(path: Path, change: Callable[[bytes], bytes]) -> None:
    """Replace the file's content by `change` of it, in turn with writers on any node.

    Shared file systems may have no working locks, so the lock is a folder, taken by renaming. It
    holds the writer's draft, and moving the draft into place frees it. If a stale lock is broken,
    the draft goes with it, so that its writer cannot overwrite newer content and starts again.
    """
    turn = path.with_name(f".{path.name[:200]}.turn")
    while True:
        draft = _take_turn(turn)
        try:
            with draft.open("r+b") as file:
                before = _content(path)
                file.write(change(before))
                with suppress(OSError):
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            if _content(path) == before:  # other programs append without taking turns
                draft.replace(path)
                return
        except FileNotFoundError:
            pass
        finally:
            with suppress(OSError):
                draft.unlink()
            with suppress(OSError):
                turn.rmdir()  # which fails if it is another's by now


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _take_turn(turn: Path) -> Path:
    name = os.urandom(8).hex()
    mine = turn.with_suffix(f".{name}")
    mine.mkdir()
    try:
        with suppress(OSError):  # so that another user can end the turn of a killed writer
            mine.chmod(turn.parent.stat().st_mode & 0o2777 | 0o700)
        (mine / name).touch()
        first_seen: dict[Path, float] = {}  # by this clock, since the server's may differ
        while not _moved_onto(mine, turn):
            time.sleep(_LOOK_SECONDS)
            with suppress(FileNotFoundError):
                for draft in turn.iterdir():
                    now = time.monotonic()
                    if now - first_seen.setdefault(draft, now) > STALE_TURN_SECONDS:
                        draft.unlink()
    finally:
        with suppress(OSError):
            (mine / name).unlink(missing_ok=True)
            mine.rmdir()
    return turn / name


def _moved_onto(folder: Path, target: Path) -> bool:
    """It works only if `target` is absent or empty."""
    try:
        folder.rename(target)
    except FileNotFoundError:
        pass  # NFS says so of a rename that worked, if it had to ask twice
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True
