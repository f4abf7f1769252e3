"""The wrapped command: its signals and its exit code."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from greentrain.errors import SettingError, did_you_mean
from greentrain.processes import is_running

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "tcsh", "csh"})


def parse_signal(text: str) -> signal.Signals:
    names = {number.name.removeprefix("SIG"): number for number in signal.Signals}
    by_number = {str(int(number)): number for number in signal.Signals}
    word = text.strip().upper().removeprefix("SIG")
    if found := names.get(word) or by_number.get(word):
        return found
    raise SettingError(f"--stop-signal: {text!r} is not a signal.{did_you_mean(word, names)}")


def check_command(command: Sequence[str]) -> None:
    if shutil.which(command[0]) is None:
        hint = " For a script, put `python` before it." if command[0].endswith(".py") else ""
        raise SettingError(f"{command[0]!r} was not found, or is not executable.{hint}")


class Child:
    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        try:
            # Launchers such as mpirun hand their ranks open descriptors, which must pass through.
            self._process = subprocess.Popen(command, env=environ, close_fds=False)
        except OSError as error:
            raise SettingError(f"cannot run {command[0]!r}: {error.strerror}") from None
        self.told_to_end = False  # by whoever started the wrapper
        self._signalled: list[psutil.Process] = []
        for name in _PASSED_ON:
            if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
                signal.signal(getattr(signal, name), self._pass_on)

    def exit_code(self) -> int | None:
        """None while it runs, or while a program that its shell left behind still checkpoints."""
        code = self._process.poll()
        if code is None or any(p.is_running() and is_running(p.pid) for p in self._signalled):
            return None
        return code if code >= 0 else 128 - code

    def wait(self) -> int:
        self._process.wait()
        while (code := self.exit_code()) is None:
            time.sleep(0.1)
        return code

    def ask_to_stop(self, number: int, workers: Sequence[int] | None) -> None:
        """Signal the command, or its `workers`. If none has stepped yet, any process may be one."""
        with suppress(psutil.Error):
            top = psutil.Process(self._process.pid)
            family = (top, *top.children(recursive=True))
            if workers is None:
                self._signalled = _through_shells(top)
            else:
                self._signalled = [p for p in family if p.pid in workers] or list(family)
        for process in self._signalled:
            with suppress(psutil.Error):
                process.send_signal(number)

    def kill(self) -> None:
        with suppress(psutil.Error):
            if self._process.poll() is None:
                self._signalled.append(psutil.Process(self._process.pid))
        for process in set(self._signalled):
            with suppress(psutil.Error):
                for member in (*process.children(recursive=True), process):
                    with suppress(psutil.Error):
                        member.kill()

    def _pass_on(self, number: int, _: object) -> None:
        self.told_to_end |= number not in (signal.SIGUSR1, signal.SIGUSR2)
        if number not in _FROM_THE_KEYBOARD or not _owns_the_terminal():
            self._process.send_signal(number)


def _through_shells(process: psutil.Process) -> list[psutil.Process]:
    """A shell does not pass signals on, so the programs that it runs are included."""
    with suppress(psutil.Error):
        if os.path.basename(process.exe()) in _SHELLS:  # noqa: PTH119
            return [process, *(p for child in process.children() for p in _through_shells(child))]
    return [process]


def _owns_the_terminal() -> bool:
    """If so, the terminal has already sent the keyboard's signal to the command too."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
