"""The agent's end of a process's `StackTap`. It never waits for that process."""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import re
import termios
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from greentrain.agent.ipc import stack_tap
from greentrain.core.formatting import printable

# A thread that waits for the GIL asks for it every 5 ms. So many wake-ups with the request still
# unread show that a C call holds it. faulthandler can crash on a stack that is changing.
_GIL_WAKE_UPS = 100
_GIVE_UP_SECONDS = 4.0  # after the patience
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_DUMPED_THREAD = re.compile(r"^(?:Current t|T)hread (0x[0-9a-f]+).*$", re.MULTILINE)
SUSPENDED = "is suspended"
Place = Literal["loop", "after", "prompt"]  # in the training loop, after it, or in a notebook


class Stacks(NamedTuple):
    """What one sample of a process has shown. The innermost frame comes first."""

    stack: tuple[str, ...] = ()  # of the training thread
    others: tuple[tuple[str, tuple[str, ...]], ...] = ()  # by the thread's name
    place: Place = "loop"
    condition: str = ""  # why the process did not answer


class _Tap(NamedTuple):
    answers: Path
    thread_id: int
    training_thread: int
    doorbell: int
    signal: int


class StackReader:
    """Owns one request to a process, and the newest answer."""

    def __init__(self, pid: int) -> None:
        self.stacks: Stacks | None = None
        self.is_mute = False  # no Python code can run in it
        self._pid, self._folder = pid, Path(f"/proc/{pid}")
        self._asked_at: float | None = None
        self._wake_ups = 0
        self._is_signalled = False

    def advance(self, now: float, asks: bool, patience_seconds: float) -> None:
        """Take in what has come. The signal is only for a process that is mute for so long."""
        try:
            if _status(self._folder)["State"][0] in "Tt":
                self.stacks, self.is_mute = Stacks(condition=SUSPENDED), True
                self._asked_at = None
            elif asks or self._asked_at is not None:
                tap = self._find_tap()
                if not (self._folder / "task" / str(tap.thread_id)).exists():
                    self.stacks = Stacks(place="after", condition="is exiting")
                    self._asked_at = None
                elif self._asked_at is None:
                    self._ask(tap, now)
                else:
                    self._collect(tap, now - self._asked_at - patience_seconds)
        except (OSError, LookupError, ValueError):
            self.stacks, self._asked_at = Stacks(condition="shows no stack"), None

    def effort(self) -> tuple[float, int]:
        """The CPU seconds that the training process has used, and the bytes that it has written."""
        with suppress(OSError, LookupError, ValueError):
            ticks = (self._folder / "stat").read_bytes().rpartition(b")")[2].split()[11:13]
            written = int(_status(self._folder, "io")["wchar"])
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), written
        return 0.0, 0

    def _find_tap(self) -> _Tap:
        """Anew each time. Its name shows that the pid is still that of the process that made it."""
        start = f"/memfd:{stack_tap.NAME} {self._pid} "
        for path in (self._folder / "fd").iterdir():
            with suppress(OSError):
                if (name := str(path.readlink())).startswith(start):
                    return _Tap(path, *map(int, name.removeprefix(start).split()[:4]))
        raise LookupError

    def _ask(self, tap: _Tap, now: float) -> None:
        os.truncate(tap.answers, 0)
        self._asked_at, self._is_signalled = now, False
        self._wake_ups = int(self._thread(tap).get("voluntary_ctxt_switches", 0))
        with self._open_doorbell(tap) as pipe:
            pipe.write(stack_tap.ASK)

    def _open_doorbell(self, tap: _Tap) -> BinaryIO:
        if not (doorbell := self._folder / "fd" / str(tap.doorbell)).is_fifo():
            raise LookupError
        return os.fdopen(os.open(doorbell, os.O_WRONLY | os.O_NONBLOCK), "wb", 0)

    def _collect(self, tap: _Tap, overdue_seconds: float) -> None:
        text = os.fsdecode(tap.answers.read_bytes())
        if text.endswith("}\n"):
            self.stacks, self._asked_at, self.is_mute = _from_answer(text), None, False
        elif self._is_signalled and text:
            self.stacks = _from_dump(text, tap.training_thread)
        elif overdue_seconds >= 0 and not self._is_signalled and self._may_signal(tap):
            self._is_signalled = self.is_mute = True
            # From glibc 2.30. Unlike kill, it reaches no other thread, and no program run by exec.
            if send := getattr(ctypes.CDLL(None), "tgkill", None):
                send(self._pid, tap.thread_id, tap.signal)
        elif overdue_seconds > _GIVE_UP_SECONDS:
            self.stacks, self.is_mute = Stacks(condition="does not answer"), True

    def _may_signal(self, tap: _Tap) -> bool:
        status = self._thread(tap)
        wake_ups = int(status.get("voluntary_ctxt_switches", 0)) - self._wake_ups
        handled = int(status["SigCgt"], 16) & ~int(status["SigBlk"], 16)
        if wake_ups < _GIL_WAKE_UPS or not (tap.signal and handled >> tap.signal - 1 & 1):
            return False
        with self._open_doorbell(tap) as pipe:
            return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))

    def _thread(self, tap: _Tap) -> dict[str, str]:
        return _status(self._folder / "task" / str(tap.thread_id))


def _status(folder: Path, name: str = "status") -> dict[str, str]:
    lines = os.fsdecode((folder / name).read_bytes()).splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _from_answer(text: str) -> Stacks:
    answer = json.loads(text.splitlines()[-1])
    others = tuple(
        (printable(name), tuple(map(printable, lines))) for name, lines in answer["others"]
    )
    return Stacks(tuple(map(printable, answer["stack"])), others, answer["place"])


def _from_dump(text: str, training_thread: int) -> Stacks:
    """From faulthandler's text."""
    parts = _DUMPED_THREAD.split(text)[1:]
    threads = {
        int(ident, 16): tuple(
            "{}:{} in {}".format(*frame) for frame in _DUMPED_FRAME.findall(lines)
        )
        for ident, lines in zip(parts[::2], parts[1::2], strict=True)
    }
    stack = threads.pop(training_thread, ())
    others = tuple((hex(ident), lines) for ident, lines in threads.items())
    return Stacks(stack, others, condition="holds the GIL")
