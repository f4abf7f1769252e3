"""A trial of Optuna. One that was cut off is told to the study as pruned.

Raising `TrialPruned` at the stop would skip the rest of the objective, which may save the
checkpoint. So the objective runs to its end, and its outcome is changed on the way to the study,
in the function that both `study.optimize` and `study.tell` call.
"""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakSet

from greentrain.core.errors import AllowanceSpentError
from greentrain.sweeps import is_pruning, optuna_trials
from greentrain.sweeps.optuna_trials import Asked
from greentrain.sweeps.tags import shown_parameters
from greentrain.sweeps.trial import Cut, RefusedExitError, Trial, calling, sweep_ending

_LOOP = "optuna.study._optimize"
_pruned: WeakSet[Any] = WeakSet()
_ended: WeakSet[Any] = WeakSet()  # the studies whose end was the last thing that we said


def find() -> Trial | None:
    if scope := calling(_LOOP, "_run_trial"):
        _hook_the_study()
        trial = _trial_of(optuna_trials.note(scope["trial"]))
        trial.parameters = scope["trial"].params
        return trial
    found, is_certain = _candidates()
    if not is_certain:
        return None
    trial = _trial_of(found[0])
    trial.parameters, trial.on_refusal = found[0].frozen.params, _leave_the_loop
    return trial


def doubt(trial: Trial | None) -> Trial | None:
    """At each start. If the run may be any of several trials', returns a stand-in for them."""
    is_known = trial is not None and any(one.trial is trial for one in optuna_trials.still_open())
    if is_known or calling(_LOOP, "_run_trial") or not (found := _candidates()[0]):
        return None
    stand_in = Trial("", " or ".join(str(one.frozen.number) for one in found), {}, "")
    untrained = [one for one in found if one.is_ours and not (one.trial or one.doubts)]
    if len(untrained) == 1:
        untrained[0].likely = stand_in
    for one in found:
        one.doubts.append(stand_in)
    return stand_in


def _candidates() -> tuple[list[Asked], bool]:
    if calling("hydra_plugins.hydra_optuna_sweeper._impl", "sweep"):  # its trials are Hydra's jobs
        return [], False
    _hook_the_study()
    return optuna_trials.candidates()


def _trial_of(asked: Asked) -> Trial:
    if asked.trial is None:
        study, first = asked.study, asked.frozen
        if (retried := first.system_attrs.get("failed_trial")) is not None:
            first = next(one for one in study.get_trials(deepcopy=False) if one.number == retried)
        sweep = re.sub(r"^(no-name-\w{8})-[\w-]{27}$", r"\1", study.study_name)
        # A study in memory may have the name and the numbers of an earlier one.
        key = f"{study.study_name} {first.number} {first.datetime_start}"
        asked.trial = Trial(sweep, str(first.number), {}, key)
    return asked.trial


@cache
def _hook_the_study() -> None:
    for caller in (_LOOP, "optuna.study.study"):
        module: Any = sys.modules[caller]
        module._tell_with_warning = partial(_tell, module._tell_with_warning)
    logging.getLogger(_LOOP).addFilter(_shorten_the_log)


def _tell(inner: Callable[..., Any], /, *args: Any, **outcome: Any) -> Any:
    """A call that is not as we know it goes through unchanged."""
    value = "values" if "values" in outcome else "value_or_values"  # the first in Optuna 3.0
    asked, theirs, loop = None, outcome.get("trial"), calling(_LOOP, "_run_trial") or {}
    with suppress(Exception):
        asked = optuna_trials.close(outcome["study"], outcome["trial"])
    in_loop = loop.get("trial", loop) is theirs
    error = loop.get("func_err") if in_loop else None
    if asked is None or value not in outcome or isinstance(error, KeyboardInterrupt):
        return inner(*args, **outcome)
    if (found := _cut_of(asked)) is None:
        _ended.discard(asked.study)
        return inner(*args, **outcome)
    (trial, cut), states = found, sys.modules["optuna"].trial.TrialState
    with suppress(Exception):
        set_attribute = partial(asked.study._storage.set_trial_user_attr, asked.frozen._trial_id)
        set_attribute("greentrain_stop_reason", cut.reason)
        set_attribute("greentrain_value", float(outcome[value]))
    if in_loop:
        _pruned.add(theirs)
    if in_loop or outcome.get("state") != states.FAIL:  # a script's own word for it stands
        outcome |= {"state": states.PRUNED, value: None}
    result = inner(*args, **outcome)
    with suppress(Exception):
        if in_loop:
            _end_optimize(asked.study, trial, cut, None if is_pruning(error) else error)
        else:
            _end_own_loop(asked.study, trial, cut)
    return result


