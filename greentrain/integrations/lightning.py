"""Lightning's Trainer: `Trainer(callbacks=[GreenTrainCallback(budget="50 kWh")])`."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from greentrain.integrations.callback import MonitorCallback
from greentrain.integrations.fabric import FabricMonitor, fixed_precision, strategy_replicas
from greentrain.integrations.monitor import STATE_KEY
from greentrain.sweeps import current_trial, inherit
from greentrain.sweeps.trial import Trial
from greentrain.training.annealing.annealer import BEFORE_COOLDOWN
from greentrain.training.log import inform, warn
from greentrain.training.losses import READING_LOSS

# The same code is published under two names, and a Trainer takes only its own Callback class.
if TYPE_CHECKING or (
    "lightning" in sys.modules
    or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["FabricMonitor", "GreenTrainCallback"]
_VAL_LOSS = re.compile(
    r"((val|valid|validation|eval)[_/ .-]loss|loss[_/ .-](val|valid|validation|eval))"
    r"(_epoch)?(/dataloader_idx_0)?",
    re.IGNORECASE,
)


class GreenTrainCallback(MonitorCallback, Callback):  # type: ignore[misc]
    """Takes the settings of Monitor, and `count_tokens` and `count_samples`, from a batch."""

    _restored: Mapping[str, Any] | None = None
    _trial: Trial | None = None  # under "ddp_spawn" and "ddp_fork", the ranks cannot find it
    _global_step = 0
    _has_validated = False
    _stale_metrics: dict[str, Any] | None = None  # while a stop waits for its validation
    stop_checkpoint: str | None = None
    """The checkpoint that was written when the budget or the time limit stopped the training."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._trial = _trial_for_children()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trial": _trial_for_children()}

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        if self._restored or self.monitor.live is None:
            return dict(self._restored or {})
        return self.monitor.saved_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restored = None
        inherit(self._trial)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # With manual optimization, global_step counts each optimizer, so it is not our step.
        automatic = pl_module.automatic_optimization
        state, self._restored = self._restored, None
        monitor = self._begin(
            trainer.global_step,
            state,
            replicas=strategy_replicas(trainer.strategy),
            total_steps=trainer.estimated_stepping_batches if automatic else None,
        )
        monitor.resume_at(
            trainer.global_step if automatic or not trainer.global_step else None, state
        )
        self._global_step = trainer.global_step
        self._has_validated, self._stale_metrics, self.stop_checkpoint = False, None, None
        with monitor.guard("Preparing the Trainer"):
            fixed = fixed_precision(trainer.strategy, trainer.precision)
            monitor.watch_model(pl_module, fixed=fixed, switched=list(_layers(pl_module)))
            self._changes.hook(trainer, "save_checkpoint", monitor.as_phase("checkpoint"))
            self._changes.hook(
                trainer.fit_loop.epoch_loop.val_loop, "run", monitor.as_phase("eval")
            )
            for item in trainer.callbacks:  # a LearningRateMonitor
                self._changes.hook(item, "_extract_stats", self._with_true_rates)
        with monitor.guard("Estimating the validation's cost"):
            if trainer.enable_validation and _choosers(trainer):
                monitor.expect_at_stop("eval", "checkpoint")
            self._expect_evaluation(_steps_between_validations(trainer), _validation_size(trainer))
        if monitor.should_stop:
            self._ask_to_stop(trainer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        monitor = self.monitor
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        monitor.add_micro_batch(batch)
        # Lightning divides the loss by this, also in an epoch's last step of fewer batches.
        monitor.add_loss(loss, scale=trainer.accumulate_grad_batches)
        if trainer.global_step == self._global_step:
            return
        self._global_step = trainer.global_step
        monitor.end_step()
        with monitor.guard("Logging energy"):
            if trainer._logger_connector.should_update_logs:
                self._log(trainer)
        if monitor.should_stop and self.stop_checkpoint is None and not _is_last_step(trainer):
            validates = monitor.may_evaluate_at_stop() and trainer.enable_validation
            self._ask_to_stop(trainer, validates)
            if not validates:
                self._save_at_stop(trainer)
        elif monitor.should_save:
            monitor.save_before_cooldown(partial(_save_as, trainer, BEFORE_COOLDOWN))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._has_validated = True
        with self.monitor.guard(READING_LOSS):
            logged = trainer.callback_metrics if self.monitor.running else {}
            self.monitor.evaluated(
                next((logged[k] for k in logged if _VAL_LOSS.fullmatch(k)), None)
            )
        if (stale := self._stale_metrics) is not None:
            self._stale_metrics = None
            for item in _choosers(trainer):  # whether or not it is due
                if trainer.callback_metrics.get(item.monitor) is not stale.get(item.monitor):
                    item._save_topk_checkpoint(trainer, item._monitor_candidates(trainer))
            self._save_at_stop(trainer)  # after those, so that it knows of the best

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stale_metrics is not None:  # there was no batch to validate on
            self._stale_metrics = None
            self._save_at_stop(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        # ModelCheckpoint may still save, so the run ends only with the fit.
        with self.monitor.guard("Logging energy"):
            self._log(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning leaves on SIGTERM by a SystemExit without a code, which would pass for success.
        self._finish(InterruptedError())

    def _finish(self, error: BaseException | None = None) -> None:
        super()._finish(error)
        if self._trial:
            self._trial.tell_parent()

    def _log(self, trainer: Any) -> None:
        if trainer.loggers and (metrics := self.monitor.metrics()):
            # Not self.log, which would copy each number to the device and back.
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _with_true_rates(self, inner: Callable[..., Any], /, trainer: Any, *args: Any) -> Any:
        with self.monitor.true_rates(trainer.optimizers):
            return inner(trainer, *args)

    def _ask_to_stop(self, trainer: Any, validates: bool = False) -> None:
        trainer.should_stop = True
        with self.monitor.guard("Stopping the Trainer"):
            self._changes.set(trainer.fit_loop, "min_epochs", 0)
            self._changes.set(trainer.fit_loop.epoch_loop, "min_steps", None)
            if validates:
                self._stale_metrics = dict(trainer.callback_metrics)
                self._changes.set(trainer, "check_val_every_n_epoch", 1)
                for item in _savers(trainer):  # they would save before the validation, or twice
                    item._last_global_step_saved = trainer.global_step
            # Else a stop sets off a validation that no budget has allowed for. Only the first is
            # let through, since callbacks that watch its metrics raise if there are none.
            elif self._has_validated:
                self._changes.set(trainer, "limit_val_batches", 0)

    def _save_at_stop(self, trainer: Any) -> None:
        """A failure to save is Lightning's to raise: other ranks wait for this one in it."""
        savers = _savers(trainer)
        self.stop_checkpoint = path = _save_as_last(trainer, savers[0] if savers else None)
        for item in savers:
            if item.monitor is None and item.save_top_k:
                item.best_model_path = path
            if item.monitor is None or self._has_validated:
                # Skip its own save: the reserve covers one, and its metric is of older weights.
                item._last_global_step_saved = trainer.global_step
        if trainer.is_global_zero and not self.monitor.settings.quiet:
            inform(f"Saved {path}; pass it to fit() as ckpt_path to go on.")


def _trial_for_children() -> Trial | None:
    if trial := current_trial():
        trial.warn = warn
    return trial


def _is_last_step(trainer: Any) -> bool:
    epoch_ends = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return bool(epoch_ends or 0 <= trainer.max_steps <= trainer.global_step)


def _steps_between_validations(trainer: Any) -> float:
    """Infinite if there are none, or they go by the clock or by data of unknown length."""
    if not (trainer.enable_validation and trainer.val_check_batch):
        return math.inf
    epochs, batches = trainer.check_val_every_n_epoch, trainer.val_check_batch
    if epochs:  # batches are counted anew in each epoch
        batches = min(batches if epochs == 1 else math.inf, trainer.num_training_batches)
    steps = batches / trainer.accumulate_grad_batches
    return (epochs or 1) * math.ceil(steps) if steps < math.inf else math.inf


def _validation_size(trainer: Any) -> float:
    """Validation rows per training step's rows. Batches stand in for rows of unknown number."""
    rows = getattr(trainer.train_dataloader, "batch_size", None)
    loaders = getattr(trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", ())
    batches = sum(
        count * ((getattr(loader, "batch_size", None) or rows) / rows if rows else 1)
        for count, loader in zip(trainer.num_val_batches, loaders, strict=False)
    )
    return float(batches / trainer.accumulate_grad_batches)


def _savers(trainer: Any) -> list[Any]:
    return [item for item in trainer.checkpoint_callbacks if hasattr(item, "save_last")]


def _choosers(trainer: Any) -> list[Any]:
    """The ModelCheckpoints that choose by a metric."""
    return [item for item in _savers(trainer) if item.monitor is not None and item.save_top_k]


def _save_as(trainer: Any, name: str) -> str:
    """Beside a ModelCheckpoint's files. It does not know of this one, and so never removes it."""
    folder = next((item.dirpath for item in _savers(trainer)), trainer.default_root_dir)
    # Not pathlib, since the folder may be a URL.
    path = os.path.join(folder, f"{name}-step{trainer.global_step}.ckpt")  # noqa: PTH118
    trainer.save_checkpoint(path, weights_only=False)
    return path


def _save_as_last(trainer: Any, saver: Any) -> str:
    """Under a name that `fit(ckpt_path="last")` finds. `saver` is the ModelCheckpoint, if any."""
    save_last = saver and not saver.save_weights_only and saver.save_last
    if save_last is not True:
        path = _save_as(trainer, "last")
        if not save_last:
            return path
        saver._last_checkpoint_saved = path  # what save_last="link" points to
    saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
    return str(saver.last_model_path)


def _layers(module: Any) -> Iterator[Any]:
    """The modules to switch. training_step seldom calls forward, and its loss must stay fp32."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from _layers(child)
        elif any(parameter.dtype == torch.float32 for parameter in child.parameters()):
            yield child
