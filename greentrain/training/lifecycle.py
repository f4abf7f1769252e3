"""Ends the runs that nobody stops, keeps forked children out of them, and follows torch's `Join`.

No signal handler is installed: the agent sees a killed rank go, and cleans up by itself.
"""

from __future__ import annotations

import atexit
import copy
import os
import sys
import threading
import weakref
from contextlib import suppress
from functools import partialmethod
from pathlib import Path
from typing import Any, Protocol

from greentrain.ledger.records import Status
from greentrain.sweeps import is_pruning
from greentrain.training.session import Session


class SessionOwner(Protocol):
    """What this module needs of a Monitor."""

    def _end(self, outcome: Status) -> None: ...
    def _detach(self) -> None: ...
    def _catch_up(self, session: Session) -> None: ...


# The only home of these references, so that a run that has ended leaves no callback behind.
_running: dict[Session, weakref.ref[SessionOwner]] = {}
_ending: list[threading.Thread] = []


def register(owner: SessionOwner, session: Session) -> None:
    """See to it that `session` ends if its owner is collected, or Python exits."""
    is_finalizing = sys.is_finalizing

    def collected(_: object) -> None:
        if not is_finalizing():  # by then, Python may have set this module's names to None
            _end_abandoned(session)

    _running[session] = weakref.ref(owner, collected)
    _hook_join()


def unregister(session: Session) -> bool:
    """Returns whether it was still running."""
    was_running = _running.pop(session, None) is not None
    _hook_join()
    return was_running


def is_running() -> bool:
    """Whether this process has a running Monitor."""
    return bool(_running)


def end_run_in(run_dir: Path | None) -> None:
    """A notebook may start a new monitor in the folder of one that it never stopped."""
    for session in list(_running):
        if session.run_dir == run_dir and (owner := _owner_of(session)):
            owner._end("interrupted")


def outcome_of(error: BaseException | None) -> Status:
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    return "completed" if clean or is_pruning(error) else "interrupted"


def _owner_of(session: Session) -> SessionOwner | None:
    reference = _running.get(session)
    return reference() if reference else None


def _hook_join() -> None:
    """Keep our hook on torch's `Join` for just as long as a run of several ranks lasts."""
    if join := getattr(sys.modules.get("torch.distributed.algorithms.join"), "Join", None):
        method = vars(join).get("__exit__", join.__exit__)
        original = method.args[0] if getattr(method, "func", None) is _leave_join else method
        has_others = any(session.world.size > 1 for session in list(_running))
        join.__exit__ = partialmethod(_leave_join, original) if has_others else original


def _leave_join(join: Any, original: Any, kind: Any, *error: Any) -> Any:
    """The end of `with model.join():`, for ranks with unequal numbers of batches.

    A rank that has run out of data takes no steps while the others finish. All leave together, and
    here it catches up with their count, so that a step means the same on every rank.
    """
    # torch waits for the other ranks only if the join is enabled and nothing was raised.
    waits = kind is None and getattr(join, "_enable", False)
    group = getattr(join, "_process_group", None)
    size = group.size() if waits and group is not None else None
    sessions = [session for session in list(_running) if 1 < session.world.size == size]
    for session in sessions:
        session.share_steps()
    result = original(join, kind, *error)
    for session in sessions:
        if owner := _owner_of(session):
            owner._catch_up(session)
    return result


def _end_abandoned(session: Session) -> None:
    """A notebook cell was run again, or the monitor went out of scope."""
    if not unregister(session):
        return
    session.counters.reset()  # frees its CUDA events now: a forked child would abort over them
    outcome = outcome_of(sys.exc_info()[1] or getattr(sys, "last_value", None))
    # A collection can happen on any thread, so the wait for the agent gets a thread of its own.
    _ending[:] = [thread for thread in _ending if thread.is_alive()]
    _ending.append(threading.Thread(target=session.end, args=(outcome,), daemon=True))
    with suppress(RuntimeError):  # no thread can start while Python exits
        _ending[-1].start()


def _at_exit() -> None:
    for session in list(_running):
        if owner := _owner_of(session):
            owner._end(outcome_of(getattr(sys, "last_value", None)))
    for thread in _ending:
        if thread.is_alive():
            thread.join()


def _in_child() -> None:
    for session in list(_running):
        owner = _owner_of(session)
        unregister(session)
        session.link.close_in_child()
        if owner:
            # These may hold CUDA events, and freeing one in a forked child aborts the child.
            never_freed = (session, copy.copy(session.counters), dict(vars(owner)))
            if ctypes := sys.modules.get("ctypes"):  # torch has imported it
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(never_freed))
            owner._detach()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_in_child)