def _cut_of(asked: Asked) -> tuple[Trial, Cut] | None:
    """A doubtful run counts against a trial only if nothing speaks for another reading.

    That is, all our other trials had been trained before, and no run that may be its own finished.
    """
    if asked.was_refused and asked.doubts and not asked.doubts[-1].cut():
        return None  # the script may have tried it again
    if asked.trial and (cut := asked.trial.cut()):
        return asked.trial, cut
    cuts = [(one, cut) for one in asked.doubts if (cut := one.cut())]
    is_clear = asked.trial is None and len(cuts) == len(asked.doubts)
    for stand_in, cut in cuts:
        if is_clear and asked.likely is stand_in:
            stand_in.number = str(asked.frozen.number)
            _settle(stand_in)
            return stand_in, cut
        is_anothers = any(one.likely is stand_in for one in optuna_trials.still_open())
        if not (is_anothers and asked.is_ours):  # that guess took this trial for another worker's
            _settle(stand_in)
            stand_in.warn(
                f"{cut.cause} Trial {stand_in.number} did not finish, but nothing shows which, so "
                "it may be scored. Pass each trial to the function that starts its Monitor."
            )
    return None


def _settle(stand_in: Trial) -> None:
    for one in optuna_trials.still_open():
        one.doubts = [other for other in one.doubts if other is not stand_in]


def _end_optimize(study: Any, trial: Trial, cut: Cut, error: object) -> None:
    if not cut.ends_sweep or study._stop_flag:  # with `n_jobs`, another thread may have ended it
        trial.warn(trial.ending(cut, error))
        return
    if trial.stops_sweep:
        study.stop()
    trial.warn(f"{trial.ending(cut, error)} {_ending(study)}")


def _end_own_loop(study: Any, trial: Trial, cut: Cut) -> None:
    """A loop of `ask` and `tell` ends only at the next refusal, which need not say it all again."""
    is_last = not any(one.study is study and one.is_ours for one in optuna_trials.still_open())
    if cut.reason != "allowance" or not is_last:
        trial.warn(trial.ending(cut))
    elif study not in _ended or not trial.was_refused:
        _ended.add(study)
        trial.warn(f"{trial.ending(cut)} {_ending(study, names_parameters=True)}")


def _ending(study: Any, names_parameters: bool = False) -> str:
    finished = [one for one in study.get_trials(deepcopy=False) if one.state.name == "COMPLETE"]
    best = None
    with suppress(ValueError, RuntimeError):  # it has none, or several objectives
        best = f"the best is trial {study.best_trial.number}, with {study.best_value:.6g}"
        if names_parameters and (shown := shown_parameters(study.best_params)):
            best += f" ({shown})"  # a study in memory may end with the script
    return sweep_ending(len(finished), best)


def _leave_the_loop(error: AllowanceSpentError) -> None:
    """Nothing but an exception can end a script's own loop. It may catch this one and tell."""
    _tell_at_exit(os.getpid())
    raise RefusedExitError(str(error)) from None


@cache
def _tell_at_exit(pid: int) -> None:
    Finalize(None, _tell_the_cut, exitpriority=0)  # multiprocessing's children skip atexit


def _tell_the_cut() -> None:
    """Or they would be listed as running for ever."""
    for one in optuna_trials.still_open():
        if one.trial and (cut := one.trial.cut()):
            try:
                pruned = sys.modules["optuna"].trial.TrialState.PRUNED
                one.study.tell(one.frozen.number, state=pruned, skip_if_finished=True)
            except Exception:
                one.trial.warn(one.trial.ending(cut))


def _shorten_the_log(record: logging.LogRecord) -> bool:
    """Optuna's line ends with the objective's exception: "None", or our message once more."""
    theirs = (calling(_LOOP, "_run_trial") or {}).get("trial")
    if theirs is not None and theirs in _pruned:
        record.msg, record.args = f"Trial {theirs.number} pruned.", ()
    return True
