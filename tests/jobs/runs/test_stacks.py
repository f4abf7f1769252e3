"""The agent's looks at real processes, none of which may come to harm."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from greentrain.agent.ipc.protocol import Trainee
from greentrain.agent.stalls.looks import Looks
from tests.tools import wait_until

START = """
import ctypes, os, signal, sys, time
from greentrain.agent.ipc.stack_tap import StackTap
tap = StackTap()
def block():
    print(flush=True)
    os.read(0, 1)
def hold_the_gil():  # poll, unlike read, fails if any signal's handler runs on this thread
    wanted = (ctypes.c_int * 2)(0, 1)
    print(flush=True)
    assert ctypes.PyDLL(None).poll(wanted, 1, -1) == 1
def train(then=lambda: None):
    for step in range(2):
        tap.note_step()
        if step:
            then()
"""
NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
shell = InteractiveShell(user_ns=dict(globals()), config=Config(HistoryManager={"enabled": False}))
for cell in ("train()", "block()"):
    shell.run_cell(cell).raise_error()
"""
TAKES_THE_SIGNALS = """
for number in range(signal.SIGRTMIN, signal.SIGRTMAX):
    signal.signal(number, lambda *_: os._exit(3))
while tap._handler:
    time.sleep(0.05)
train(hold_the_gil)
"""


@contextmanager
def blocked(program):
    """The process must go on unharmed afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", START + program], **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            os.kill(process.pid, signal.SIGCONT)
            process.stdin.write(b".")
    assert process.returncode == 0


def look(process, condition=lambda group: group.frames):
    looks = Looks(stall_after=6.0)

    def is_seen():
        looks.advance(time.monotonic(), [Trainee(0, process.pid, 2)], {})
        return looks.groups and condition(looks.groups[0])

    wait_until(is_seen, "the stack")
    return looks.groups[0]


@pytest.mark.parametrize(
    ("program", "place", "is_aside"),
    [
        ("train(block)", "loop", False),
        ("for epoch in range(1): train(); block()", "loop", False),
        ("train(); block()", "after", False),
        ("def save_model(): block()\ntrain(save_model)", "loop", True),
        ("def save_for_backward(): block()\ntrain(save_for_backward)", "loop", False),
        (NOTEBOOK, "prompt", False),
    ],
)
def test_a_stack_shows_whether_the_loop_is_over(program, place, is_aside, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    with blocked(program) as process:
        group = look(process, lambda group: group.frames and "in block" in group.frames[0])

    assert (group.place, group.is_aside) == (place, is_aside)


def test_a_call_that_holds_the_gil_is_seen_and_not_interrupted():
    with blocked("train(hold_the_gil)") as process:
        group = look(process, lambda group: group.condition == "holds the GIL")

    assert [frame.split()[-1] for frame in group.frames] == ["hold_the_gil", "train", "<module>"]


def test_a_signal_that_the_program_has_taken_is_never_delivered():
    with blocked(TAKES_THE_SIGNALS) as process:
        look(process, lambda group: group.condition == "does not answer")


def test_a_suspended_process_is_told_apart():
    with blocked("train(block)") as process:
        os.kill(process.pid, signal.SIGSTOP)
        look(process, lambda group: group.place == "suspended")


def test_a_save_that_writes_is_at_work():
    program = """
import select
def save():
    print(flush=True)
    with open(os.devnull, "wb", 0) as file:
        while not select.select([0], [], [], 0.01)[0]: file.write(bytes(1_000_000))
train(save)
"""
    with blocked(program) as process:
        look(process, lambda group: group.is_aside and group.moves)


def test_a_closed_tap_leaves_nothing_behind():
    program = """
import threading
tap.close()
tap._thread.join()
state = lambda: (os.listdir("/proc/self/fd"), threading.enumerate(), caught())
caught = lambda: [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
before = state()
(tap := StackTap()).close()
tap._thread.join()
assert state() == before
block()
"""
    with blocked(program):
        pass
