"""A trial of Ray Tune that is a function. Once it is cut off, its results are NaN.

Tune ranks trials by their last result, however they ended, and passes over NaN.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import msgspec

from greentrain.sweeps.trial import Cut, Trial, calling

_FILE = "greentrain-trial.json"  # in the trial's folder
RETURNED = "__duplicate__"  # the key of Tune's own report that the function has returned
_KEPT = ("done", "training_iteration")


class Note(msgspec.Struct, frozen=True):
    """What a trial leaves for its next start, and for the driver."""

    blank: dict[str, Any] = {}  # its last result's shape, with None for each number
    cut: Cut | None = None


def find() -> Trial | None:
    session = sys.modules["ray.train._internal.session"].get_session()
    if session is None or session.world_rank is not None:  # a worker of Ray Train has a rank
        return None
    if session.get_state(__name__) is None:  # Ray clears it between trials
        key = f"{session.storage.experiment_fs_path} {session.trial_id}"
        scope = calling("ray.tune.trainable.function_trainable", "_trainable_func") or {}
        trial = Trial(session.experiment_name, session.trial_id, scope.get("config", {}), key)
        results, thread = _FunctionResults(session, trial), session.training_thread
        session.set_state(__name__, results)
        session.report = partial(_report, session)
        thread._propagate_exception = partial(results.fail, thread._propagate_exception)
    found: Results = session.get_state(__name__)
    return found.trial


def read_note(storage: Any) -> Note:
    with suppress(OSError, msgspec.DecodeError), _open(storage, "input") as file:
        return msgspec.json.decode(file.read(), type=Note)
    return Note()


def _open(storage: Any, direction: str) -> Any:
    """Through Ray's file system, since the storage may be remote."""
    opener = getattr(storage.storage_filesystem, f"open_{direction}_stream")
    return opener(f"{storage.trial_fs_path}/{_FILE}")


def _report(session: Any, metrics: dict[str, Any], checkpoint: Any = None) -> None:
    """Stays on a session that Ray uses again, for a trial that may have no Monitor."""
    send = partial(type(session).report, session)
    if results := session.get_state(__name__):
        results.report(send, metrics, checkpoint)
    else:
        send(metrics, checkpoint)


class Results:
    """A trial's side of its note, and its one message."""

    def __init__(self, storage: Any, trial: Trial) -> None:
        self.trial, self.storage = trial, storage
        self._note, self.has_warned = read_note(storage), False
        self._write(Note(self.blank))

    @property
    def blank(self) -> dict[str, Any]:
        return self._note.blank

    def note(self, metrics: Mapping[str, Any] | None = None) -> Cut | None:
        """Records the shape of a new result, and the cut, which it returns."""
        cut = self.trial.cut()
        blank = self.blank if metrics is None else numbers_as(None, metrics)
        self._write(Note(blank, cut))
        return cut

    def warn(self, cut: Cut, error: object = None) -> None:
        if error or not self.has_warned:
            self.has_warned = True
            self.trial.warn(self.trial.ending(cut, error))

    def _write(self, note: Note) -> None:
        if note != self._note:
            self._note, storage = note, self.storage
            with suppress(OSError, TypeError):
                storage.storage_filesystem.create_dir(storage.trial_fs_path)
                with _open(storage, "output") as file:
                    file.write(msgspec.json.encode(note))


class _FunctionResults(Results):
    def __init__(self, session: Any, trial: Trial) -> None:
        super().__init__(session.storage, trial)
        self._session, self._is_blanked = session, False

    def report(self, send: Callable[..., None], metrics: dict[str, Any], checkpoint: Any) -> None:
        if cut := self.note(None if RETURNED in metrics else metrics):
            self.warn(cut)
            if RETURNED not in metrics:
                self._is_blanked, metrics = True, unscored(metrics, cut)
            elif self.blank and not self._is_blanked:  # its last result is from before the stop
                send(withdrawn(self.blank, cut))
        send(metrics, checkpoint)

    def fail(self, inner: Callable[[BaseException], None], error: BaseException) -> None:
        """The function has raised. After a refusal or a stop, that is no failure to retry."""
        if (cut := self.trial.cut()) is None:
            inner(error)
        else:
            self.warn(cut, error)
            self._session.report({RETURNED: True})


def unscored(metrics: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
    blanked: dict[str, Any] = numbers_as(math.nan, metrics, keeps=True)
    return blanked | {"greentrain_stop_reason": cut.reason, "greentrain_unfinished": metrics}


def withdrawn(blank: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
    """A result to put in the place of the last one."""
    return {**numbers_as(math.nan, blank), "greentrain_stop_reason": cut.reason}


def numbers_as(blank: float | None, metrics: Mapping[str, Any], keeps: bool = False) -> Any:
    """The numbers of `metrics`, each replaced by `blank`. `keeps` is for the other values."""
    result = {}
    for name, value in metrics.items():
        is_number = value is None or (isinstance(value, Real) and not isinstance(value, bool))
        if isinstance(value, Mapping):
            result[name] = numbers_as(blank, value, keeps)
        elif is_number and name not in _KEPT:
            result[name] = blank
        elif keeps:
            result[name] = value
    return result
