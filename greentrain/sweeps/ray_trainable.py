"""A trial of Ray Tune that is a `Trainable` class. Once it is cut off, its result is NaN, and last.

Only at the job's time limit does it go on, since Tune restores no trial that is done.

Its first Monitor starts in the middle of `setup` or of a `step`, too late to wrap that call. So the
result is changed in `log_result`, which follows each step. What that first call raises reaches the
driver, where `AllowanceStopper` learns from the trial's note that it was a refusal.
"""

from __future__ import annotations

import inspect
import math
import sys
from functools import cache, wraps
from typing import Any

from greentrain.core.io.working_folder import ray_trainable
from greentrain.sweeps.ray_tune import RETURNED, Results, numbers_as, unscored
from greentrain.sweeps.trial import Trial

_current: list[Results] = []  # an actor runs one trial at a time


def find() -> Trial | None:
    actor = ray_trainable()
    if actor is None or isinstance(actor, sys.modules["ray.tune"].trainable.FunctionTrainable):
        return None
    trial = _results_of(actor).trial
    _hook(actor.__class__)
    return trial


def _results_of(trainable: Any, keeps_runs: bool = False) -> Results:
    """Ray may use the actor again. `keeps_runs` is for a trial that started no Monitor anew."""
    storage = trainable._storage
    if not _current or _current[0].storage is not storage:
        key = f"{storage.experiment_fs_path} {trainable.trial_id}"
        trial = Trial(storage.experiment_dir_name, trainable.trial_id, trainable.config, key)
        if keeps_runs and _current:
            trial.go_on_from(_current[0].trial)
        results = Results(storage, trial)
        trial.on_refusal = lambda _: results.note()
        _current[:] = [results]
    return _current[0]


@cache
def _hook(kind: Any) -> None:
    """On the class that Ray made for the actor, as a script may pickle the object's attributes."""
    inner_step, inner_log = kind.step, kind.log_result
    plain = sys.modules["ray.tune"].Trainable.save_checkpoint  # which raises
    saves = inspect.unwrap(kind.save_checkpoint) is not inspect.unwrap(plain)

    @wraps(inner_step)
    def step(trainable: Any) -> Any:
        try:
            return inner_step(trainable)
        except Exception as error:  # after a refusal or a stop, that is no failure to retry
            results = _results_of(trainable, keeps_runs=True)
            if (cut := results.note()) is None:
                raise
            results.warn(cut, error)
            blank = numbers_as(math.nan, results.blank)
            return blank | {"done": True} if blank else {RETURNED: True}

    @wraps(inner_log)
    def log_result(trainable: Any, result: dict[str, Any]) -> Any:
        results, rays = _results_of(trainable, keeps_runs=True), trainable.get_auto_filled_metrics()
        own = {name: value for name, value in result.items() if name not in rays}
        if cut := results.note(own):
            is_done = result.get("done") or cut.reason != "time_limit"
            result |= unscored(own, cut) | {"done": is_done}
            if is_done or not results.has_warned:
                result["should_checkpoint"] = saves
            results.warn(cut)
        return inner_log(trainable, result)

    kind.step, kind.log_result = step, log_result
