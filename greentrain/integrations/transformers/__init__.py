"""The Transformers Trainer: `Trainer(..., callbacks=[GreenTrainCallback(budget="50 kWh")])`."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl
from transformers.trainer_utils import has_length

from greentrain.core.errors import AllowanceSpentError
from greentrain.integrations.accelerate import fixed_precision, parallel_size
from greentrain.integrations.batches import token_shape, unpadded_tokens
from greentrain.integrations.callback import MonitorCallback
from greentrain.integrations.monitor import DATA_PARALLEL, STATE_KEY
from greentrain.integrations.transformers import search
from greentrain.integrations.transformers.cooldown_checkpoint import (
    forget_a_deleted_best,
    save_before_cooldown,
)
from greentrain.integrations.transformers.model_inputs import ModelInputs
from greentrain.integrations.transformers.trainer_loop import ErrorHooks, skip_training
from greentrain.sweeps.trial import cut_of
from greentrain.training.log import warn
from greentrain.training.losses import READING_LOSS

_GENERATED_COST = 3  # in evaluated rows. Generating is most of a training row's work too.


class GreenTrainCallback(MonitorCallback, TrainerCallback):  # type: ignore[misc]
    """Takes the settings of Monitor, and `count_tokens` and `count_samples`, from a batch.

    It is not an ExportableState: the Trainer would replace it by one with the checkpoint's
    settings, and so undo a budget that was raised for the resume.
    """

    _owes_checkpoint = False  # from a stop until it is saved
    _is_trial = False  # of `hyperparameter_search`
    _awaits_score = False  # the search evaluates after the training, and that is part of the run

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, self._owes_checkpoint = _calling_trainer(self), False
        saved = state.stateful_callbacks.get(STATE_KEY)
        self._is_trial, self._awaits_score = search.is_searching(trainer), False
        if self._is_trial:
            search.prepare_trial(trainer)
        try:
            monitor = self._begin(
                state.global_step,
                saved,
                replicas=trainer and _replicas(trainer),
                total_steps=state.max_steps,
            )
        except AllowanceSpentError:
            if not self._is_trial or trainer.hp_search_backend == "wandb":
                raise
            self._skip_trial(trainer, control)
            return
        monitor.resume_at(state.global_step, saved)
        # Resumed at its last step, the Trainer would take one more, beyond `max_steps`.
        control.should_training_stop |= monitor.should_stop or _is_finished(state)
        if trainer is None:
            warn("No Trainer was found, so steps are counted but tokens and phases are not.")
            return
        with monitor.guard("Preparing the Trainer"):
            self._hook_into(trainer)
            forget_a_deleted_best(state)
            monitor.saves_frozen = not hasattr(trainer.model, "peft_config")
            fixed = DATA_PARALLEL if args.n_gpu > 1 else fixed_precision(trainer.accelerator)
            monitor.watch_model(trainer.model, fixed=fixed)
        self._budget_evaluation(trainer)
        if _chooses_the_best(args) or (self._is_trial and monitor.settings.budget):
            monitor.expect_at_stop("eval")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.monitor.end_step(losses_add_up=True)
        if not self._cuts_short(state):
            if self.monitor.should_save and (trainer := _calling_trainer(self)):
                self.monitor.save_before_cooldown(partial(save_before_cooldown, trainer))
            return
        control.should_training_stop = control.should_save = True
        control.should_evaluate = _chooses_the_best(args) and self.monitor.may_evaluate_at_stop()
        self._owes_checkpoint = True
        control.should_log |= args.logging_strategy != "no"
        self._keep_state(state)
        if args.save_total_limit == 1 and (state.best_model_checkpoint or control.should_evaluate):
            self._changes.set(args, "save_total_limit", 2)  # or only the best would be left

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._cuts_short(state):
            # With save_strategy="best", an evaluation that is no better calls the save off.
            control.should_evaluate, control.should_save = False, self._owes_checkpoint

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._owes_checkpoint = False

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer(self) if self._is_trial else None
        if trainer and (cut := cut_of(self.monitor)):
            search.leave_unscored(trainer, cut.ends_sweep)
        if not self._awaits_score:
            self._finish()
        self._keep_state(state)

    def _skip_trial(self, trainer: Any, control: Any) -> None:
        """An exception would end the search, and with it the results so far, on other ranks too."""
        self._is_trial, control.should_training_stop = False, True
        self._changes.set(trainer.args, "eval_on_start", False)
        skip_training(trainer, self._changes)
        search.leave_unscored(trainer, ends_sweep=True)

    def _cuts_short(self, state: Any) -> bool:
        """A stop at the last step changes nothing, so the Trainer ends as usual."""
        return bool(self.monitor.should_stop and state.global_step < state.max_steps)

    def _budget_evaluation(self, trainer: Any) -> None:
        with self.monitor.guard("Estimating the evaluation's cost"):
            if trainer.args.eval_strategy != "no":
                self._expect_evaluation(_evaluation_interval(trainer), _evaluation_size(trainer))
            elif self._is_trial and trainer.eval_dataset is not None:
                self._expect_evaluation(trainer.state.max_steps, _evaluation_size(trainer))

    def _hook_into(self, trainer: Any) -> None:
        """Callbacks are given neither batch nor loss, and are not told when a phase begins."""
        monitor, hook = self.monitor, self._changes.hook
        skips_padding = trainer.args.include_num_input_tokens_seen == "non_padding"
        skips_padding &= monitor.token_counter is None
        model_inputs = ModelInputs(trainer.model, self._changes)
        monitor.sequence_parts = parallel_size(trainer.accelerator, "sp_size")

        def count(batch: Any, samples: int | None = None) -> None:
            tokens = unpadded_tokens(batch) if skips_padding else None
            monitor.add_micro_batch(batch, tokens, samples=samples)

        def training_step(inner: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_counted = True
            with monitor.guard("Counting a batch's tokens"):
                shows_tokens = isinstance(inputs, Mapping) and token_shape(inputs)
                if is_counted := bool(shows_tokens) or monitor.token_counter is not None:
                    count(inputs)
                else:
                    model_inputs.begin()
            loss = inner(model, inputs, *args, **kwargs)
            with monitor.guard("Counting a batch's tokens"):
                for batch in (batches := model_inputs.take()):
                    count(batch, samples=0 if monitor.sample_counter else None)
                if not is_counted and (monitor.sample_counter or not batches):
                    monitor.add_micro_batch(inputs)  # it has samples, such as images, but no tokens
            monitor.add_loss(loss)
            return loss

        def save_checkpoint(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._keep_state(trainer.state)
            with monitor.phase("checkpoint"):
                return inner(*args, **kwargs)

        def evaluate(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with monitor.phase("eval"):
                metrics = inner(*args, **kwargs)
            if kwargs.get("metric_key_prefix", "eval") == "eval":  # not one of several data sets
                with monitor.guard(READING_LOSS):
                    monitor.evaluated(_held_out_loss(metrics, trainer.args.metric_for_best_model))
            self._budget_evaluation(trainer)
            return metrics

        def score(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            is_last, self._awaits_score = self._awaits_score, False
            if not is_last:
                return inner(*args, **kwargs)
            try:
                return inner(*args, **kwargs)
            finally:
                self._finish(sys.exc_info()[1])

        hook(trainer, "training_step", training_step)
        hook(trainer, "_save_checkpoint", save_checkpoint)
        hook(trainer, "_tune_save_checkpoint", save_checkpoint)
        hook(trainer, "evaluate", evaluate)
        hook(trainer, "evaluate", score)
        hook(trainer, "log", partial(self._log, trainer))
        if monitor.should_stop:
            self._changes.set(trainer.args, "eval_on_start", False)
        if monitor.should_stop or _is_finished(trainer.state):
            skip_training(trainer, self._changes)
        ErrorHooks(trainer, self._finish).install(self._changes)

    def _log(self, trainer: Any, inner: Any, /, logs: Any, *args: Any, **kwargs: Any) -> Any:
        """In `on_log` it would be too late: the reporting callbacks come before the user's."""
        with self.monitor.guard("Logging energy"):
            if "train_runtime" in logs:  # the closing entry, which should hold the final totals
                is_unscored = self._is_trial and getattr(trainer, "objective", 0) is None
                self._awaits_score = is_unscored and cut_of(self.monitor) is None
                if not self._awaits_score:
                    self.monitor.end(None)
            if logs.get("learning_rate") is not None:
                logs["learning_rate"] *= self.monitor.last_lr_scale
            if "loss" in logs or "train_runtime" in logs:
                logs.update(self.monitor.metrics())
        return inner(logs, *args, **kwargs)

    def _keep_state(self, state: Any) -> None:
        state.stateful_callbacks[STATE_KEY] = self.monitor.saved_state()


