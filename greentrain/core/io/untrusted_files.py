"""Reading a file that another user wrote, and which may be a FIFO, a link or huge."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path
from typing import NamedTuple


class DamagedFile(ValueError):
    """The file is there, but is not what belongs there. The message says how, after its name."""


class UntrustedFile(NamedTuple):
    content: bytes
    uid: int  # of its owner


def read_untrusted(path: Path, max_bytes: int) -> UntrustedFile:
    """Raises DamagedFile for a fault of the file, and OSError for one of the way to it."""
    try:
        handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENXIO):
            raise
        is_plain = stat.S_ISREG(path.lstat().st_mode)
        raise DamagedFile("cannot be read" if is_plain else "is no plain file") from None
    try:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode):
            raise DamagedFile("is no plain file")
        if status.st_size > max_bytes:
            raise DamagedFile("is too large")
        with open(handle, "rb", closefd=False) as file:
            return UntrustedFile(file.read(status.st_size), status.st_uid)
    finally:
        os.close(handle)
