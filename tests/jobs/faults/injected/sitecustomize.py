"""Faults of a node's clock and disk. Each lasts while a file of its name is in the node's folder.

Agents load this at their start, and ranks after their fork, so it hits every thread of both.
"""

import errno
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

NODE = Path(os.environ["FAULT_NODE"])
RUN_DIR = os.environ["FAULT_RUN_DIR"]
wall_clock = time.time


def stepped_clock():
    with suppress(FileNotFoundError):
        return wall_clock() + float((NODE / "clock-step").readlink().name)
    return wall_clock()


def disk(event, arguments):
    if event not in ("open", "os.rename", "os.remove", "os.mkdir", "os.scandir", "os.listdir"):
        return
    if not str(arguments[0]).startswith(RUN_DIR):
        return
    while (NODE / "disk-stalled").exists():
        (NODE / "disk-waited-for").touch()
        time.sleep(0.05)
    writes = arguments[2] & os.O_ACCMODE if event == "open" else not event.endswith("dir")
    if writes and (NODE / "disk-read-only").exists():
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))


def forbidden(event, arguments):
    """Notes any use of the network from Python, and anything that is unpickled."""
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"):
        is_forbidden = arguments[0].family != socket.AF_UNIX
    else:
        is_forbidden = event.startswith(("socket.getaddr", "socket.gethostby", "pickle."))
    if is_forbidden:
        (NODE / f"forbidden-{event}").touch()


time.time = stepped_clock
sys.addaudithook(forbidden)
sys.addaudithook(disk)
