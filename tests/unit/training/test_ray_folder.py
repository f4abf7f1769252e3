"""Where a worker of Ray Train records. tests/jobs/integrations has the real one."""

import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from greentrain.settings import Settings
from greentrain.training.cluster.scheduler import BatchJob
from greentrain.training.startup.attempt import _default_run_dir
from tests.unit.report.ledgers import write_attempt


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.train", train := Mock())
    storage = train.get_context().get_storage()
    storage.experiment_fs_path, storage.experiment_dir_name = Path("stored/gpt").absolute(), "gpt"
    storage.storage_filesystem.type_name = "local"
    Path("stored/gpt").mkdir(parents=True)
    return train


def run_dir(given):
    return Settings.parse({"run_dir": given}).run_dir


def test_a_relative_run_dir_is_in_the_experiment_only_for_a_worker(train):
    assert (run_dir("energy"), run_dir("/a/b")) == (Path.cwd() / "stored/gpt/energy", Path("/a/b"))
    train.get_context().get_storage().storage_filesystem.type_name = "s3"
    assert run_dir("energy") == Path.home() / "ray_results/gpt/energy"
    train.get_context.side_effect = RuntimeError
    assert run_dir("energy") == Path.cwd() / "energy"


@pytest.mark.parametrize("job", [BatchJob(), BatchJob("7", 0)])
@pytest.mark.parametrize(("status", "name"), [("interrupted", "gpt-1"), ("completed", "gpt-2")])
def test_restarted_workers_go_on_with_an_unfinished_run(train, job, status, name):
    runs, settings = Path("stored/gpt/greentrain-runs").absolute(), Settings.parse({})
    write_attempt(runs / "gpt-1", seconds=60, status=status, total_steps=60)
    assert _default_run_dir(settings, job, None) == runs / name
