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
import fcntl
import gc
import json
import os
import select
import signal
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType

NAME = "greentrain-stacks"
ASK, _LEAVE = b"?", b"."
_NOTE_SECONDS = 0.1
_SIGNAL_CHECK_MILLISECONDS = 2000
_MOST_FRAMES = 200
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NEVER_GO_ON = (
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST", "RAISE_",
    "RERAISE",
)  # fmt: skip
_MFD_CLOEXEC = 1
Place = tuple[CodeType, int]  # and the offset of an instruction in it


class StackTap:
    """Owns the answering thread and the signal. Make it, and call `note_step`, where steps end."""

    def __init__(self) -> None:
        self._pid, self._training_thread = os.getpid(), threading.get_ident()
        self._step_places: list[Place] = []
        self._next_note = 0.0
        self._files: dict[int, os.stat_result] = {}  # by descriptor
        os.stat("/proc/self/fd")  # noqa: PTH116 (no agent could ask without it)
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise RuntimeError("Without the GIL, reading another thread's frames can crash.")
        self._signal, self._handler = _spare_signal(), None
        self._thread = threading.Thread(target=self._serve, name=NAME, daemon=True)
        try:
            self._requests, self._doorbell = map(self._keep, os.pipe())
            self._thread.start()
            facts = (self._pid, self._thread.native_id, self._training_thread, self._doorbell)
            name = " ".join(map(str, (NAME, *facts, self._signal)))
            self._answers = self._keep(_file_in_memory(name))
            if self._signal:
                faulthandler.register(self._signal, self._answers, all_threads=True)
                self._handler = _handler_of(self._signal)
        except BaseException:
            self.close()
            raise
        atexit.register(self._leave_at_exit)

    def note_step(self) -> None:
        """Remember from where steps are taken, to tell later whether that loop has been left."""
        if (now := time.monotonic()) >= self._next_note:
            self._next_note, self._training_thread = now + _NOTE_SECONDS, threading.get_ident()
            self._step_places = _places(sys._getframe(1))

    def close(self) -> None:
        atexit.unregister(self._leave_at_exit)
        if os.getpid() != self._pid:
            return
        if not self._thread.is_alive():
            self._close_files()
        elif self._owns(self._doorbell):
            with suppress(OSError):  # the thread may have left by itself just now
                os.write(self._doorbell, _LEAVE)
            if self._thread is not threading.current_thread():  # a collection may end a run there
                self._thread.join(1.0)

    def _leave_at_exit(self) -> None:
        """The file stays open without its thread, which tells the agent that no step will come."""
        self._files.pop(self._answers, None)
        self.close()

    def _keep(self, descriptor: int) -> int:
        self._files[descriptor] = os.fstat(descriptor)
        return descriptor

    def _owns(self, descriptor: int) -> bool:
        """A program may close all descriptors, and then get the same numbers for its own files."""
        with suppress(OSError, KeyError):
            return os.path.samestat(os.fstat(descriptor), self._files[descriptor])
        return False

    def _close_files(self) -> None:
        for descriptor in filter(self._owns, list(self._files)):
            del self._files[descriptor]
            os.close(descriptor)

    def _serve(self) -> None:
        # A signal that the program has blocked must wait for it, and not land here instead.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {self._signal})
        requests = select.poll()
        requests.register(self._requests, select.POLLIN)
        with suppress(Exception):
            while True:
                is_asked = requests.poll(_SIGNAL_CHECK_MILLISECONDS)
                if self._handler and _handler_of(self._signal) != self._handler:
                    self._give_up_signal()
                if not all(map(self._owns, list(self._files))):
                    break
                if is_asked:
                    if set(os.read(self._requests, 4096)) != set(ASK):
                        break
                    os.write(self._answers, self._answer())
        with suppress(Exception):
            if self._handler:
                self._give_up_signal()
                faulthandler.unregister(self._signal)
            self._close_files()

    def _give_up_signal(self) -> None:
        """From here on, a signal that is sent to this thread reaches no handler."""
        self._handler = None
        signal.pthread_sigmask(signal.SIG_BLOCK, [self._signal])

    def _answer(self) -> bytes:
        frames = _current_frames()
        del frames[threading.get_ident()]
        training = frames.pop(self._training_thread, None)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        loops = [(code, _loop_around(code, offset)) for code, offset in self._step_places]
        loops = [(code, offsets) for code, offsets in loops if offsets]
        in_loop = any(
            code is looping and offset in offsets
            for code, offset in _places(training)
            for looping, offsets in loops
        )
        has_prompt = hasattr(sys, "ps1")  # also in a notebook
        place = "loop" if in_loop else "prompt" if has_prompt else "after" if loops else "loop"
        others = [(names.get(ident, hex(ident)), _lines(frame)) for ident, frame in frames.items()]
        answer = {"place": place, "stack": _lines(training), "others": others}
        return b"\n" + json.dumps(answer).encode() + b"\n"


def _file_in_memory(name: str) -> int:
    """Through the C library, since many builds of conda's Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC)
    # The agent empties the file before it asks, so every write must go to its end.
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def _current_frames() -> dict[int, FrameType]:
    """Early releases of Python 3.11 can deadlock if a collection begins inside this call."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()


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


@lru_cache(_MOST_FRAMES)
def _loop_around(code: CodeType, step: int) -> set[int]:
    """The offsets in the loops around the offset `step`: those from which it is reached again.

    A backward jump alone does not show a loop. From Python 3.12, one also ends each `except`.
    """
    instructions = list(dis.get_instructions(code))
    ends = [one.offset for one in instructions[1:]] + [len(code.co_code)]
    onward: dict[int, list[int]] = defaultdict(list)
    for one, end in zip(instructions, ends, strict=True):
        for offset in range(one.offset, end - 2, 2):  # a frame may stand in a call's inline cache
            onward[offset].append(offset + 2)
        onward[end - 2] += [end] * (not one.opname.startswith(_NEVER_GO_ON))
        onward[end - 2] += [one.argval] * (one.opcode in _JUMPS)
    backward: dict[int, list[int]] = defaultdict(list)
    for offset, targets in onward.items():
        for target in targets:
            backward[target].append(offset)
    before = _reached(backward, step)
    start = min(before & _reached(onward, step), default=len(code.co_code))
    return {offset for offset in before if offset >= start}


def _reached(edges: dict[int, list[int]], origin: int) -> set[int]:
    reached, pending = set(), list(edges[origin])
    while pending:
        if (offset := pending.pop()) not in reached:
            reached.add(offset)
            pending += edges[offset]
    return reached


def _lines(frame: FrameType | None) -> list[str]:
    """The innermost first. It reads no source file, since the disk may be what hangs."""
    lines: list[str] = []
    while frame and len(lines) < _MOST_FRAMES:
        lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return lines
