"""Starting an agent from a rank."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from greentrain.agent.ipc.channel import Channel

# The fork comes first, so that the rank's wait is short and the agent is nobody's child: launchers
# kill a worker's whole tree, and the agent must outlive that to put the caps back.
_BOOTSTRAP = (
    "import gc,os,sys\n"
    "if os.fork(): os._exit(0)\n"
    "gc.disable()\n"  # until the imports are done
    "sys.path[:]=[p for p in sys.path if p]\n"
    # The environment's start-up hooks run only now, and cannot bring torch in.
    "sys.modules['torch']=None\n"
    "if sys.argv[5]=='site': import site; site.main()\n"
    "del sys.modules['torch']\n"
    "import typing\n"
    "sys.path.insert(0,sys.argv[4]); import greentrain\n"  # the rank's copy, if there are two
    "sys.path[:]=sys.argv[6:]\n"
    "from greentrain.agent.main import main; main(int(sys.argv[2]),int(sys.argv[3]))"
)
# Any other of Python's variables is meant for the user's program, such as PYTHONWARNINGS=error.
_PYTHON_VARIABLES = ("PATH", "HOME", "PLATLIBDIR", "USERBASE", "DONTWRITEBYTECODE", "PYCACHEPREFIX")


def fill_standard_descriptors() -> None:
    """If one is closed, the next that we open would take its number, and all that is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def spawn_agent(listener: socket.socket, log: int, cwd: str) -> Channel:
    """Start an agent that accepts ranks on `listener`. The channel ends if the agent dies."""
    ours, theirs = socket.socketpair()
    with theirs:
        descriptors = (theirs.fileno(), listener.fileno())
        cwd = cwd if os.access(cwd, os.X_OK) else "/"
        if python := _interpreter():
            _run(python, descriptors, log, cwd)
        else:
            _fork(descriptors, log, cwd)
    return Channel(ours)


def _interpreter() -> str | None:
    """In a program that embeds Python, `sys.executable` is empty or would start that program."""
    if getattr(sys, "frozen", False):
        return None
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    installed = (f"{prefix}/bin/{name}" for prefix in (sys.exec_prefix, sys.base_exec_prefix))
    for program in (sys.executable or "", *installed):
        if Path(program).name.lower().startswith("python") and os.access(program, os.X_OK):
            return program
    return None


def _run(python: str, descriptors: tuple[int, int], log: int, cwd: str) -> None:
    flags = ["-S", "-Wignore", f"-Xutf8={sys.flags.utf8_mode}"]
    flags += ["-E"] * bool(sys.flags.ignore_environment) + ["-s"] * bool(sys.flags.no_user_site)
    home, site = Path(__file__).parents[3], "no-site" if sys.flags.no_site else "site"
    arguments = ["greentrain-agent", *map(str, (*descriptors, home)), site, *_import_path(cwd)]
    subprocess.run(
        [python, *flags, "-c", _BOOTSTRAP, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=descriptors,
        start_new_session=True,
        cwd=cwd,
        env={
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PYTHON") or name.removeprefix("PYTHON") in _PYTHON_VARIABLES
        },
        check=False,
    )


def _import_path(cwd: str) -> list[str]:
    """The rank's, with the script's own folder last: its modules must not shadow the agent's."""
    folders = [Path(cwd, entry) for entry in sys.path if isinstance(entry, str)]
    own = {Path(cwd), *folders[:1]}
    return [str(folder) for folder in sorted(folders, key=own.__contains__)]


def _fork(descriptors: tuple[int, int], log: int, cwd: str) -> None:
    """A frozen program has no Python to start, so a copy of this process becomes the agent."""
    from greentrain.agent.main import main

    if child := os.fork():
        with suppress(ChildProcessError):  # the host ignores SIGCHLD
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            os.chdir(cwd)
            signal.set_wakeup_fd(-1)
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
                os.dup2(source, target)
            for kept, following in pairwise((2, *sorted(descriptors), os.sysconf("SC_OPEN_MAX"))):
                os.closerange(kept + 1, following)
            sys.stdout = sys.stderr = os.fdopen(2, "w", errors="backslashreplace")
            main(*descriptors)
    finally:
        os._exit(0)
