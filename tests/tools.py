"""Helpers that tests of every part share."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def _missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"this test needs {what}")
    pytest.skip(f"this test needs {what}", allow_module_level=True)


def need_program(name):
    """The program's path. Without it, the test is skipped on a laptop and fails in CI."""
    return shutil.which(name) or _missing(name)


def need_package(name):
    if find_spec(name) is None:
        _missing(name)


def need_root():
    """Namespaces and Slurm's daemons need it."""
    if os.geteuid() != 0:
        _missing("root's rights")


def free_port():
    """One that stays free: below those the kernel hands out, and claimed among test processes."""
    for port in range(10_000, 29_000):
        with socket.socket(socket.AF_UNIX) as claim, socket.socket() as probe, suppress(OSError):
            claim.bind(f"\0greentrain-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            claim.detach()  # it is held until this process ends
            return port
    raise OSError("no port is free")


def wait_until(condition, what, seconds=60):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def greentrain(*arguments, env=None):
    """Run the command line in a process of its own."""
    return subprocess.run(
        [sys.executable, "-m", "greentrain", *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        check=False,
    )
