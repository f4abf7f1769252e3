"""Ends the runs that nobody stops, and keeps forked children out of them.

No signal handler is installed: the agent sees a killed rank go, and cleans up by itself.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from greentrain.ledger.records import Status
from greentrain.training import uneven_inputs
from greentrain.training.session import Session

if TYPE_CHECKING:
    from greentrain.training.monitor import Monitor

_running: dict[Session, weakref.ref[Monitor]] = {}
_ending: list[threading.Thread] = []


def watch(monitor: Monitor, session: Session) -> None:
    def abandoned(_: object) -> None:
        # A notebook cell was run again, or the monitor went out of scope.
        if forget(session):
            # A collection can come on any thread, so the waiting is done on one of its own.
            outcome = outcome_of(sys.exc_info()[1] or getattr(sys, "last_value", None))
            _ending[:] = [thread for thread in _ending if thread.is_alive()]
            _ending.append(threading.Thread(target=session.end, args=(outcome,), daemon=True))
            with suppress(RuntimeError):  # no thread can start while Python exits
                _ending[-1].start()

    def check_soon() -> None:
        if alive := reference():
            alive._check_soon()

    def share_steps() -> None:
        if alive := reference():
            session.share_steps(alive._steps)

    def catch_up() -> None:
        if alive := reference():
            alive._catch_up(session, session.share_steps(alive._steps))

    _running[session] = reference = weakref.ref(monitor, abandoned)
    session.check_soon = check_soon
    if session.world.size > 1:
        uneven_inputs.follow_joins(session, session.world.size, share_steps, catch_up)


def forget(session: Session) -> bool:
    """Whether it was still running."""
    uneven_inputs.leave_joins(session)
    return _running.pop(session, None) is not None


def is_running() -> bool:
    """Whether any monitor of this process is."""
    return bool(_running)


def end_run_in(run_dir: Path | None) -> None:
    """A notebook may start a new monitor in the folder of one that it never stopped."""
    for session, reference in list(_running.items()):
        if session.run_dir == run_dir and (monitor := reference()):
            monitor._end("interrupted")


def outcome_of(error: BaseException | None) -> Status:
    clean = error is None or (isinstance(error, SystemExit) and not error.code)
    return "completed" if clean else "interrupted"


def outcome_now() -> Status:
    """For a `stop` in a `finally` or `except` block, which is not told of the exception."""
    return outcome_of(sys.exc_info()[1])


def _at_exit() -> None:
    for reference in list(_running.values()):
        if monitor := reference():
            monitor._end(outcome_of(getattr(sys, "last_value", None)))
    for thread in _ending:
        if thread.is_alive():
            thread.join()


def _never_free(objects: object) -> None:
    """They may hold CUDA events, and freeing one in a forked child aborts the child."""
    if ctypes := sys.modules.get("ctypes"):  # torch has imported it
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _in_child() -> None:
    for session, reference in list(_running.items()):
        forget(session)
        session.close_in_child()
        if monitor := reference():
            _never_free((session, dict(vars(monitor))))
            monitor._detach()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_in_child)
