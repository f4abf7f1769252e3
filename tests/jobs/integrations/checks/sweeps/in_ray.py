"""Ray Tune, on the cluster of the checks of Ray Train."""

import math
import tempfile
from pathlib import Path
from unittest import mock

from greentrain import Monitor
from tests.jobs.integrations.checks.in_ray import use_cluster
from tests.jobs.integrations.checks.shared import ENDLESS, STOP, report_of
from tests.jobs.integrations.checks.sweeps import shared


def solo_the_tune_example_ends_with_its_allowance():
    use_cluster()
    flags = ("--allowance", shared.new_allowance(), *shared.FLAGS[2:])
    with shared.messages() as said:
        results = shared.run_example("with_ray_tune", *flags)
    finished = shared.check_trials(Path(results.experiment_path, "greentrain-runs"))
    best = results.get_best_result()
    assert finished[best.metrics["trial_id"]]["lr"] == f"{best.config['lr']:.6g}"
    assert results.num_errors == 0 and len(results) <= len(finished) + 2
    assert f"ends here, with {len(finished)} finished" in said()[-1]


def solo_a_restored_trial_resumes_and_one_that_is_cut_or_refused_never_wins():
    use_cluster()
    from ray import tune

    folder, spent = shared.new_allowance(1500), Path("spent").absolute()
    shared.spent_allowance(spent)

    def objective(config):
        kind, is_restored = config["kind"], tune.get_checkpoint() is not None
        allowance = (
            spent if kind == "refused" and is_restored else folder if kind == "cut" else None
        )
        steps = ENDLESS if kind == "cut" else 2
        with Monitor(total_steps=steps, allowance=allowance, **STOP) as monitor:
            monitor.step()
            if not is_restored:
                with tempfile.TemporaryDirectory() as empty:
                    tune.report({"loss": 0.0}, checkpoint=tune.Checkpoint.from_directory(empty))
                if kind != "cut":
                    raise ValueError("the node failed")
            while monitor.steps < steps and not monitor.should_stop:
                monitor.step()
        return None if kind == "cut" else {"loss": 1.0}

    results = tune.Tuner(
        objective,
        param_space={"kind": tune.grid_search(["cut", "refused", "restored"])},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", reuse_actors=True, max_concurrent_trials=1
        ),
        run_config=tune.RunConfig(name="e", failure_config=tune.FailureConfig(max_failures=1)),
    ).fit()
    assert results.num_errors == 0 and results.get_best_result().config["kind"] == "restored"
    assert [math.isnan(result.metrics["loss"]) for result in results] == [True, True, False]
    runs = Path(results.experiment_path, "greentrain-runs").iterdir()
    found = {shared.tags_of(run)["kind"]: report_of(run) for run in runs}
    assert (found["restored"].attempts, found["restored"].status) == (2, "completed")
    assert (found["cut"].attempts, found["cut"].status) == (1, "budget_exhausted")


def tune_a_class(name, kinds, folder):
    """A "cut" trial would score best. A "refused" one fails once, and finds the allowance spent."""
    use_cluster()
    from ray import tune

    from greentrain.integrations.ray_tune import AllowanceStopper

    failed, spent = Path("failed").absolute(), Path("spent").absolute()

    class Model(tune.Trainable):
        def setup(self, config):
            self.steps = ENDLESS if config["kind"] == "cut" else 2
            allowance = spent if failed.exists() else folder if config["kind"] == "cut" else None
            self.monitor = Monitor(total_steps=self.steps, allowance=allowance, **STOP).start()

        def step(self):
            if self.config["kind"] == "refused" and self.iteration:
                failed.touch()
                raise ValueError("the node failed")
            self.monitor.step()
            while self.iteration and self.monitor.steps < self.steps:
                if self.monitor.should_stop:
                    break
                self.monitor.step()
            loss, run = float(self.config["kind"] == "whole"), str(self.monitor.run_dir)
            return {"loss": loss, "run": run, "done": self.monitor.steps == self.steps}

        def save_checkpoint(self, folder):
            return {"steps": self.monitor.steps}

        def reset_config(self, config):
            self.cleanup()
            self.setup(config)
            return True

        def cleanup(self):
            self.monitor.stop()

    return tune.Tuner(
        Model,
        param_space={"kind": tune.grid_search(kinds)},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", reuse_actors=True, max_concurrent_trials=1
        ),
        run_config=tune.RunConfig(
            name=name,
            stop=AllowanceStopper(),
            failure_config=tune.FailureConfig(max_failures=5),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()


def solo_a_class_that_is_cut_ends_with_a_checkpoint_and_never_wins():
    results = tune_a_class("c", ["whole", "cut", "whole"], shared.new_allowance(1500))
    whole, cut = results[0], results[1]
    assert results.num_errors == 0 and results.get_best_result().path == whole.path
    assert math.isnan(cut.metrics["loss"]) and cut.metrics["greentrain_unfinished"]["loss"] == 0
    assert cut.checkpoint and cut.metrics["training_iteration"] == 2
    assert shared.tags_of(cut.metrics["run"])["kind"] == "cut"
    assert Path(cut.metrics["run"]).parent == Path(results.experiment_path, "greentrain-runs")
    assert sum("run" in (result.metrics or {}) for result in results) == 2


def solo_a_class_that_is_refused_in_its_setup_has_not_failed_and_never_wins():
    shared.spent_allowance("spent")
    with shared.messages() as said:
        results = tune_a_class("r", ["refused", "whole"], None)
    assert results.num_errors == 0 and math.isnan(results[0].metrics["loss"])
    assert len(said()) == 2 and "ends here, with no finished" in said()[-1]


def solo_a_class_at_the_time_limit_is_saved_once_and_left_for_a_restore():
    """Tune restores no trial that is done. The class runs here, as an actor is slow to start."""
    use_cluster()
    import ray
    from ray import tune
    from ray.train._internal.storage import StorageContext

    class Model(tune.Trainable):
        def setup(self, config):
            self.monitor = Monitor(time_limit="2s", **STOP)

        def step(self):
            if self.iteration == 2:
                raise ValueError("nothing was logged")
            while not self.monitor.should_stop:
                self.monitor.step()
            return {"loss": 0.0}

        def save_checkpoint(self, folder):
            return {}

    model = Model(storage=StorageContext(str(Path.cwd()), "t", trial_dir_name="0"))
    with mock.patch.object(ray._private.worker.global_worker, "actors", {0: model}), model.monitor:
        results = [model.train() for _ in range(3)]
    assert all(math.isnan(result["loss"]) for result in results)
    assert [result["done"] for result in results] == [False, False, True]
    assert ["should_checkpoint" in result for result in results] == [True, False, True]


def solo_a_training_after_tune_is_not_taken_for_a_trial_that_its_searcher_left_open():
    use_cluster()
    from ray import tune
    from ray.tune.search.optuna import OptunaSearch

    searcher = OptunaSearch({"lr": tune.uniform(0, 1)}, metric="loss", mode="min")
    searcher.suggest("0")  # when `time_budget_s` ends a trial, Tune tells the searcher nothing
    assert shared.tags_of(shared.train(1).run_dir) == {}
