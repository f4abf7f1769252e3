"""How `greentrain run` and the Monitors in its command take turns, so each joule is counted once.

They leave notes in a folder of the run directory. A Monitor's rank 0 leaves a request for as long
as it runs; the wrappers see it and end their agents. The first wrapper's note says whether they
hold the run. Each side writes its own note before it reads the other's, so both cannot go ahead.
The agents of every turn append to the same ledgers, and charge the gap between turns.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from greentrain.core.io.atomic import write_atomically
from greentrain.core.processes import birth, machine_id, still_runs
from greentrain.hardware.interface import RankView
from greentrain.ledger.attempts import History, read_history
from greentrain.ledger.reader import is_live
from greentrain.ledger.records import Header
from greentrain.training.cluster.store import poll
from greentrain.training.cluster.world import World
from greentrain.training.gpu.devices import hardware_variables

VARIABLE = "GREENTRAIN_HANDOVER"
_WRAPPER_NOTE = "wrapper"
_WRAPPER_END_SECONDS = 64.0  # NFS may hide a new file for a minute
_AGENT_EXIT_SECONDS = 8.0
_REMOTE_START_SECONDS = 150.0  # after this, only the ledger shows that a distant Monitor lives


class TurnNote(msgspec.Struct, frozen=True):
    machine: str
    pid: int
    born: float | None
    turn: int = 0  # how often the wrappers have taken the run back
    holds: bool = False
    node: str = ""
    environ: dict[str, str] = {}  # the variables that say which hardware is a wrapper's
    grace_seconds: float | None = None  # a wrapper's --grace

    @property
    def is_local(self) -> bool:
        return self.machine == machine_id()


_requests: set[Path] = set()  # of this process
_returning: set[Path] = set()  # the runs that this process, a wrapper, takes back
os.register_at_fork(after_in_child=_requests.clear)


def take(run_dir: Path, world: World) -> Header | None:
    """Take the turn, at a start. Returns the header of the attempt to carry on, if any."""
    if run_dir not in _returning and not _request_turn(run_dir):
        return None
    if (history := read_history(run_dir)) is None:
        return None
    if not is_in_use(history):  # its agent holds the metrics port until it has gone
        agents = [(item.machine, item.pid, item.born) for item in history.snapshots]
        poll(lambda: not any(still_runs(*agent) for agent in agents), 1, _AGENT_EXIT_SECONDS)
    # An attempt's totals are those of its nodes, so it cannot go on with fewer.
    header, nodes = history.header, world.size if world.wrapper else 1
    return header if header.wrapper or len(header.nodes) <= nodes else None


def other_wrappers(run_dir: Path) -> list[TurnNote]:
    """Another job's wrappers that may be alive. Between two turns, no ledger shows them."""
    if run_dir in _returning or Path(os.environ.get(VARIABLE, "")).parent == run_dir:
        return []
    return _wrappers(run_dir)


def wrapper_views(run_dir: Path, node: str) -> tuple[RankView, ...]:
    """This node's wrappers, whose hardware is measured in every turn."""
    notes = (note for note in _wrappers(run_dir) if note.is_local and note.node == node)
    return tuple(RankView(note.pid, note.environ, wrapper=True) for note in notes)


def grace_seconds(run_dir: Path) -> float | None:
    """What the user gave the command to save and exit, which holds for a Monitor in it too."""
    return next((note.grace_seconds for note in _wrappers(run_dir)), None)


def _wrappers(run_dir: Path) -> list[TurnNote]:
    with suppress(OSError):
        return [note for path in run_dir.glob(".handover-*/task-*") if (note := _read(path))]
    return []


def wrapper_takes_back(world: World) -> bool:
    """Whether a wrapper will take this Monitor's run back, and so print the summary."""
    notes = (_read(request.with_name(_WRAPPER_NOTE)) for request in _requests)
    return not world.wrapper and any(notes)


def give_back(world: World) -> None:
    """A wrapper inside another keeps its request through all its own turns, until it exits."""
    while _requests and not world.wrapper:
        with suppress(OSError):
            _requests.pop().unlink()


def is_in_use(history: History) -> bool:
    return any(map(is_live, history.snapshots))


class Turns:
    """The wrappers' side. The first of them decides when all take the run back."""

    def __init__(
        self, run_dir: Path, header: Header, is_first: bool, grace_seconds: float | None = None
    ) -> None:
        self.folder = run_dir / f".handover-{header.time:.6f}"
        self._is_first = is_first
        self._turn = 0
        self.let_go(holds=True)
        environ = hardware_variables()
        self._task = self.folder / f"task-{os.urandom(6).hex()}"
        with suppress(OSError, UnicodeError):
            self.folder.mkdir(exist_ok=True)
            _write(self._task, node=header.node, environ=environ, grace_seconds=grace_seconds)

    def requests(self) -> list[TurnNote]:
        """The notes of the Monitors that run, or are about to."""
        requests, oldest = [], time.time() - _REMOTE_START_SECONDS
        with suppress(OSError):
            for path in self.folder.glob("request-*"):
                if (note := _read(path)) and (note.is_local or path.stat().st_mtime > oldest):
                    requests.append(note)
        return requests

    def let_go(self, holds: bool = False) -> None:
        """Write the first wrapper's note."""
        if self._is_first:
            with suppress(OSError):
                self.folder.mkdir(exist_ok=True)
                _write(self.folder / _WRAPPER_NOTE, turn=self._turn, holds=holds)

    def take_back(self) -> bool:
        """False if it is not the wrappers' turn after all."""
        if self._is_first:
            self.let_go(holds=True)
            is_ours = not self.requests()
            self._turn += is_ours
            self.let_go(holds=is_ours)
        else:
            note = _read(self.folder / _WRAPPER_NOTE)
            is_ours = note is not None and note.turn > self._turn
            self._turn += is_ours
        if is_ours:
            _returning.add(self.folder.parent)
        return is_ours

    def close(self) -> None:
        _returning.discard(self.folder.parent)
        with suppress(OSError):
            self._task.unlink()
        if self._is_first:
            shutil.rmtree(self.folder, ignore_errors=True)


def _request_turn(run_dir: Path) -> bool:
    """Ask the wrappers for the run, and wait until they have let go. False if there are none."""
    folder = Path(os.environ.get(VARIABLE, ""))
    if folder.parent != run_dir or not folder.is_dir():
        return False

    def wrappers_hold_it() -> bool:
        if (note := _read(folder / _WRAPPER_NOTE)) and note.holds:
            return True
        history = read_history(run_dir)
        return history is not None and history.header.wrapper and is_in_use(history)

    _requests.add(request := folder / f"request-{os.urandom(6).hex()}")
    _write(request)
    poll(lambda: not wrappers_hold_it(), 1, _WRAPPER_END_SECONDS)
    return True


def _write(path: Path, **more: Any) -> None:
    note = TurnNote(machine_id(), os.getpid(), birth(os.getpid()), **more)
    write_atomically(path, msgspec.json.encode(note))


def _read(path: Path) -> TurnNote | None:
    """None also if its writer is known to have died."""
    with suppress(OSError, msgspec.DecodeError):
        note = msgspec.json.decode(path.read_bytes(), type=TurnNote)
        return None if still_runs(note.machine, note.pid, note.born) is False else note
    return None
