"""Lightning's Trainer under Optuna."""

import os
from pathlib import Path
from unittest import mock

import optuna

from greentrain.integrations.lightning import GreenTrainCallback
from tests.jobs.integrations.checks.in_lightning import Module, fit
from tests.jobs.integrations.checks.shared import ENDLESS, STOP, report_of
from tests.jobs.integrations.checks.sweeps import shared


def solo_an_optuna_study_ends_with_the_allowance_though_the_cut_trial_has_no_metric():
    callback = GreenTrainCallback(allowance=shared.new_allowance(1500), **STOP)
    study, runs = optuna.create_study(study_name="s"), []

    def objective(trial):
        options = {"max_steps": ENDLESS, "limit_val_batches": 0} if trial.number else {}
        trainer = fit(Module(), [callback], rows=8, max_epochs=-1 if options else 1, **options)
        runs.append(report_of(callback.monitor))
        return trainer.callback_metrics["val_loss"].item()

    with shared.messages() as said:
        study.optimize(objective, n_trials=50)
        assert callback.stop_checkpoint
        shared.set_budget("1 J")
        study.optimize(objective, n_trials=50)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "PRUNED"]
    endings = [(run.name, run.status) for run in runs]
    assert endings == [("s-trial-0", "completed"), ("s-trial-1", "budget_exhausted")]
    cut, refused = said()
    assert "KeyError('val_loss')" in cut and "the best is trial 0" in refused


def solo_a_trial_whose_ranks_are_child_processes_is_cut_off_and_refused_too():
    folder, study = shared.new_allowance(600), optuna.create_study(study_name="s")

    def objective(trial):
        callback = GreenTrainCallback(allowance=folder, **STOP)
        fit(Module(), [callback], max_steps=ENDLESS, strategy="ddp_fork")
        return 0

    with shared.messages() as said, mock.patch.dict(os.environ):
        study.optimize(objective, n_trials=50)
        shared.set_budget("1 J")
        study.optimize(objective, n_trials=50)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "PRUNED"]
    assert len(said()) == 2 and "raised" not in "".join(said())
    assert shared.tags_of(*Path("greentrain-runs").iterdir()) == {"sweep": "s", "trial": "0"}
