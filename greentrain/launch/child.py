"""The wrapped command: its signals and its exit code."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.processes import is_running

_PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_TORCHRUN = ("torchrun", "torch.distributed.run")
# These end by themselves with their input. Signalled, they would break the pipe of one that saves.
_FILTERS = frozenset({"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "tr", "ts", "gzip"})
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
    """Owns the command's process: it passes signals on, and finds the programs under it."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self.told_to_end = False  # by whoever started the wrapper
        self._signalled: list[psutil.Process] = []
        # A signal that ended us as the command starts would leave it running on its own.
        early: list[int] = []
        ignored = [number for number in _PASSED_ON if signal.getsignal(number) is signal.SIG_IGN]
        for number in set(_PASSED_ON).difference(ignored):  # the command inherits the ignored ones
            signal.signal(number, lambda heard, _: early.append(heard))
        try:
            # Launchers such as mpirun hand their ranks open descriptors, which must pass through.
            self._process = subprocess.Popen(command, env=environ, close_fds=False)
        except OSError as error:
            raise SettingError(f"cannot run {command[0]!r}: {error.strerror}") from None
        for number in _PASSED_ON:
            if number != signal.SIGHUP or number not in ignored:  # nohup
                signal.signal(number, self._pass_on)
        for heard in early:
            self._pass_on(heard, None)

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

    def programs(self, running: Collection[int] = ()) -> list[psutil.Process]:
        """What the command's shells run now; only those behind the pids `running`, if any is."""
        programs = [p for p in _through_shells(self._process.pid) if not _is_shell(p)]
        behind = [top for top in programs if any(p.pid in running for p in _family(top.pid))]
        return behind or programs

    def handles(self, number: int) -> bool:
        """Whether any of its processes catches a signal, or waits for it."""
        return any(_handles(process, number) for process in _family(self._process.pid))

    def ask_to_stop(
        self, number: int, workers: Collection[int] | None, spared: Collection[int] = ()
    ) -> None:
        """Signal the command, or its `workers`. If none has stepped yet, any process may be one."""
        if workers is None:
            chosen = _through_shells(self._process.pid)
        else:
            family = _family(self._process.pid)
            chosen = [p for p in family if p.pid in workers] or family
        self._signalled = chosen  # the spared are waited for too, since their shell will not
        for process in chosen:
            with suppress(psutil.Error):
                if process.pid not in spared and not _is_filter(process):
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
        if number in _FROM_THE_KEYBOARD and _owns_the_terminal():
            return
        top = _through_shells(self._process.pid)[:1]
        if top and _is_shell(top[0]) and not _handles(top[0], number):
            self.ask_to_stop(number, None)  # the shell would end, and leave its programs running
        else:
            self._process.send_signal(number)


def _through_shells(pid: int) -> list[psutil.Process]:
    """A shell does not pass signals on, so the programs that it runs are included."""
    found = []
    with suppress(psutil.Error):
        found.append(process := psutil.Process(pid))
        if _is_shell(process):
            found += [p for child in process.children() for p in _through_shells(child.pid)]
    return found


def _is_shell(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return Path(process.exe()).name in _SHELLS
    return False


def _is_filter(process: psutil.Process) -> bool:
    with suppress(psutil.Error, OSError):
        return process.name() in _FILTERS and Path(f"/proc/{process.pid}/fd/0").is_fifo()
    return False


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def _handles(process: psutil.Process, number: int) -> bool:
    with suppress(OSError, psutil.Error):
        if any(word.endswith(_TORCHRUN) for word in process.cmdline()[:3]):
            return False  # it only passes the signal on
        lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
        masks = [int(line[7:], 16) for line in lines if line.startswith((b"SigCgt:", b"SigBlk:"))]
        return any(mask >> (number - 1) & 1 for mask in masks)
    return False


def _owns_the_terminal() -> bool:
    """If so, the terminal has already sent the keyboard's signal to the command too."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
