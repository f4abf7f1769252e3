"""Whether this process is in a container. When one ends, all that runs in it is killed at once."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's fixed inode for it
_MARKS = ("/.dockerenv", "/run/.containerenv")
_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container")


def namespaces() -> list[int]:
    """Equal for the processes of one container, and for no others. Empty without /proc."""
    with suppress(OSError):
        return [Path("/proc/self/ns", kind).stat().st_ino for kind in ("pid", "mnt")]
    return []


def in_pid_namespace() -> bool:
    """Also true where /proc is hidden, so that nobody can tell."""
    return sys.platform == "linux" and namespaces()[:1] != [_HOST_PID_NAMESPACE]


def in_container() -> bool:
    # A container can share the host's pids. Its marker files are no proof, since a virtual machine
    # made from an image has them too, so its root must also differ from that of process 1.
    marked = any(map(os.path.exists, _MARKS)) or any(map(os.environ.get, _VARIABLES))
    return in_pid_namespace() or (marked and _root_mount("self") != _root_mount("1"))


def _root_mount(process: str) -> list[list[bytes]]:
    """The device and folder that a process sees as /."""
    with suppress(OSError):
        mounts = map(bytes.split, Path("/proc", process, "mountinfo").read_bytes().splitlines())
        return [mount[2:4] for mount in mounts if mount[4] == b"/"]
    return []
