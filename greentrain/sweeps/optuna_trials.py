"""The trials that this process has asked Optuna for and not yet told, and whose a new run is.

A run is a trial's if the code that starts it was handed that trial, or if it is the only one open
and the script has not gone past it. Nothing else is certain: a loop that asks for several at once
may train them in any order.
"""

from __future__ import annotations

import gc
import inspect
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any
from weakref import WeakSet

import psutil

from greentrain.sweeps.trial import Trial

_TICK_SECONDS = 0.01  # a process's start is recorded up to so much too early
_RAYS_SEARCHER = "ray.tune.search.optuna"  # its trials run elsewhere, and some are never told


@dataclass(eq=False)
class Asked:
    study: Any
    frozen: Any  # Optuna's record of it
    is_ours: bool = True  # False if another process on the same storage may have asked for it
    is_passed: bool = False  # a later trial was told first, so this one may never be
    trial: Trial | None = None  # once a run is known to be its own
    doubts: list[Trial] = field(default_factory=list)  # each has a run that may be its own
    likely: Trial | None = None  # the one of them that began when all other trials had had a run
    pid: int = field(default_factory=os.getpid)

    @property
    def was_refused(self) -> bool:
        return self.trial is not None and self.trial.was_refused


_open: dict[tuple[int, str, int], Asked] = {}
_told: WeakSet[Any] = WeakSet()
_watching = threading.Lock()
_is_watched = False


def _key(study: Any, number: int) -> tuple[int, str, int]:
    return id(study._storage), study.study_name, number


def note(theirs: Any) -> Asked:
    """It asks no database: a forked rank must keep off its parent's."""
    frozen = getattr(theirs, "_cached_frozen_trial", None)  # Optuna 3.0 has no copy
    frozen = frozen or theirs.storage.get_trial(theirs._trial_id)
    return _open.setdefault(_key(theirs.study, frozen.number), Asked(theirs.study, frozen))


def close(study: Any, theirs: Any) -> Asked | None:
    """As the script tells a trial, or its number."""
    with suppress(TypeError):
        _told.add(theirs)
    number = getattr(theirs, "number", theirs)
    asked = _open.pop(_key(study, number), None)
    if asked and asked.is_ours:
        for one in still_open():
            one.is_passed |= one.study is study and (one.frozen.number < number or not one.is_ours)
    return asked


def still_open() -> list[Asked]:
    return [one for one in _open.copy().values() if one.pid == os.getpid()]


def candidates() -> tuple[list[Asked], bool]:
    """The trials that a run that starts here may belong to, and whether that leaves no doubt."""
    _watch()
    while True:
        found, is_certain = _narrowed(still_open())
        if not is_certain or _is_running(found[0]):  # of that one only: a database may be slow
            return found, is_certain
        _open.pop(_key(found[0].study, found[0].frozen.number), None)


def _narrowed(found: list[Asked]) -> tuple[list[Asked], bool]:
    # A script may leave a refused trial untold, and go on to other work. And one that was passed
    # before it was known to be ours is most likely another worker's.
    going = [one for one in found if not one.was_refused and (one.is_ours or not one.is_passed)]
    is_alone = len(going) == 1 and going[0].is_ours and not going[0].is_passed
    is_alone &= _RAYS_SEARCHER not in sys.modules
    for arguments in _arguments() if len(found) > is_alone else ():
        if handed := [one for one in found if any(_stands_for(it, one) for it in arguments)]:
            return handed, len(handed) == 1
    return (going, True) if is_alone else (found, False)


def _is_running(asked: Asked) -> bool:
    """Another process may have told it."""
    try:
        stored = asked.study._storage.get_trial(asked.frozen._trial_id)
    except KeyError:  # its study was deleted
        return False
    asked.frozen.params.update(stored.params)  # from Optuna 3.1 on, it has them already
    return not stored.state.is_finished()


def _arguments() -> Iterator[list[object]]:
    """Of each call that this thread is in, from the innermost, with the values of dictionaries.

    Other variables prove nothing: after a loop of asks, `trial` still holds the last one.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        taken = inspect.getargs(frame.f_code)
        if names := [name for name in (*taken.args, taken.varkw) if name]:
            variables = frame.f_locals
            given = [variables.get(name) for name in names]
            # Before Python 3.13 the frame keeps this copy, and with it a model that `del` should
            # free. More references mean that the script has it too, from `locals()`.
            if type(variables) is dict and sys.getrefcount(variables) <= 3:
                variables.clear()
            yield given + [value for one in given if type(one) is dict for value in [*one.values()]]
        frame = frame.f_back


def _stands_for(value: Any, asked: Asked) -> bool:
    """The trial itself, or a number that was drawn for it and is too long to be a coincidence."""
    if type(value) is float:
        enqueued = asked.frozen.system_attrs.get("fixed_params", {})
        drawn = (one for name, one in asked.frozen.params.items() if name not in enqueued)
        return value in drawn and float(f"{value:.10g}") != value
    is_trial = issubclass(type(value), sys.modules["optuna"].Trial)
    return is_trial and _open.get(_key(value.study, value.number)) is asked


def _watch() -> None:
    """Notes every trial from now on, and looks once for those that were asked for before."""
    global _is_watched
    with _watching:
        if _is_watched:
            return
        _is_watched, kind = True, sys.modules["optuna"].Trial
        create = kind.__init__

        @wraps(create)
        def init(theirs: Any, *args: Any, **kwargs: Any) -> None:
            create(theirs, *args, **kwargs)
            with suppress(Exception):
                note(theirs)

        kind.__init__, born, studies = init, _birth(), set()
        for theirs in gc.get_referrers(kind):
            with suppress(AttributeError):  # another thread is still making it
                is_open = type(theirs) is kind and theirs not in _told
                # One from before a fork is the parent's, and so is the connection to its database.
                if is_open and theirs.datetime_start.timestamp() >= born:
                    studies.add(note(theirs).study)
        for study in studies:  # a script may keep only the numbers of its trials
            for one in study.get_trials(deepcopy=False):
                if one.state.is_finished():
                    _open.pop(_key(study, one.number), None)
                elif one.state.name == "RUNNING" and one.datetime_start.timestamp() >= born:
                    _open.setdefault(_key(study, one.number), Asked(study, one, is_ours=False))


def _birth() -> float:
    """When this process began. On Linux, psutil's own figure may be a second early."""
    began = psutil.Process().create_time()
    if sys.platform == "linux":
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return began + _TICK_SECONDS


def _in_child() -> None:
    global _watching
    _watching = threading.Lock()  # a thread of the parent may have held it


os.register_at_fork(after_in_child=_in_child)