def _held_out_loss(metrics: Mapping[str, Any], best_by: str | None) -> Any:
    """Of several data sets: that which picks the best model, or else the first."""
    losses = [key for key in metrics or () if key.startswith("eval_") and key.endswith("_loss")]
    keys = ("eval_loss", best_by, f"eval_{best_by}", *losses)
    return next((metrics[key] for key in keys if key in losses), None)


def _chooses_the_best(args: Any) -> bool:
    return bool(args.metric_for_best_model is not None and args.eval_strategy != "no")


def _is_finished(state: Any) -> bool:
    return bool(0 < state.max_steps <= state.global_step)


def _calling_trainer(callback: Any) -> Any:
    """The Trainer passes its callbacks everything but itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            handler = getattr(owner, "__dict__", {}).get("callback_handler")
            if any(item is callback for item in getattr(handler, "callbacks", ())):
                return owner
        frame = frame.f_back
    return None


def _evaluation_interval(trainer: Any) -> float:
    """In steps. If the next evaluation is delayed, or is the final one, then its own step."""
    args, state, loader = trainer.args, trainer.state, trainer.callback_handler.train_dataloader
    every, delay = state.eval_steps, args.eval_delay or 0
    if args.eval_strategy == "epoch":
        batches = len(loader) if has_length(loader) else 0
        every = math.ceil(batches / args.gradient_accumulation_steps) or state.max_steps
        delay *= every
    regular = (state.global_step // every + 1) * every
    step = max(regular, math.ceil(delay / every) * every)
    if step > state.max_steps:
        if delay > state.max_steps or not _evaluates_at_the_end(args, state):
            return math.inf
        step = state.max_steps
    return float(every if step == regular else step)


def _evaluates_at_the_end(args: Any, state: Any) -> bool:
    """Older releases do so only at a multiple of `eval_steps`, so ask the Trainer's rule."""
    last, control = copy.copy(state), TrainerControl()
    last.global_step = state.max_steps
    DefaultFlowCallback().on_step_end(args, last, control)
    return bool(control.should_evaluate or args.eval_strategy == "epoch")


def _evaluation_size(trainer: Any) -> float:
    """The evaluation's rows over those of a training step."""
    data, args = trainer.eval_dataset, trainer.args
    parts = data.values() if isinstance(data, Mapping) else [data]
    rows = sum(len(part) if has_length(part) else math.inf for part in parts)
    if generations := getattr(trainer, "num_generations", None):  # rows for each prompt, in GRPO
        rows *= (getattr(trainer, "num_generations_eval", None) or generations) * _GENERATED_COST
    step_rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return float(rows * _replicas(trainer) / step_rows)


def _replicas(trainer: Any) -> int:
    """Context-parallel ranks are given the whole sequence; sequence-parallel ones, their part."""
    accelerator = trainer.accelerator
    tensor = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
    return int(tensor * parallel_size(accelerator, "cp_size"))
