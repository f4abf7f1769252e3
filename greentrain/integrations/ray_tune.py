"""Ray Tune: `RunConfig(stop=AllowanceStopper())` ends the experiment with the allowance."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ray.tune import Stopper

from greentrain.sweeps.ray_tune import read_note
from greentrain.sweeps.trial import calling, sweep_ending
from greentrain.training.log import warn


class AllowanceStopper(Stopper):  # type: ignore[misc]
    """Once a trial has found the allowance spent, no further trial begins.

    Those that have begun end by themselves. Tune would kill them without a checkpoint, and rank
    them by their last result.
    """

    def __init__(self) -> None:
        self._unread: set[str] = set()
        self._is_spent = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._unread.add(trial_id)
        return False

    def stop_all(self) -> bool:
        scope = calling("ray.tune.execution.tune_controller", "_stop_experiment_if_needed")
        with suppress(Exception):  # an error here would lose the experiment's results
            return scope is not None and self._wind_down(scope["self"])
        return False

    def _wind_down(self, controller: Any) -> bool:
        trials = controller.get_trials()
        for trial in trials:
            if trial.trial_id in self._unread and trial.is_finished():
                self._unread.remove(trial.trial_id)
                self._is_spent |= read_note(trial.storage).ends_sweep
        if not self._is_spent:
            return False
        controller.search_alg.set_finished()
        for trial in trials:
            if trial.status == "PENDING" and not trial.has_reported_at_least_once:
                controller.stop_trial(trial)
        if not all(trial.is_finished() for trial in trials):
            return False
        self._is_spent = False  # it may be used again
        finished = sum(map(_has_finished, trials))
        warn(sweep_ending(finished, None))
        return True

    def __getstate__(self) -> dict[str, Any]:
        """A restored experiment may have been given more."""
        return {"_unread": set(), "_is_spent": False}


def _has_finished(trial: Any) -> bool:
    is_cut = "greentrain_stop_reason" in trial.last_result
    return bool(trial.status == "TERMINATED" and trial.has_reported_at_least_once and not is_cut)
