"""Ray Tune: `RunConfig(stop=AllowanceStopper())` ends the experiment with the allowance."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ray.tune import Stopper

from greentrain.sweeps.ray_tune import read_note, withdrawn
from greentrain.sweeps.trial import Trial, calling, sweep_ending
from greentrain.training.log import warn


class AllowanceStopper(Stopper):  # type: ignore[misc]
    """Once a trial has found the allowance spent, no further trial begins.

    Those that have begun end by themselves. Tune would kill them without a checkpoint, and rank
    them by their last result.
    """

    _failures: frozenset[tuple[str, int, str]] = frozenset()  # those that have been looked at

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
        for trial in list(trials):
            if trial.status in ("PENDING", "ERROR") and trial.error_file:
                self._excuse(controller, trial)
            if trial.trial_id in self._unread and trial.is_finished():
                self._unread.remove(trial.trial_id)
                cut = read_note(trial.storage).cut
                self._is_spent |= cut is not None and cut.ends_sweep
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

    def _excuse(self, controller: Any, trial: Any) -> None:
        """A class that is refused in `setup` can only raise. That is no failure to retry."""
        if (failure := (trial.trial_id, trial.num_failures, trial.status)) in self._failures:
            return
        self._failures |= {failure}
        if (cut := (note := read_note(trial.storage)).cut) is None:
            return
        if trial.has_reported_at_least_once:  # it was paused or restored
            trial.update_last_result(trial.last_result | withdrawn(note.blank, cut))
        controller.stop_trial(trial)
        controller._set_trial_status(trial, "TERMINATED")
        trial.run_metadata.error_filename = trial.run_metadata.pickled_error_filename = None
        self._unread.add(trial.trial_id)
        warn(Trial("", trial.trial_id, {}, "").ending(cut))

    def __getstate__(self) -> dict[str, Any]:
        """A restored experiment may have been given more."""
        return {"_unread": set(), "_is_spent": False}


def _has_finished(trial: Any) -> bool:
    is_cut = "greentrain_stop_reason" in trial.last_result
    return bool(trial.status == "TERMINATED" and trial.has_reported_at_least_once and not is_cut)
