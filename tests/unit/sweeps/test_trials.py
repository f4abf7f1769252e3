import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from greentrain import AllowanceSpentError
from greentrain.settings import Settings
from greentrain.sweeps import job_arrays, optuna_trials, starting
from greentrain.sweeps import optuna as sweeps_optuna
from greentrain.sweeps.tags import with_tags
from greentrain.sweeps.trial import Trial, cut_of


def trial(number, **parameters):
    return Trial("lr", str(number), parameters, key=f"key {number}")


def test_parameters_become_tags_that_hold_no_secret_and_never_fail_a_start():
    parameters = {
        "optimizer": {"lr": 0.1 + 0.2, "betas": (0.9, 0.99), "name": "a\nb"},
        "trial": "theirs",
        "max_tokens": 5,
        "hf_token": "hf_abc",
        "db": {"password": "x", "url": "postgres://me:x@host"},
        "note": "é" * 500,
        "": 1,
    }
    settings = with_tags(Settings.parse({"tags": "sweep=mine"}), trial(3, **parameters).tags())
    assert dict(settings.tags) == {
        "sweep": "mine",
        "trial": "3",
        "optimizer.lr": "0.3",
        "optimizer.name": "a b",
        "max_tokens": "5",
        "note": "é" * 200,
    }
    many = trial(3, **{f"p{n}": n for n in range(100)}).tags()
    assert list(dict(with_tags(Settings.parse({}), many).tags)) == list(many)[:64]


def test_a_given_folder_is_one_trials_and_that_trial_finds_it_again():
    Path("old/attempt-0001").mkdir(parents=True)
    folders = [trial(number).given_folder(Path("run")).name for number in (0, 1, 1, 0)]
    assert folders == ["run", "run-trial-1", "run-trial-1", "run"]
    assert trial(0).given_folder(Path("old")).name == "old-trial-0"


def test_each_monitor_of_a_trial_has_a_folder_and_a_restored_trial_skips_the_finished():
    def folders(one, finished):
        return [one.default_folder(lambda _: Path(), lambda it: it.name != finished) for _ in "ab"]

    assert folders(trial(0), None) == [Path("lr-trial-0"), Path("lr-trial-0-2")]
    assert folders(trial(0), "lr-trial-0") == [Path("lr-trial-0-2"), Path("lr-trial-0-3")]


@pytest.mark.parametrize(
    ("reason", "given", "ends_sweep"),
    [
        (None, {}, None),
        ("allowance", {}, True),
        ("allowance", {"budget": "1 kWh", "anneal": True, "total_steps": 9}, True),
        ("allowance", {"total_tokens": 50}, None),
        ("time_limit", {"total_steps": 9}, True),
        ("request", {}, False),
        ("budget", {"total_steps": 9}, None),
        ("budget", {}, None),
    ],
)
def test_which_stops_cut_a_trial_off_and_which_end_the_sweep(reason, given, ends_sweep):
    run = SimpleNamespace(stop_reason=reason, settings=Settings.parse(given), steps=5)
    run.live = SimpleNamespace(tokens=50)
    cut = cut_of(run)
    assert (cut and cut.ends_sweep) == ends_sweep


@pytest.mark.parametrize(
    ("variables", "sweep", "task"),
    [
        ("SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=0", "job7", "0"),
        ("LSB_JOBID=8 LSB_JOBINDEX=10", "job8", "10"),
        ("PBS_JOBID=12[0].server", "job12", "0"),
        ("LSB_JOBID=8 LSB_JOBINDEX=0", None, None),
        ("SLURM_JOB_ID=9", None, None),
    ],
)
def test_a_task_of_an_array_is_tagged_and_its_refusal_is_an_exit(
    monkeypatch, variables, sweep, task
):
    for word in variables.split():
        monkeypatch.setenv(*word.split("="))
    with (
        pytest.raises(AllowanceSpentError) as raised,
        starting(SimpleNamespace(_world=None), print),
    ):
        raise AllowanceSpentError("spent")
    assert job_arrays.tags() == ({"sweep": sweep, "trial": task} if sweep else {})
    assert isinstance(raised.value, SystemExit) == bool(sweep)


@pytest.mark.parametrize(
    ("name", "is_pruned"), [("value_or_values", True), ("values", True), ("unknown", False)]
)
def test_each_release_of_optuna_is_told_in_its_own_words(monkeypatch, name, is_pruned):
    states = SimpleNamespace(PRUNED="pruned", FAIL="failed")
    optuna = SimpleNamespace(trial=SimpleNamespace(TrialState=states))
    monkeypatch.setitem(sys.modules, "optuna", optuna)
    theirs, ours = mock.Mock(), trial(0)
    theirs.number = theirs._cached_frozen_trial.number
    ours.note_failed_start(AllowanceSpentError("spent"), print)
    optuna_trials.note(theirs).trial = ours
    told = sweeps_optuna._tell(dict, study=theirs.study, trial=theirs, state=None, **{name: 1.0})
    expected = {"state": "pruned", name: None} if is_pruned else {"state": None, name: 1.0}
    assert told == {"study": theirs.study, "trial": theirs, **expected}


def test_under_the_wrapper_the_earlier_trials_steps_do_not_finish_a_later_one(monkeypatch):
    monkeypatch.setenv("GREENTRAIN_WRAPPED", "{}")
    session = SimpleNamespace(state=SimpleNamespace(stop="request"))
    run = SimpleNamespace(settings=Settings.parse({"total_steps": 9}), steps=9, live=None)
    run.should_stop, run.stop_reason, run._counters = True, None, SimpleNamespace(steps=0)
    run._progress = SimpleNamespace(session=session)
    assert cut_of(run) == ("request", "The run was asked to stop.", True)
    run._counters.steps = 9
    assert cut_of(run) is None
