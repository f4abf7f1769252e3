import copy
import csv
import pickle
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.loggers import CSVLogger as FabricLogger
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from greentrain import SettingError
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.integrations.lightning import FabricMonitor, GreenTrainCallback
from greentrain.training.flops import model_workload
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import (
    ENDLESS,
    MEASURE,
    REFUSE,
    SWITCH,
    TypeLog,
    agreed,
    phases,
    refusal,
    report_of,
    small_budget,
    tokens,
)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = TinyTransformer(width=16, layers=1)
        self.validations, self.losses = 0, []

    def training_step(self, batch):
        logits = self.model(batch)
        logits.detach().numpy()  # raises for bf16
        loss = next_character_loss(logits, batch)
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.validations += 1
        self.log("val_loss", next_character_loss(self.model(batch), batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def placed():
    return {"accelerator": "cpu", "devices": shared.ranks(), "plugins": [LightningEnvironment()]}


def fit(module, callbacks, rows=40, ckpt_path=None, data=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {**placed(), **quiet, "num_sanity_val_steps": 0, **options}
    trainer = lightning.Trainer(callbacks=callbacks, **options)
    train, validation = data or (tokens(rows), tokens(4))
    trainer.fit(module, DataLoader(train, 4), DataLoader(validation, 8), ckpt_path=ckpt_path)
    return trainer


def logged(logger):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def solo_counts_logs_and_leaves_the_trainer_as_it_was():
    callback, module, logger = GreenTrainCallback(**REFUSE), Module(), CSVLogger("logs")
    with shared.no_waiting():
        # 10 batches an epoch, the last of them short, make steps of 3, 3, 3 and 1 batches.
        options = {"max_epochs": 2, "accumulate_grad_batches": 3, "log_every_n_steps": 2}
        trainer = fit(module, [callback], rows=39, logger=logger, **options)
    report = report_of(callback.monitor)
    assert (report.status, report.steps, report.total_steps) == ("completed", 8, 8)
    assert (report.tokens, report.samples) == (2 * 39 * 8, 2 * 39)
    epochs = (module.losses[:10], module.losses[10:])
    steps = [epoch[at : at + 3] for epoch in epochs for at in (0, 3, 6, 9)]
    assert [sum(step) / len(step) for step in steps] == shared.losses(report.training_loss)
    validated = [float(row["val_loss"]) for row in logged(logger) if row["val_loss"]]
    assert validated == shared.losses(report.eval_loss)
    assert phases(report) == {"eval", "checkpoint"}
    workload = model_workload(module)
    assert report.throughput.parameters == workload.parameters
    assert report.throughput.flops == workload.flops_per_token * report.tokens
    rows = logged(logger)
    with_energy = {row["step"] for row in rows if row["greentrain/kg_co2e"]}
    assert with_energy >= {row["step"] for row in rows if row["loss"]} == {"1", "3", "5", "7"}
    assert {row["greentrain/simulated"] for row in rows} == {"1.0", ""}
    assert "save_checkpoint" not in vars(trainer)


def stop_and_resume():
    callback, module = GreenTrainCallback(**small_budget()), Module()
    options = {"max_steps": ENDLESS, "min_steps": ENDLESS, "accumulate_grad_batches": 2}
    saver = ModelCheckpoint("saved", monitor="val_loss", save_last=True)
    # In its first epoch there is no val_loss yet, and EarlyStopping raises without one.
    trainer = fit(module, [callback, saver, EarlyStopping("val_loss")], rows=4000, **options)
    report, step = report_of(callback.monitor), agreed(trainer.global_step)
    assert (report.status, report.steps) == ("budget_exhausted", step)
    assert report.tokens == step * 2 * 4 * 8 * shared.ranks()
    assert trainer.min_steps == ENDLESS
    assert Path(callback.stop_checkpoint).name == "last.ckpt"
    saved = torch.load(callback.stop_checkpoint, weights_only=True)
    assert saved["global_step"] == saved["callbacks"]["greentrain"]["steps"] == step
    torch.testing.assert_close(saved["state_dict"], module.state_dict())

    again = GreenTrainCallback(**MEASURE, budget="1 kWh")
    options |= {"max_steps": step + 3, "min_steps": None}
    fit(Module(), [again, ModelCheckpoint("saved")], rows=4000, ckpt_path="last", **options)
    resumed = report_of(again.monitor)
    assert (resumed.attempts, resumed.steps, resumed.repeated) == (2, step + 3, None)
    assert resumed.energy.gpu_joules > report.energy.gpu_joules
    return callback.stop_checkpoint, step


def solo_stops_despite_min_steps_and_resumes():
    path, step = stop_and_resume()
    spent = GreenTrainCallback(**MEASURE, budget="1 J", run_dir=next(Path().glob("*/run-*")))
    trainer = fit(Module(), [spent], rows=4000, ckpt_path=path, max_steps=ENDLESS)
    assert trainer.global_step == step


def solo_a_stop_costs_one_checkpoint_and_no_validation_if_no_metric_chooses():
    callback, module, saves = GreenTrainCallback(**small_budget()), Module(), []
    spy = LambdaCallback(on_save_checkpoint=lambda trainer, *_: saves.append(trainer.global_step))
    saver = ModelCheckpoint("saved", save_last="link")
    trainer = fit(module, [callback, saver, spy], rows=4, max_steps=ENDLESS)
    assert module.validations == max(1, trainer.global_step - 1)
    assert saves.count(trainer.global_step) == 1 or trainer.global_step == 1
    assert torch.load("saved/last.ckpt")["global_step"] == trainer.global_step
    assert trainer.limit_val_batches == 1.0


def solo_announces_its_validations():
    def first_validation(train, validation, **options):
        callback, steps = GreenTrainCallback(**MEASURE), []
        announced = shared.expected_phases(callback)
        spy = LambdaCallback(on_validation_end=lambda t, _: steps.append(t.global_step))
        options |= {"max_epochs": 2, "enable_checkpointing": False}
        fit(Module(), [callback, spy], data=(train, validation), **options)
        report_of(callback.monitor)
        return announced, next(step for step in steps if step)

    rows, stream = tokens(24), shared.Stream(tokens(24))
    epochs = {"check_val_every_n_epoch": 2, "accumulate_grad_batches": 4, "num_sanity_val_steps": 1}
    assert first_validation(rows, rows, **epochs) == ([("eval", 4, 0.5)], 4)
    batches = {"val_check_interval": 4, "limit_val_batches": 2}
    assert first_validation(stream, stream, **batches) == ([("eval", 4, 1.33)], 4)
    assert first_validation(stream, stream) == ([], 6)


def solo_a_stop_at_the_last_step_changes_nothing():
    for end in ({"max_epochs": 2, "limit_train_batches": 2}, {"max_steps": 4, "rows": 8}):
        callback, module = shared.told_to_stop_at(4, GreenTrainCallback(**MEASURE)), Module()
        saver = ModelCheckpoint(f"saved-{min(end)}", monitor="val_loss", save_top_k=-1)
        fit(module, [callback, saver], **end)
        assert callback.monitor.should_stop
        assert (module.validations, len(saver.best_k_models)) == (2, 2)
        assert callback.stop_checkpoint is None


def switch():
    callback, module = GreenTrainCallback(**SWITCH), Module()
    types = TypeLog(module.model.head[1])
    end = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", types.enough()))
    fit(module, [callback, end], max_steps=ENDLESS, limit_val_batches=0, enable_checkpointing=False)
    types.check(callback.monitor)
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}


def solo_refuses_to_switch_under_mixed_precision():
    callback, module = GreenTrainCallback(**REFUSE), Module()
    module.training_step = lambda batch: next_character_loss(module.model(batch), batch)
    fit(module, [callback], max_steps=3, precision="bf16-mixed")
    assert "Lightning already runs in bf16-mixed" in refusal(report_of(callback.monitor))


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(next_character_loss(self.model(batch), batch))
        for optimizer in self.optimizers() * (batch_idx % 2):
            optimizer.step()

    def configure_optimizers(self):
        parts = (self.model.head, self.model.blocks)
        return [torch.optim.SGD(part.parameters(), lr=0.01) for part in parts]


def solo_two_optimizers_make_one_step_and_a_broken_counter_stops_nothing():
    callback = GreenTrainCallback(**MEASURE, count_tokens=lambda batch: batch["missing"])
    trainer = fit(TwoOptimizers(), [callback], max_epochs=1)
    report = report_of(callback.monitor, failures=1)
    assert (trainer.global_step, report.steps, report.total_steps) == (10, 5, None)


def solo_is_reused_after_an_error_and_pickles_while_it_runs():
    callback, copies = GreenTrainCallback(**MEASURE, total_steps=50, name="cell"), []

    def interrupt(trainer, *_):
        if trainer.global_step == 2:
            copies.extend([pickle.loads(pickle.dumps(callback)), copy.deepcopy(callback)])
            raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        fit(Module(), [callback, LambdaCallback(on_train_batch_end=interrupt)], max_steps=9)
    broken = report_of(callback.monitor)
    assert (broken.status, broken.steps, broken.total_steps) == ("interrupted", 2, 50)
    assert [(item.monitor.settings.name, item.monitor.live) for item in copies] == [
        ("cell", None)
    ] * 2

    trainer = fit(Module(), [callback], max_steps=3)
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(trainer.lightning_module, DataLoader(tokens(40), 4), DataLoader(tokens(4), 4))
    report = report_of(callback.monitor)
    assert report.run_id != broken.run_id
    assert (report.attempts, report.steps, report.carried) == (2, 5, None)


def solo_bad_settings_fail_at_construction():
    with pytest.raises(SettingError, match="Did you mean 'budget'"):
        GreenTrainCallback(budgett="5 kWh")
    with pytest.raises(SettingError, match="count_tokens"):
        GreenTrainCallback(count_tokens=512)


def solo_trainer_example():
    shared.run_example("train_lightning")


def solo_fabric_example():
    first, second = shared.run_example("train_fabric")
    assert first.tokens == first.steps * 2 * 8 * 32
    assert second.tokens == pytest.approx(second.steps * 2 * 8 * 32)


def pair_ddp_stops_together_and_resumes():
    stop_and_resume()


def pair_ddp_switches_to_bf16():
    switch()


class TensorParallel(Module):
    def configure_model(self):
        plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
        parallelize_module(self.model.blocks[0].think, self.device_mesh["tensor_parallel"], plan)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, foreach=False)


def pair_tensor_parallel_ranks_count_a_token_once():
    callback = GreenTrainCallback(**REFUSE)
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    fit(TensorParallel(), [callback], max_epochs=1, strategy=strategy, enable_checkpointing=False)
    report = report_of(callback.monitor)
    assert (report.steps, report.tokens, report.samples) == (10, 40 * 8, 40)
    assert report.throughput.parameters == model_workload(Module()).parameters
    assert "exchange activations" in refusal(report)


def pair_fabric_accumulates_logs_and_switches():
    logger = FabricLogger("logs", version=0)
    fabric = lightning.Fabric(**placed(), loggers=logger)
    fabric.launch()
    model = TinyTransformer(width=16, layers=1)
    types = TypeLog(model.head[1])
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    batch, steps = tokens(2 + fabric.global_rank), 0
    losses = []
    with shared.no_waiting(), FabricMonitor(fabric, model, **SWITCH) as monitor:
        while not types.enough():
            for last in (False, False, True):
                loss = next_character_loss(model(batch), batch)
                fabric.backward(loss / 3)
                if last:
                    optimizer.step()
                    optimizer.zero_grad()
                monitor.step(batch=batch)
            steps += 1
            losses.append(loss.detach())
        fabric.log("loss", loss, step=steps)
    types.check(monitor)
    report = report_of(monitor)
    assert (report.steps, report.tokens) == (steps, steps * 3 * (2 + 3) * 8)
    assert [report.training_loss.points[0].loss] == pytest.approx(
        shared.mean_over_ranks(losses[:1])
    )
    if fabric.is_global_zero:
        logger.save()
        (row,) = logged(logger)
        assert float(row["loss"]) > 0
        assert 0 < float(row["greentrain/gpu_kwh"]) <= report.energy.gpu_joules / 3.6e6


def solo_the_manuals_trainer_sample():
    shared.check_sample("Lightning", 96, module=Module(), loader=DataLoader(tokens(40), 4))


def solo_the_manuals_fabric_sample():
    fabric = lightning.Fabric(**placed())
    train_step = shared.train_step_with(fabric.backward)
    shared.check_sample("Fabric", 96, fabric=fabric, train_step=train_step, **shared.small_model())


def solo_sees_a_slow_loader_and_the_real_precision():
    callback, module = GreenTrainCallback(**MEASURE), Module()
    module.training_step = lambda batch: next_character_loss(module.model(batch), batch)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"max_steps": 6, "precision": "bf16-mixed", "enable_checkpointing": False}
    trainer = lightning.Trainer(callbacks=[callback], **placed(), **quiet, **options)
    trainer.fit(module, DataLoader(tokens(40), 4, collate_fn=shared.slowly(torch.stack)))
    shared.check_waits_and_bf16_were_seen(callback.monitor)


