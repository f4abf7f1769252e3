"""torchtitan's Trainer: a recipe ends with `return monitored(config, budget="5 MWh")`."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from torch import distributed
from torch.distributed.checkpoint.api import CheckpointException

from greentrain.core.errors import SettingError
from greentrain.integrations.callback import MonitorCallback
from greentrain.integrations.hooks import Changes
from greentrain.integrations.monitor import STATE_KEY
from greentrain.training.log import inform

Config = TypeVar("Config")
Method = Callable[..., Any]
_FIXED = "torchtitan fixes the types as it builds the model; set them in the recipe"


def monitored(config: Config, **settings: Any) -> Config:
    """A copy of a recipe's config, whose trainer runs under a Monitor with these settings.

    The trainer's attribute `greentrain` has that Monitor as `monitor`.
    """
    hooks = TitanHooks(**settings)

    def build(own: Any, **parts: Any) -> Any:
        hooks.check(own)
        trainer = plain.build(own, **parts)
        trainer.greentrain = copy.deepcopy(hooks)
        trainer.greentrain.attach(trainer)
        return trainer

    # Of the config's own class, so that the trainers derived from torchtitan's work too.
    plain: Any = type(config)
    config = copy.copy(config)
    config.__class__ = type(plain.__name__, (plain,), {"__slots__": (), "build": build})
    return config


class TitanHooks(MonitorCallback):
    """torchtitan has no callbacks, so this wraps the methods that its loop calls."""

    def check(self, config: Any) -> None:
        if not hasattr(config, "checkpointer"):
            raise SettingError("monitored() takes the Trainer.Config of torchtitan 0.4 or later")
        settings, saves = self.monitor.settings, config.checkpointer
        stops = settings.budget and settings.on_exhausted == "stop"
        limit = "budget" if stops else "allowance" if settings.allowance else None
        if limit and not settings.reserve and (saves is None or saves.load_only):
            raise SettingError(
                f"{limit}: the recipe saves no checkpoints, so a stop would lose the model. Set "
                "config.checkpointer, or reserve='0 J' if there is nothing to keep"
            )
        if settings.anneal and config.optim.enable_cuda_graph:
            raise SettingError(
                "anneal: the optimizer's CUDA graph would keep the old learning rate. "
                "Turn off config.optim.enable_cuda_graph"
            )

    def attach(self, trainer: Any) -> None:
        self._trainer, self._engine = trainer, trainer.engine
        self._state = _CheckpointState(self)
        train = trainer.train

        def monitored_train() -> Any:
            self._changes.hook(self._engine, "load_checkpoint", self._load_and_begin)
            try:
                result = train()
            except BaseException as error:
                self._finish(error)
                raise
            self._finish()
            return result

        trainer.train = monitored_train

    def _load_and_begin(self, load: Method, /) -> Any:
        trainer, engine, hook = self._trainer, self._engine, self._changes.hook
        checkpointer = getattr(engine, "checkpointer", None)
        self._state.loaded = self._state.kept_step = None
        with Changes() as loading:
            loading.hook(checkpointer, "_load_checkpoint", self._state.load_too)
            loaded = load()
        step, saved = engine.num_completed_steps, self._state.loaded
        layout = engine.parallelism_context
        monitor = self._begin(
            step,
            saved,
            replicas=layout.non_data_parallel_size,
            total_steps=trainer.config.training.steps,
            stage=layout.get_mesh("pp").get_local_rank() if layout.pp_enabled else None,
        )
        monitor.resume_at(step, saved)
        for name in monitor.settings.precisions[1:]:
            monitor.refuse_precision(name, _FIXED)
        monitor.describe_model(engine.num_flops_per_token, engine.model_param_count)
        hook(trainer, "train_step", self._train_step)
        hook(trainer, "should_continue_training", self._goes_on)
        hook(trainer.metrics_processor, "log", self._log)
        if checkpointer:
            self._changes.set(
                checkpointer, "states", checkpointer.states | {STATE_KEY: self._state}
            )
            hook(checkpointer, "_should_save", self._should_save)
            hook(checkpointer, "save", self._save)
            hook(checkpointer, "_is_purge_exempt", self._is_kept)
        if validation := trainer.config.validator:
            hook(trainer.validator, "validate", monitor.as_phase("eval"))
            hook(trainer.validator, "should_validate", self._should_validate)
            size = getattr(validation, "steps", 0) / trainer.gradient_accumulation_steps
            self._expect_evaluation(validation.freq, size)
        return loaded

    def _train_step(self, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
        engine, monitor = self._engine, self.monitor
        before = engine.ntokens_seen
        result = inner(*args, **kwargs)
        with monitor.guard("Counting a batch's tokens"):
            layout = engine.parallelism_context
            # The engine has a rank's part of each sequence, and its share of the job's mean loss.
            tokens = (engine.ntokens_seen - before) * layout.cp
            ranks = layout.dp_replicate * layout.dp_shard * layout.cp
            monitor.add_micro_batch(tokens=tokens)
            monitor.add_loss(engine.loss if engine.pp_has_last_stage else None, ranks)
        monitor.end_step()
        return result

    def _goes_on(self, inner: Method, /) -> bool:
        goes_on = bool(inner()) and not self.monitor.should_stop
        if not goes_on:  # before the Trainer's closing sleep, which no reserve covers
            self.monitor.end(None)
        return goes_on

    def _cuts_short(self) -> bool:
        steps = self._engine.num_completed_steps
        return bool(self.monitor.should_stop and steps < self._trainer.config.training.steps)

    def _should_save(self, inner: Method, /, *args: Any, **kwargs: Any) -> bool:
        """A stop is not passed off as the last step, whose checkpoint has only the weights."""
        is_ours = self._cuts_short() or self.monitor.should_save
        return inner(*args, **kwargs) or (is_ours and not self._engine.checkpointer.load_only)

    def _save(self, inner: Method, /, step: int, last_step: bool = False) -> Any:
        checkpointer, monitor = self._engine.checkpointer, self.monitor
        if not checkpointer._should_save(step, last_step):
            return inner(step, last_step)
        is_last = last_step or self._cuts_short()
        if is_kept := monitor.should_save and not is_last:
            self._state.kept_step = step
        # The copy that begins a save in the background must not size the reserve.
        waits = getattr(self._trainer.config.checkpointer, "async_mode", None) == "disabled"
        with monitor.phase("checkpoint" if is_last or waits else "staging"):
            saved = inner(step, last_step)
            if is_last:
                checkpointer.maybe_wait_for_staging()
                checkpointer.maybe_wait_for_saving()
        if is_kept and distributed.get_rank() == 0 and not monitor.settings.quiet:
            inform(f"Saved step {step}; with a larger budget, pass --resume-step {step}.")
        return saved

    def _is_kept(self, inner: Method, /, step: int) -> bool:
        return step == self._state.kept_step or inner(step)

    def _should_validate(self, inner: Method, /, step: int) -> bool:
        return not self._cuts_short() and inner(step)  # the reserve covers a checkpoint only

    def _log(self, inner: Method, /, *args: Any, extra_metrics: Any = None, **kwargs: Any) -> Any:
        with self.monitor.guard("Logging energy"):
            scale = self.monitor.lr_scale  # the step is logged before it has ended
            extra_metrics = self.monitor.metrics() | {
                name: value * scale if name.startswith("lr/") else value
                for name, value in (extra_metrics or {}).items()
            }
        return inner(*args, extra_metrics=extra_metrics, **kwargs)


class _CheckpointState:
    """The monitor's state as one text, since a checkpoint loads only the keys that it expects."""

    def __init__(self, hooks: MonitorCallback) -> None:
        self._hooks = hooks
        self.loaded: dict[str, Any] | None = None
        self.kept_step: int | None = None  # of the checkpoint from before a cooldown

    def state_dict(self) -> dict[str, str]:
        monitor = self._hooks.monitor
        state = monitor.saved_state() if monitor.running else None
        return {"json": json.dumps([state, self.kept_step])}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self.loaded, self.kept_step = json.loads(state["json"])

    def load_too(self, inner: Method, /, states: Any, *args: Any, **kwargs: Any) -> None:
        """In a load of its own, which may fail: older checkpoints have no such state."""
        inner(states, *args, **kwargs)
        if "train_state" in states:
            with suppress(Exception, CheckpointException):
                inner({STATE_KEY: self}, *args, **kwargs)
