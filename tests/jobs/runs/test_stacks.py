"""The agent samples the stacks of real processes, none of which may come to harm."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from greentrain.agent.ipc.protocol import Trainee
from greentrain.agent.stalls.stack_sampler import StackSampler
from tests.tools import wait_until

START = """
import ctypes, os, signal, sys, threading, time
from greentrain.agent.ipc import stack_tap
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
HANDLES_ERRORS = """
def main(on_error, afterwards):
    with open(os.devnull):
        pass
    for step in range(2):
        try:
            tap.note_step()
            1 / step
        except ZeroDivisionError:
            on_error()
    afterwards()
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
    sampler = StackSampler(stall_after=6.0)

    def is_seen():
        sampler.advance(time.monotonic(), [Trainee(0, process.pid, 2)], {})
        return sampler.groups and condition(sampler.groups[0])

    wait_until(is_seen, "the stack")
    return sampler.groups[0]


@pytest.mark.parametrize(
    ("program", "place", "is_aside"),
    [
        ("train(block)", "loop", False),
        ("for epoch in range(1): train(); block()", "loop", False),
        ("train(); block()", "after", False),
        (HANDLES_ERRORS + "main(block, lambda: None)", "loop", False),
        (HANDLES_ERRORS + "main(lambda: None, block)", "after", False),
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


def test_a_thread_that_has_had_the_gil_is_not_signalled():
    """As when busy threads slow it down: their stacks may be changing under faulthandler."""
    program = """
def answer_slowly():
    while True:
        time.sleep(0.001)
tap._answer = answer_slowly
train(block)
os._exit(0)
"""
    with blocked(program) as process:
        assert look(process, lambda group: group.condition).condition == "does not answer"


def test_a_process_in_its_exit_handlers_has_left_the_loop():
    program = """
import atexit
tap.close()
tap._thread.join()
atexit.register(block)  # before the first step, as an experiment tracker does for its upload
tap = StackTap()
train()
"""
    with blocked(program) as process:
        look(process, lambda group: (group.place, group.condition) == ("after", "is exiting"))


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


LEAVES_NOTHING = """
tap.close()
tap._thread.join()
state = lambda: (os.listdir("/proc/self/fd"), threading.enumerate(), caught())
caught = lambda: [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
before = state()
del os.memfd_create  # as in many builds of conda's Python
(tap := StackTap()).close()
tap._thread.join()
assert state() == before
stack_tap._file_in_memory = None
try:
    StackTap()
except TypeError:
    while state() != before:
        time.sleep(0.01)
else:
    assert False
"""
COLLECTS_AT_ANY_TIME = """
import gc
for allocations in range(1, 20):
    gc.collect()
    gc.set_threshold(allocations)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    thread = threading.Thread(target=tap._answer)
    thread.start()
    thread.join()
assert gc.isenabled()
"""
REUSES_THE_DESCRIPTORS = """
with open("data", "wb") as file:
    file.write(bytes(9000))
for number in (numbers := list(tap._files)):
    os.dup2(os.open("data", os.O_RDWR), number)
tap.close()
tap._thread.join()
assert [os.read(number, 10_000) for number in numbers] == [bytes(9000)] * 3
"""
BLOCKS_A_SIGNAL = """
os.write(tap._doorbell, stack_tap.ASK)
while not os.fstat(tap._answers).st_size:
    time.sleep(0.01)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
assert signal.sigwait([signal.SIGTERM])
"""
FORKS_AND_EXECS = """
if not os.fork():
    sys.exit()  # with its exit handlers
assert os.wait()[1] == 0
os.write(tap._doorbell, stack_tap.ASK)
while not os.fstat(tap._answers).st_size:
    time.sleep(0.01)
os.execv("/bin/sh", ["sh", "-c", " && ".join(f"! test -e /dev/fd/{n}" for n in tap._files)])
"""
PROGRAMS = {
    "leaves nothing": LEAVES_NOTHING,
    "collects at any time": COLLECTS_AT_ANY_TIME,
    "reuses the descriptors": REUSES_THE_DESCRIPTORS,
    "blocks a signal": BLOCKS_A_SIGNAL,
    "forks and execs": FORKS_AND_EXECS,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_tap_does_no_harm(name):
    subprocess.run([sys.executable, "-c", START + PROGRAMS[name]], check=True, timeout=120)
