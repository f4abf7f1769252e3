"""A monotonic clock for real ranks and agents, which only a training step moves.

A step may move it once every agent is asleep. So what the agents measure is the same however the
machine schedules them, and minutes of training take seconds. Outside `held`, it runs as usual.
"""

import ctypes
import mmap
import os
import selectors
import threading
import time
from contextlib import contextmanager
from pathlib import Path

POLL_SECONDS = 0.001
# A held clock still creeps, since the lead takes two reports of one instant for the same report.
CREEP = 0.001
MOST_NODES = 4
real_monotonic = time.monotonic


class Shared(ctypes.Structure):
    _fields_ = (
        ("held_at", ctypes.c_double),  # less the creep; 0 while it runs
        ("offset", ctypes.c_double),
        ("asleep_until", ctypes.c_double * MOST_NODES),  # of each node's agent
    )


class StepClock:
    def __init__(self, path):
        """Becomes this process's clock, so make it before importing greentrain's parts."""
        with Path(path).open("r+b") as file:
            self._shared = Shared.from_buffer(mmap.mmap(file.fileno(), 0))
        time.monotonic = threading._time = self.now

    @classmethod
    def create(cls, folder):
        """Agents that this process and its children start will have it too."""
        path, site = folder / "clock", folder / "site"
        path.write_bytes(bytes(ctypes.sizeof(Shared)))
        site.mkdir()
        (site / "sitecustomize.py").write_text(
            f"from {__name__} import StepClock\nStepClock({str(path)!r}).govern_sleep()\n"
        )
        os.environ["PYTHONPATH"] = os.pathsep.join((str(site), os.environ["PYTHONPATH"]))
        return cls(path)

    def now(self):
        held_at, real = self._shared.held_at, real_monotonic()
        return held_at + CREEP * real if held_at else real + self._shared.offset

    @contextmanager
    def held(self):
        self._shared.held_at = self.now() - CREEP * real_monotonic()
        try:
            yield
        finally:
            self._shared.offset = self.now() - real_monotonic()
            self._shared.held_at = 0.0

    @contextmanager
    def moving(self, seconds, nodes):
        """No agent takes a sample between what is done inside and the move."""
        while min(self._shared.asleep_until[:nodes]) <= self.now():
            time.sleep(POLL_SECONDS)
        yield
        self._shared.held_at += seconds

    def govern_sleep(self):
        """For the agent of node n0, n1 and so on, which sleeps in `select`."""
        node = int(os.environ["GREENTRAIN_NODE_NAME"].removeprefix("n"))
        real_select = selectors.DefaultSelector.select

        def select(selector, timeout):
            until = self._shared.asleep_until[node] = self.now() + timeout
            while not (events := real_select(selector, POLL_SECONDS)) and self.now() < until:
                pass
            self._shared.asleep_until[node] = 0.0
            return events

        selectors.DefaultSelector.select = select
