"""Optuna and Hydra, around a plain loop."""

import gc
import inspect
import math
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from unittest import mock

import hydra
import optuna
import pytest
import sqlalchemy
from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback
from omegaconf import ListConfig

from greentrain import AllowanceSpentError, Monitor
from greentrain.allowance.status import read_status
from greentrain.sweeps import optuna_trials
from greentrain.sweeps.hydra import no_score
from tests.jobs.integrations.checks.shared import ENDLESS, MEASURE, STOP, report_of
from tests.jobs.integrations.checks.sweeps import shared
from tests.jobs.integrations.checks.sweeps.shared import messages, new_allowance, tags_of, train


def states(study):
    return [trial.state.name for trial in study.trials]


def solo_the_optuna_example_ends_with_its_allowance():
    new_allowance()
    with messages() as said:
        study = shared.run_example("with_optuna", *shared.FLAGS)
    finished = shared.check_trials("greentrain-runs")
    assert states(study) == ["COMPLETE"] * len(finished) + ["PRUNED"]
    best = study.best_trial
    assert finished[str(best.number)] == {
        "sweep": "lr",
        "trial": str(best.number),
        "lr": f"{best.params['lr']:.6g}",
    }
    (message,) = said()
    assert f"the best is trial {best.number}, with {best.value:.6g}" in message


def solo_a_cut_trial_runs_to_its_end_but_never_wins_and_a_spent_allowance_starts_none():
    folder, reached, study = new_allowance(1500), [], optuna.create_study()

    def objective(trial):
        train(ENDLESS if trial.number else 2, allowance=folder)
        reached.append(trial.number)  # where it may save its checkpoint
        return -trial.number

    study.optimize(objective, n_trials=50)
    assert (states(study), reached, study.best_value) == (["COMPLETE", "PRUNED"], [0, 1], 0)
    attributes = {"greentrain_stop_reason": "allowance", "greentrain_value": -1}
    assert study.trials[1].user_attrs == attributes
    shared.set_budget("1 J")
    with messages() as said:
        study.optimize(objective, n_trials=50)
    assert (states(study)[2:], reached, len(said())) == (["PRUNED"], [0, 1], 1)
    assert len(list(Path("greentrain-runs").iterdir())) == 2


def solo_trials_that_each_get_the_same_budget_are_scored():
    study = optuna.create_study()
    study.optimize(lambda trial: train(ENDLESS, budget="300 J").steps, n_trials=2)
    assert states(study) == ["COMPLETE"] * 2 and study.best_value < ENDLESS


def solo_a_trial_that_the_pruner_ends_has_not_failed():
    monitor, study = Monitor(total_steps=9, **MEASURE), optuna.create_study()

    def objective(trial):
        with monitor:
            monitor.step()
            raise optuna.TrialPruned

    study.optimize(objective, n_trials=1)
    assert (states(study), report_of(monitor).status) == (["PRUNED"], "completed")


def solo_trials_at_once_with_one_run_dir_are_runs_of_their_own():
    both, runs = threading.Barrier(2, timeout=300), {}

    def objective(trial):
        with Monitor(run_dir="run", tags={"sweep": "mine"}, **MEASURE) as monitor:
            both.wait()
            monitor.step()
        runs[trial.number] = monitor.run_dir
        return 0

    optuna.create_study().optimize(objective, n_trials=2, n_jobs=2)
    assert sorted(run.name.partition("-trial-")[1] for run in runs.values()) == ["", "-trial-"]
    for number, run in runs.items():
        assert (report_of(run).status, report_of(run).steps) == ("completed", 1)
        assert tags_of(run) == {"sweep": "mine", "trial": str(number)}


