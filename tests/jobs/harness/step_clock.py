"""A monotonic clock for real ranks and agents, which only a training step moves.

A step may move it once every agent is asleep. So what the agents measure is the same however the
machine schedules them, and minutes of training take seconds. Outside `held`, it runs as usual.
"""

import ctypes
import math
import mmap
import os
import selectors
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

POLL_SECONDS = 0.001
# A held clock still creeps, since the lead takes two reports of one instant for the same report.
CREEP = 0.001
MOST_NODES = 4
LONGEST_MOVE_SECONDS = 5.0
real_monotonic = time.monotonic


class Shared(ctypes.Structure):
    _fields_ = (
        ("held_at", ctypes.c_double),  # less the creep; 0 while it runs
        ("offset", ctypes.c_double),
        ("moving_until", ctypes.c_double),  # in real time, since the mover may be killed
        ("asleep_until", ctypes.c_double * MOST_NODES),  # of each node's agent
    )


def other_threads_work():
    own = str(threading.get_native_id())
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            if task.name != own and (task / "stat").read_text().rpartition(") ")[2][0] in "RD":
                return True
    return False


class StepClock:
    def __init__(self, path):
        """Becomes this process's clock, so make it before importing greentrain's parts."""
        with Path(path).open("r+b") as file:
            self._shared = Shared.from_buffer(mmap.mmap(file.fileno(), 0))
        self._is_agent = False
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
        while self._is_agent and real_monotonic() < self._shared.moving_until:
            time.sleep(POLL_SECONDS / 10)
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
        shared = self._shared
        while True:
            # Said before the look, so that an agent that a message wakes just now waits.
            shared.moving_until = real_monotonic() + LONGEST_MOVE_SECONDS
            if min(shared.asleep_until[:nodes]) > self.now():
                break
            shared.moving_until = 0.0
            time.sleep(POLL_SECONDS)
        yield
        shared.held_at += seconds
        shared.moving_until = 0.0

    def govern_sleep(self):
        """For the agent of node n0, n1 and so on, which sleeps in `select`."""
        node = int(os.environ["GREENTRAIN_NODE_NAME"].removeprefix("n"))
        real_select, self._is_agent = selectors.DefaultSelector.select, True
        real_wait, pauses = threading.Condition.wait, {}

        def wait(condition, timeout=None):
            """Other threads' pauses end by this clock too, or power would hardly be sampled."""
            own, until = (
                threading.get_ident(),
                math.inf if timeout is None else self.now() + timeout,
            )
            pauses[own] = condition, until
            try:
                return real_wait(condition, timeout) and self.now() < until
            finally:
                del pauses[own]

        def select(selector, timeout):
            until = self.now() + timeout
            for condition, end in list(pauses.values()):
                if end <= self.now():
                    with condition:
                        condition.notify_all()
            while self._shared.held_at and other_threads_work():  # one may be setting a cap
                time.sleep(POLL_SECONDS / 10)
            self._shared.asleep_until[node] = until
            while not (events := real_select(selector, POLL_SECONDS)) and self.now() < until:
                pass
            self._shared.asleep_until[node] = 0.0
            return events

        selectors.DefaultSelector.select, threading.Condition.wait = select, wait