class Scheduled(Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.rates, chained = shared.RateLog(optimizer), torch.optim.lr_scheduler.ExponentialLR
        return [optimizer], [{"scheduler": chained(optimizer, 0.5), "interval": "step"}]


def pair_anneals_and_keeps_a_checkpoint_that_a_larger_budget_goes_on_from():
    schedule, module = [0.01 * 0.5**step for step in range(12)], Scheduled()
    callback = shared.told_to_stop_at(8, GreenTrainCallback(**shared.ANNEAL))
    saver, shown = ModelCheckpoint("saved", every_n_train_steps=1), LearningRateMonitor("step")
    options = {"rows": 96, "max_steps": 12, "limit_val_batches": 0, "log_every_n_steps": 1}
    with shared.cooling():
        fit(module, [callback, saver, shown], logger=CSVLogger("logs"), **options)
    expected = [rate * scale for rate, scale in zip(schedule, shared.SCALES, strict=False)]
    assert module.rates == shown.lrs["lr-SGD"] == pytest.approx(expected)
    report_of(callback.monitor)

    callback, module = GreenTrainCallback(**shared.ANNEAL), Scheduled()
    fit(module, [callback], ckpt_path="saved/before-cooldown-step3.ckpt", **options)
    assert module.rates == schedule[3:] and report_of(callback.monitor).status == "completed"


def solo_a_stop_validates_first_if_a_metric_chooses_the_best():
    """In mid-epoch, at an epoch's end, and in an epoch in which no validation is due."""
    for stop, every in ((5, 1), (4, 1), (5, 2)):
        callback, module = shared.told_to_stop_at(stop, GreenTrainCallback(**MEASURE)), Module()
        saver = ModelCheckpoint(f"saved-{stop}-{every}", monitor="val_loss", save_last=True)
        options = {"max_steps": 20, "check_val_every_n_epoch": every}
        trainer = fit(
            module, [callback, saver], data=(tokens(4).repeat(2, 1), tokens(4)), **options
        )
        assert module.validations == (stop - 1) // (2 * every) + 1
        last = torch.load(callback.stop_checkpoint)
        assert last["global_step"] == torch.load(saver.best_model_path)["global_step"] == stop
        assert last["callbacks"][saver.state_key]["best_model_path"] == saver.best_model_path
        assert trainer.check_val_every_n_epoch == every
        report_of(callback.monitor)
    steps = []
    spy = LambdaCallback(on_train_batch_end=lambda trainer, *_: steps.append(trainer.global_step))
    fit(Module(), [spy], rows=8, max_epochs=4, ckpt_path=callback.stop_checkpoint)
    assert steps == [6, 7, 8]


def solo_fabric_anneals():
    fabric, model = lightning.Fabric(**placed()), torch.nn.Linear(2, 2)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = fabric.setup(model, inner)
    shared.check_annealed(partial(FabricMonitor, fabric, model), inner, optimizer.step)