def solo_only_a_retried_trial_resumes_also_in_a_requeued_job():
    monitor, runs = Monitor(total_steps=9, **MEASURE), []

    def objective(trial):
        with monitor:
            monitor.step()
            runs.append((monitor.run_dir.name, monitor.steps))
            raise ValueError("out of memory")

    with mock.patch.dict("os.environ", SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1"):
        study = optuna.create_study(study_name="s")
        study.optimize(objective, n_trials=2, catch=ValueError)
        optuna.storages.RetryHeartbeatStaleTrialCallback()(study, study.trials[0])
        study.optimize(objective, n_trials=1, catch=ValueError)
        optuna.create_study(study_name="s").optimize(objective, n_trials=1, catch=ValueError)
    assert states(study) == ["FAIL"] * 3
    assert runs == [("s-trial-0", 1), ("s-trial-1", 1), ("s-trial-0", 2), ("s-trial-0-2", 1)]


PLAIN_LOOP = """
import optuna
from greentrain import Monitor
from greentrain.cli.main import main

study = optuna.create_study(study_name="s", storage="sqlite:///study.db")
while True:
    trial = study.ask()
    trial.suggest_int("width", 8, 8)
    steps, allowance = (10**6, "lab") if trial.number else (2, None)
    with Monitor(total_steps=steps, allowance=allowance, **{}) as monitor:
        while monitor.steps < steps and not monitor.should_stop:
            monitor.step()
    study.tell(trial.number, -trial.number)
    if trial.number:
        main(["allowance", "set", "lab", "--budget", "1 J"], standalone_mode=False)
"""


def solo_a_plain_loop_of_ask_and_tell_ends_with_its_results_and_one_message():
    new_allowance(600)
    command = [sys.executable, "-c", PLAIN_LOOP.format(STOP)]
    script = subprocess.run(command, capture_output=True, text=True, check=False)
    study = optuna.load_study(study_name="s", storage="sqlite:///study.db")
    assert states(study) == ["COMPLETE", "PRUNED", "PRUNED"], script.stderr
    assert script.returncode == 2 and "Traceback" not in script.stderr
    (message,) = (line for line in script.stderr.splitlines() if "not scored" in line)
    assert message.endswith("1 finished trial; the best is trial 0, with 0 (width=8).")
    assert tags_of("greentrain-runs/s-trial-0") == {"sweep": "s", "trial": "0", "width": "8"}


def solo_a_monitor_in_another_thread_belongs_to_the_trial():
    folder, study = new_allowance(600), optuna.create_study()

    def objective(trial):
        with ThreadPoolExecutor() as pool:
            return pool.submit(train, ENDLESS, allowance=folder).result().steps

    with messages() as said:
        study.optimize(objective, n_trials=3)
        shared.set_budget("1 J")
        study.optimize(objective, n_trials=3)
    assert states(study) == ["PRUNED"] * 2
    assert len(said()) == 2 and "raised" not in "".join(said())


def solo_of_trials_that_are_asked_at_once_only_the_cut_one_is_pruned():
    folder, study = new_allowance(10**7), optuna.create_study(study_name="s")
    monitor = Monitor(allowance=folder, **STOP)  # which two of them use

    def work(what, steps):
        with monitor:
            while monitor.steps < steps and not monitor.should_stop:
                monitor.step()
        return monitor.run_dir.name

    first, cut, untrained = study.ask(), study.ask(), study.ask()
    _, lr, _ = (one.suggest_float("lr", 0, 1) for one in (first, cut, untrained))
    assert work(first, 0) == "s-trial-0"
    shared.set_budget(f"{read_status(Path(folder)).spent.joules + 600:.0f} J")
    assert work({"lr": lr}, ENDLESS) == "s-trial-1"
    for number in (2, 0, 1):
        study.tell(number, 0)
    assert states(study) == ["COMPLETE", "PRUNED", "COMPLETE"]


def solo_a_run_that_may_be_any_of_several_trials_prunes_none_and_says_so():
    shared.spent_allowance("spent")
    study = optuna.create_study()

    def refused(argument):
        model = threading.Event()
        reference = weakref.ref(model)
        with pytest.raises(AllowanceSpentError):
            train(1, allowance="spent")
        del model
        assert reference() is None  # looking for the trial has kept nothing alive

    with messages() as said:
        trials = [study.ask(), study.ask()]
        refused(None)
        for trial in trials:
            study.tell(trial, 0)
    (message,) = said()
    assert states(study) == ["COMPLETE"] * 2 and "Trial 0 or 1 did not finish" in message
    earlier = study.ask()
    train(1)
    later = study.ask()  # the only one that has not been trained
    refused(None)
    for trial in (earlier, later):
        study.tell(trial, 0)
    assert states(study)[2:] == ["COMPLETE", "PRUNED"]


def solo_a_training_after_a_refused_trial_is_not_taken_for_it_but_may_be_its_second_try():
    shared.spent_allowance("spent")
    study = optuna.create_study()
    trial = study.ask()
    with pytest.raises(AllowanceSpentError):
        train(1, allowance="spent")
    assert tags_of(train(1).run_dir) == {}
    assert study.tell(trial, 0).state.name == "COMPLETE"


def solo_a_training_after_a_sweep_is_not_taken_for_a_trial_that_it_skipped():
    study = optuna.create_study()
    train(1)  # from here on, every trial is noted
    skipped, last = study.ask(), study.ask()
    study.tell(last, 0)
    assert tags_of(train(1).run_dir) == {}
    study.tell(skipped, 0)


def solo_a_trial_that_is_never_told_keeps_no_monitor_with_its_model_alive():
    study, monitors = optuna.create_study(), []
    trials = [study.ask()]
    for _ in range(2):
        trials.append(study.ask())
        monitors.append(weakref.ref(train(1)))
    gc.collect()
    assert [monitor() for monitor in monitors] == [None, None]
    for trial in trials:
        study.tell(trial, 0)


@contextmanager
def as_a_new_worker():
    """Yields a study whose other workers hold 10 trials, and the statements that it sends."""
    storage, sent = optuna.storages.RDBStorage("sqlite:///study.db"), []
    study = optuna.create_study(storage=storage)
    for _ in range(10):
        storage.create_new_trial(study._study_id)
    sqlalchemy.event.listen(storage.engine, "before_cursor_execute", lambda *_: sent.append(1))
    with (
        mock.patch.multiple(optuna_trials, _is_watched=False, _open={}),
        mock.patch.object(optuna.Trial, "__init__", inspect.unwrap(optuna.Trial.__init__)),
    ):
        yield study, sent


def solo_a_training_after_optimize_keeps_off_the_database():
    with as_a_new_worker() as (study, sent):
        kept = []
        study.optimize(lambda trial: kept.append(trial) or train(1).steps, n_trials=1)
        sent.clear()
        assert tags_of(train(1).run_dir) == {} and not sent


def solo_the_trials_of_other_workers_neither_hide_a_cut_nor_are_read_again():
    folder = new_allowance(600)
    with as_a_new_worker() as (study, sent):
        trial = study.ask()
        train(ENDLESS, allowance=folder)
        assert study.tell(trial, 0).state.name == "PRUNED"
        trial = study.ask()
        assert tags_of(train(1).run_dir)["trial"] == "11"
        study.tell(trial, 0)
        sent.clear()
        assert tags_of(train(1).run_dir) == {} and not sent


def solo_a_cut_is_named_if_what_seemed_another_workers_trial_is_told_here():
    shared.spent_allowance("spent")
    with as_a_new_worker() as (study, _), messages() as said:
        trial = study.ask()
        with pytest.raises(AllowanceSpentError):
            train(1, allowance="spent")
        study.tell(0, 0)
        study.tell(trial, 0)
    assert "PRUNED" not in states(study) and "nothing shows which" in said()[0]


def solo_the_hydra_example_ends_with_its_allowance_also_in_the_jobs_folders():
    new_allowance()
    Path("greentrain.toml").write_text('project = "found"')
    overrides = (f"steps={shared.STEPS}", f"sensors={STOP['sensors']}", "allowance=lab")
    with messages() as said, pytest.raises(SystemExit) as ending:
        shared.run_example("with_hydra", "-m", "lr=range(1,9)", "hydra.job.chdir=true", *overrides)
    finished = shared.check_trials("multirun")
    assert ending.value.code == 0 and finished["0"]["lr"] == "1"
    assert len(list(Path("multirun").glob("*/*/*/.hydra"))) == len(finished) + 1
    assert report_of(next(Path("multirun").glob("*/*/0/greentrain-runs/*"))).project == "found"
    (message,) = said()
    assert f"ends here, with {len(finished)} finished" in message


class Returned(Callback):
    jobs: ClassVar = []

    def on_job_end(self, config, job_return, **kwargs):
        self.jobs.append(job_return)  # as the sweeper gets it


def launch(*overrides, **settings):
    """Returns each job's folder, and its steps over all attempts."""
    ConfigStore.instance().store("jobs", {"lr": 0, "note": "", "allowance": None})
    runs = []

    @hydra.main(config_name="jobs", version_base=None)
    def job(config):
        with Monitor(total_steps=9, allowance=config.allowance, **MEASURE, **settings) as monitor:
            monitor.step()
        runs.append((monitor.run_dir.name, monitor.steps))

    with mock.patch.object(sys, "argv", ["job", *overrides]):
        job()
    return runs


def solo_a_given_folder_is_resumed_by_the_same_job_of_hydra_or_by_its_only_one():
    assert launch("-m", "lr=1,2", "note=a", run_dir="run") == [("run", 1), ("run-trial-1", 1)]
    assert launch("-m", "lr=3,1", "note=b", run_dir="run") == [("run-trial-0", 1), ("run", 2)]
    assert launch("-m", "lr=4", run_dir="run") == [("run", 3)]


def solo_a_sweep_of_hydra_in_the_folder_of_an_earlier_one_starts_afresh():
    assert launch("-m", "hydra.sweep.dir=s") == [("s-trial-0", 1)]
    assert launch("-m", "hydra.sweep.dir=s") == [("s-trial-0-2", 1)]


def solo_with_other_plugins_hydra_goes_on_and_gets_nan_for_a_cut_job():
    shared.spent_allowance("spent")
    callback = f"+hydra.callbacks.returned._target_={__name__}.Returned"
    with mock.patch("greentrain.sweeps.hydra._PLUGINS", "another"):
        assert len(launch("-m", "allowance=spent,null", callback)) == 1
    assert [str(one.return_value) for one in Returned.jobs] == ["nan", "None"]
    assert no_score(1.0, "minimize") == math.inf
    assert no_score(KeyError(), ListConfig(["maximize", "minimize"])) == [-math.inf, math.inf]
