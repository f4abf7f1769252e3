"""Telling whether a process is still there.

A pid alone names no process for long. It is used again, and at once in a restarted container, which
may get the same namespace number too. So a stored pid goes with its machine and its birth.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from greentrain.core.io.system_text import without_surrogates


@cache
def machine_id() -> str:
    """Equal for two living processes only if a pid means the same to both."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return os.uname().nodename


def login_name(uid: int) -> str | None:
    """None where the system does not know that user, as in many containers."""
    import pwd

    with suppress(KeyError):
        return without_surrogates(pwd.getpwuid(uid).pw_name) or None
    return None


def own_login_name() -> str:
    name = login_name(os.geteuid()) or os.environ.get("USER", "").strip()
    return name if name and name.isprintable() else f"user {os.geteuid()}"


def can_inspect() -> bool:
    """Whether processes can be looked up: /proc may be missing, or be another namespace's."""
    with suppress(OSError):
        return Path("/proc/self").readlink().name == str(os.getpid())
    return sys.platform != "linux"


def _status(pid: int) -> tuple[bool, float | None]:
    """Whether it is a zombie, and its birth, as far as the system tells."""
    if sys.platform != "linux":
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return process.status() == psutil.STATUS_ZOMBIE, process.create_time()
    with suppress(OSError, IndexError):
        if can_inspect():
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return fields[0] == b"Z", float(fields[19])  # ticks since boot, which no clock moves
    return False, None


def birth(pid: int) -> float | None:
    """When a process began. It is only good for comparing."""
    return _status(pid)[1]


def is_running(pid: int, born: float | None = None) -> bool:
    """Whether a process has this pid, and is not known to have another birth."""
    is_zombie, found = _status(pid)
    if pid <= 0 or is_zombie or (None not in (born, found) and born != found):
        return False
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


def still_runs(machine: str, pid: int, born: float | None) -> bool | None:
    """For a process that was written down. None if that cannot be told from here."""
    if machine != machine_id():
        return None
    if not is_running(pid, born):
        return False
    return True if born is not None and born == birth(pid) else None
