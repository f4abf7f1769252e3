"""A trial of Optuna's `study.optimize`. One that was cut off is told to the study as pruned.

Raising `TrialPruned` at the stop would skip the rest of the objective, which may save the
checkpoint. So the objective runs to its end, and its outcome is changed on the way to the study.
"""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from greentrain.sweeps.trial import Cut, Trial, calling, sweep_ending

_LOOP = "optuna.study._optimize"
_trials: WeakKeyDictionary[Any, Trial] = WeakKeyDictionary()
_pruned: WeakSet[Any] = WeakSet()


def find() -> Trial | None:
    if (scope := calling(_LOOP, "_run_trial")) is None:
        return None
    theirs = scope["trial"]
    if theirs not in _trials:
        _hook_the_loop()
        # A forked rank must keep off its parent's database. Optuna 3.0 has no copy to ask.
        study, first = theirs.study, getattr(theirs, "_cached_frozen_trial", theirs)
        if (retried := first.system_attrs.get("failed_trial")) is not None:
            first = next(one for one in study.get_trials(deepcopy=False) if one.number == retried)
        sweep = re.sub(r"^(no-name-\w{8})-[\w-]{27}$", r"\1", study.study_name)
        # A study in memory may have the name and the numbers of an earlier one.
        key = f"{study.study_name} {first.number} {first.datetime_start}"
        _trials[theirs] = Trial(sweep, str(first.number), {}, key)
    _trials[theirs].parameters = theirs.params
    return _trials[theirs]


@cache
def _hook_the_loop() -> None:
    loop: Any = sys.modules[_LOOP]
    loop._tell_with_warning = partial(_tell, loop._tell_with_warning)
    logging.getLogger(_LOOP).addFilter(_shorten_the_log)


def _tell(inner: Callable[..., Any], /, *args: Any, **outcome: Any) -> Any:
    """A call that is not as we know it goes through unchanged."""
    trial: Any = outcome.get("trial")
    ours = _trials.pop(trial) if trial in _trials else None
    value = "values" if "values" in outcome else "value_or_values"  # the first in Optuna 3.0
    error = (calling(_LOOP, "_run_trial") or {}).get("func_err")
    cut = ours and value in outcome and not isinstance(error, KeyboardInterrupt) and ours.cut()
    if not (ours and cut):
        return inner(*args, **outcome)
    _pruned.add(trial)
    optuna = sys.modules["optuna"]
    with suppress(Exception):
        trial.set_user_attr("greentrain_stop_reason", cut.reason)
        trial.set_user_attr("greentrain_value", float(outcome[value]))
    result = inner(*args, **outcome | {"state": optuna.trial.TrialState.PRUNED, value: None})
    with suppress(Exception):
        _end(trial.study, ours, cut, None if isinstance(error, optuna.TrialPruned) else error)
    return result


def _end(study: Any, trial: Trial, cut: Cut, error: object) -> None:
    if not cut.ends_sweep or study._stop_flag:  # with `n_jobs`, another thread may have ended it
        trial.warn(trial.ending(cut, error))
    else:
        if trial.stops_sweep:
            study.stop()
        finished = [one for one in study.get_trials(deepcopy=False) if one.state.name == "COMPLETE"]
        best = None
        with suppress(ValueError, RuntimeError):  # it has none, or several objectives
            best = f"the best is trial {study.best_trial.number}, with {study.best_value:.6g}"
        trial.warn(f"{trial.ending(cut, error)} {sweep_ending(len(finished), best)}")


def _shorten_the_log(record: logging.LogRecord) -> bool:
    """Optuna's line ends with the objective's exception: "None", or our message once more."""
    theirs = (calling(_LOOP, "_run_trial") or {}).get("trial")
    if theirs is not None and theirs in _pruned:
        record.msg, record.args = f"Trial {theirs.number} pruned.", ()
    return True
