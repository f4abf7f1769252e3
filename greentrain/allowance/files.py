"""The calls that an allowance makes to the file system, among files that anyone may have left."""

from __future__ import annotations

import grp
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from zlib import crc32

import msgspec

from greentrain.core.formatting import printable
from greentrain.core.io.system_text import from_json, to_json
from greentrain.core.io.untrusted_files import DamagedFile, read_untrusted
from greentrain.core.processes import login_name

T = TypeVar("T")
_TRAILER_LENGTH = len(b"\n00000000\n")


def unique_name() -> str:
    return os.urandom(8).hex()


def encode(record: object) -> bytes:
    return _with_checksum(to_json(record))


def _with_checksum(body: bytes) -> bytes:
    return b"%s\n%08x\n" % (body, crc32(body))


def decode(content: bytes, kind: type[T]) -> T:
    body = content[:-_TRAILER_LENGTH]
    if _with_checksum(body) != content:
        raise DamagedFile("is damaged")
    try:
        record: T = from_json(body, kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise DamagedFile("holds no valid record") from None
    return record


def read(path: Path, max_bytes: int) -> bytes:
    """Raises DamagedFile for a fault of the file, and OSError for one of the way to it."""
    return read_untrusted(path, max_bytes).content


def write_new(path: Path, content: bytes, like: os.stat_result) -> None:
    """Whoever may read the folder `like` may read the file, whatever the umask."""
    with path.open("xb") as file:
        _share(file.fileno(), like.st_gid, like.st_mode & 0o044 | 0o600)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def make_folder(path: Path, gid: int, mode: int) -> None:
    with suppress(FileExistsError):  # NFS says so of a mkdir that worked, if it had to ask twice
        path.mkdir(0o700)
    handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _share(handle, gid, mode)
    finally:
        os.close(handle)


def _share(handle: int, gid: int, mode: int) -> None:
    """Not by name, which may be a link by now. Some file systems have no owners or modes."""
    with suppress(OSError):
        if os.fstat(handle).st_gid != gid:
            os.fchown(handle, -1, gid)
    with suppress(OSError):
        os.fchmod(handle, mode)


def names(folder: Path) -> list[str]:
    """They may be out of date. Listing also makes an NFS client check what it has cached."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        return os.listdir(handle)  # noqa: PTH208
    finally:
        os.close(handle)


def refresh(folder: Path) -> None:
    """A client that changes a folder hears from the server that its cache is out of date."""
    probe = folder / f".{unique_name()}"
    probe.touch()
    remove(probe)


def link(draft: Path, path: Path) -> None:
    """Raises FileExistsError if the name is taken, which on NFS may be by this very call."""
    os.link(draft, path)


def rename(draft: Path, path: Path) -> None:
    draft.rename(path)


def remove(path: Path) -> bool:
    """Whether it is gone."""
    try:
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path, ignore_errors=True)
            path.rmdir()
        else:
            path.unlink()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, RecursionError):
        return False
    return True


def owner(path: Path) -> str:
    with suppress(OSError):
        uid = path.lstat().st_uid
        return login_name(uid) or str(uid)
    return "unknown"


def described(path: Path) -> str:
    """The path and its owner, for a message."""
    return printable(f"{path} (of user {owner(path)})")


def group(path: Path) -> str:
    name = str(gid := path.stat().st_gid)
    with suppress(KeyError):
        name = grp.getgrgid(gid).gr_name
    return name
