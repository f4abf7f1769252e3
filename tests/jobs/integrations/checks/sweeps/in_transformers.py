"""The Trainer's `hyperparameter_search`, with Optuna."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import optuna
import pytest
import torch.distributed as dist
import transformers

from greentrain import Monitor
from greentrain.integrations.auto_callback import missing_callbacks
from greentrain.integrations.transformers import GreenTrainCallback
from greentrain.launch.injected.shared import EarlierTrainers
from greentrain.training.startup import rendezvous
from tests.jobs.integrations.checks.in_transformers import new_model, new_trainer
from tests.jobs.integrations.checks.shared import ENDLESS, STOP, phases, rank, report_of, tokens
from tests.jobs.integrations.checks.sweeps import shared


def solo_the_search_example_ends_with_its_allowance():
    shared.new_allowance()
    with shared.messages() as said:
        best = shared.run_example("with_transformers", *shared.FLAGS)
    finished = shared.check_trials("greentrain-runs")
    assert finished[best.run_id]["learning_rate"] == f"{best.hyperparameters['learning_rate']:.6g}"
    (message,) = said()
    assert f"the best is trial {best.run_id}," in message
    (run,) = Path("greentrain-runs").glob(f"*-trial-{best.run_id}")
    assert "eval" in phases(report_of(run))  # the search's own, which follows the training
    assert abs(report_of(run).eval_loss.points[-1].loss - best.objective) < 1e-3


def searcher(callback, **options):
    """Its search has one short trial, and then endless ones that would score better."""
    rows, models = [{"input_ids": row, "labels": row} for row in tokens(16)], []
    trainer = transformers.Trainer(
        model_init=lambda: models.append(None) or new_model(),
        args=transformers.TrainingArguments(
            "saved", report_to="none", use_cpu=True, disable_tqdm=True, max_steps=2, **options
        ),
        train_dataset=rows,
        eval_dataset=rows[:4],
        callbacks=[callback],
    )
    models.clear()

    def search(n_trials=30, **more):
        return trainer.hyperparameter_search(
            lambda trial: {"max_steps": ENDLESS if trial.number else 2},
            compute_objective=lambda metrics: -trainer.state.global_step,
            n_trials=n_trials,
            backend="optuna",
            pruner=optuna.pruners.NopPruner(),
            **more,
        )

    return trainer, search, models


def solo_a_search_keeps_its_best_finished_trial_and_leaves_the_run_dir_to_the_last_training():
    callback = GreenTrainCallback(allowance=shared.new_allowance(1500), run_dir="run", **STOP)
    trainer, search, models = searcher(callback, eval_strategy="steps", eval_steps=2)
    stored = {"storage": optuna.storages.InMemoryStorage(), "study_name": "s"}
    best = search(**stored)
    assert (best.run_id, best.objective, len(models)) == ("0", -2, 2)
    assert list(Path("saved/run-1").glob("checkpoint-*"))
    shared.set_budget("1 J")
    assert (search(**stored, load_if_exists=True).run_id, trainer.state.global_step) == ("0", 0)
    shared.set_budget("1 kWh")
    trainer.args.max_steps = 1
    trainer.train()
    runs = {run.name: report_of(run) for run in Path().glob("run*")}
    assert {name: (run.status, run.attempts) for name, run in runs.items()} == {
        "run-trial-0": ("completed", 1),
        "run-trial-1": ("budget_exhausted", 1),
        "run": ("completed", 1),
    }


def solo_a_trial_that_its_own_budget_stops_is_evaluated_within_it_and_scored():
    callback = GreenTrainCallback(budget="600 J", **STOP)
    _, search, _ = searcher(callback)
    best, report = search(n_trials=2), report_of(callback.monitor)
    assert (best.run_id, best.objective) == ("1", -report.steps) or report.steps <= 2
    assert report.status == "budget_exhausted" and "eval" in phases(report)
    assert callback.monitor._progress.session.state.at_stop == ("eval",)


def solo_the_wrappers_callback_ends_the_script_if_the_allowance_is_spent():
    shared.spent_allowance("lab")
    earlier, variables = EarlierTrainers(), {"GREENTRAIN_SENSORS": STOP["sensors"]}
    with (
        mock.patch.dict("os.environ", variables, GREENTRAIN_ALLOWANCE="lab"),
        mock.patch("os._exit", sys.exit),
        pytest.raises(SystemExit, match="143"),
    ):
        trainer = new_trainer(missing_callbacks("transformers", [], earlier))
        trainer.train()
    assert (trainer.state.global_step, earlier.was_refused) == (0, 1)


def on_rank_0(action, argument):
    if rank() == 0:
        action(argument)
    dist.barrier()


@contextmanager
def rank_1_is_late():
    """For longer than rank 0 waits at another start, and stays after its failure."""
    start = Monitor.start
    with (
        mock.patch.multiple(rendezvous, _GATHER_FOR_GOAL_SECONDS=0, _FAILURE_NOTICE_SECONDS=0),
        mock.patch.object(Monitor, "start", lambda self: time.sleep(3 * rank()) or start(self)),
    ):
        yield


def pair_a_search_ends_on_every_rank():
    on_rank_0(shared.new_allowance, 3000)
    callback = GreenTrainCallback(allowance="lab", **STOP)
    trainer, search, models = searcher(callback)
    stored = {"storage": optuna.storages.InMemoryStorage(), "study_name": "s"}
    with shared.messages() as said:
        best = search(**stored)
    assert len(models) == 2 and report_of(callback.monitor).status == "budget_exhausted"
    assert (best and best.run_id, len(said())) == (("0", 1) if rank() == 0 else (None, 0))
    on_rank_0(shared.set_budget, "1 J")
    with rank_1_is_late():
        best = search(**stored, load_if_exists=True)  # its first trial is refused
    assert (len(models), best and best.run_id) == (3, "0" if rank() == 0 else None)
    on_rank_0(shared.set_budget, "1 kWh")
    trainer.args.max_steps = 1
    assert trainer.train().global_step == 1
