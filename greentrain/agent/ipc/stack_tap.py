"""Lets the agent ask a training process for its Python stacks, without ptrace.

A thread waits on a pipe, and answers into a file in memory whose name says how to ask. If a C call
keeps the GIL from that thread, the agent sends a spare real-time signal to it alone, on which
faulthandler writes the stacks. So no system call of the program is ever interrupted.

`greentrain run` loads this file into its command by path, so it imports only the standard library.
"""

from __future__ import annotations

import atexit
import ctypes
import dis
import faulthandler
import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from types import CodeType, FrameType

NAME = "greentrain-stacks"
ASK, _LEAVE = b"?", b"."
_NOTE_SECONDS = 0.1
_SIGNAL_CHECK_MILLISECONDS = 2000
_MOST_FRAMES = 200
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
Place = tuple[CodeType, int]  # and the offset of an instruction in it


class StackTap:
    """Owns the answering thread and the signal. Make it, and call `note_step`, where steps end."""

    def __init__(self) -> None:
        self._pid, self._training_thread = os.getpid(), threading.get_ident()
        self._step_places: list[Place] = []
        self._next_note = 0.0
        os.stat("/proc/self/fd")  # noqa: PTH116 (no agent could ask without it)
        self._requests, self._doorbell = os.pipe()
        self._signal, self._handler = _spare_signal(), None
        self._thread = threading.Thread(target=self._serve, name=NAME, daemon=True)
        self._thread.start()
        facts = (self._pid, self._thread.native_id, self._training_thread, self._doorbell)
        self._answers = os.memfd_create(" ".join(map(str, (NAME, *facts, self._signal))))
        # The agent empties the file before it asks, so every write must go to its end.
        appending = os.open(f"/proc/self/fd/{self._answers}", os.O_WRONLY | os.O_APPEND)
        os.close(self._answers)
        self._answers = appending
        if self._signal:
            faulthandler.register(self._signal, self._answers, all_threads=True)
            self._handler = _handler_of(self._signal)
        atexit.register(self.close)

    def note_step(self) -> None:
        """Remember from where steps are taken, to tell later whether that loop has been left."""
        if (now := time.monotonic()) >= self._next_note:
            self._next_note, self._training_thread = now + _NOTE_SECONDS, threading.get_ident()
            self._step_places = _places(sys._getframe(1))

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() != self._pid or not self._thread.is_alive():
            return
        os.write(self._doorbell, _LEAVE)
        if self._thread is not threading.current_thread():  # a collection may end a run anywhere
            self._thread.join(1.0)

    def _serve(self) -> None:
        requests = select.poll()
        requests.register(self._requests, select.POLLIN)
        with suppress(Exception):  # the program may close descriptors that are not its own
            while True:
                is_asked = requests.poll(_SIGNAL_CHECK_MILLISECONDS)
                if self._handler and _handler_of(self._signal) != self._handler:
                    self._give_up_signal()
                if is_asked:
                    if set(os.read(self._requests, 4096)) != set(ASK):
                        break
                    os.write(self._answers, self._answer())
            if self._handler:
                self._give_up_signal()
                faulthandler.unregister(self._signal)
            for descriptor in (self._answers, self._requests, self._doorbell):
                os.close(descriptor)

    def _give_up_signal(self) -> None:
        """From here on, a signal that is sent to this thread reaches no handler."""
        self._handler = None
        signal.pthread_sigmask(signal.SIG_BLOCK, [self._signal])

    def _answer(self) -> bytes:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        training = frames.pop(self._training_thread, None)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        loops, places = _loops_around(self._step_places), _places(training)
        in_loop = any(
            code is looping and start <= offset <= end
            for code, offset in places
            for looping, start, end in loops
        )
        has_prompt = hasattr(sys, "ps1")  # also in a notebook
        place = "loop" if in_loop else "prompt" if has_prompt else "after" if loops else "loop"
        others = [(names.get(ident, hex(ident)), _lines(frame)) for ident, frame in frames.items()]
        answer = {"place": place, "stack": _lines(training), "others": others}
        return b"\n" + json.dumps(answer).encode() + b"\n"


def _handler_of(number: int) -> int | None:
    """The address of a signal's handler, whoever has set it. None if it has the default one."""
    get_signal = ctypes.pythonapi["PyOS_getsig"]
    get_signal.restype = ctypes.c_void_p
    address: int | None = get_signal(number)
    return address


def _spare_signal() -> int:
    """0 if there is none. Libraries take real-time signals from either end of their range."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with suppress(AttributeError):  # a program that embeds Python may hide its functions
        middle = range(signal.SIGRTMAX - 8, signal.SIGRTMIN + 16, -1)
        return next((n for n in middle if n not in blocked and _handler_of(n) is None), 0)
    return 0


def _places(frame: FrameType | None) -> list[Place]:
    """Up to the script or the cell, and so without the loop in which a notebook runs its cells."""
    places = []
    while frame:
        places.append((frame.f_code, frame.f_lasti))
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return places


def _loops_around(places: list[Place]) -> list[tuple[CodeType, int, int]]:
    """A loop reaches from the target of a backward jump to that jump."""
    return [
        (code, jump.argval, jump.offset)
        for code, offset in places
        for jump in dis.get_instructions(code)
        if jump.opcode in _JUMPS and jump.argval <= offset <= jump.offset
    ]


def _lines(frame: FrameType | None) -> list[str]:
    """The innermost first. It reads no source file, since the disk may be what hangs."""
    lines: list[str] = []
    while frame and len(lines) < _MOST_FRAMES:
        lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return lines
