"""DeepSpeed's engines: ZeRO at any stage, tensor parallelism, and the pipeline engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from greentrain.integrations.loop import LoopMonitor
from greentrain.integrations.monitor import FIXED_BY, STATE_KEY
from greentrain.training.annealing.annealer import BEFORE_COOLDOWN


class DeepSpeedMonitor(LoopMonitor):
    """Make it after `deepspeed.initialize`, and before `engine.load_checkpoint`.

    Call `step` after each `engine.step()`, or after each `train_batch` of a pipeline. A pipeline's
    tokens are counted as its first stage reads them.
    """

    def __init__(self, engine: Any, **settings: Any) -> None:
        super().__init__(engine, **settings)
        self._global_steps = engine.global_steps
        self._logged_time = 0.0
        self._save_dir: Any = None
        self._changes.hook(engine, "save_checkpoint", self._save)
        self._changes.hook(engine, "load_checkpoint", self._load)
        self._counts_by_itself = self._changes.hook(engine, "_next_batch", self._next_batch)
        self._changes.hook(engine, "eval_batch", self._eval_batch)
        self._changes.hook(engine, "train_batch", self._train_batch)
        self._see_loss_in_backward("loss")

    def end_step(self, losses_add_up: bool = False) -> None:
        if self._step_samples is None and not self._counts_by_itself:  # no batch was given
            engine = self._host
            rows = engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps()
            self.add_micro_batch(samples=rows)
        super().end_step(losses_add_up)
        with self.guard("Logging energy"):
            self._log()
        if self._annealer.should_save:
            self._save_before_cooldown()

    @property
    def should_save(self) -> bool:
        """Never: the engine has all that a checkpoint needs, so the monitor saves it."""
        return False

    def _save_before_cooldown(self) -> None:
        """Beside the loop's checkpoints, if it has saved any. Their `latest` stays as it is."""
        folder, tag = self._save_dir or self.run_dir, f"{BEFORE_COOLDOWN}-step{self.steps}"

        def save() -> str:
            self._host.save_checkpoint(str(folder), tag, save_latest=False)
            return f"{folder}/{tag}"

        self.save_before_cooldown(save)

    def _known_settings(self) -> dict[str, float | None]:
        engine = self._host
        scheduler = engine.scheduler_params() or {}
        # Sequence-parallel ranks are each given their own part of the tokens.
        readers = max(engine.dp_world_size, getattr(engine, "seq_dp_world_size", None) or 1)
        return {
            "replicas": torch.distributed.get_world_size() // readers,
            "total_steps": scheduler.get("total_num_steps"),
            "stage": getattr(engine, "stage_id", None),
        }

    def _started(self) -> None:
        self._global_steps = self._host.global_steps
        self.sequence_parts = getattr(self._host, "sequence_parallel_size", None) or 1
        self.resume_at(self._global_steps, None)
        self.watch_model(self._host.module, fixed=FIXED_BY["deepspeed"])

    def _optimizer_stepped(self) -> bool:
        before, self._global_steps = self._global_steps, self._host.global_steps
        return bool(self._global_steps != before)

    def _next_batch(self, inner: Callable[[], Any]) -> Any:
        """Only the first and last stages read data, so the first counts for its whole pipeline."""
        batch, engine = inner(), self._host
        if engine.module.training and engine.is_first_stage():
            self._progress.counts_for = engine.num_stages
            self.add_micro_batch(batch, copies=engine.num_stages)
        return batch

    def _train_batch(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._see_loss(loss := inner(*args, **kwargs))
        return loss

    def _eval_batch(
        self,
        inner: Callable[..., Any],
        /,
        data_iter: Any,
        return_logits: bool = False,
        compute_loss: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with self.phase("eval"):
            result = inner(data_iter, return_logits, compute_loss, *args, **kwargs)
        loss = result[0] if return_logits else result
        if compute_loss and self._host.module.loss_fn is not None and torch.is_tensor(loss):
            self.evaluated(loss)
        return result

    def _save(
        self,
        inner: Callable[..., Any],
        /,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._save_dir = save_dir
        client_state = {**(client_state or {}), STATE_KEY: self.saved_state()}
        with self.phase("checkpoint"):
            return inner(save_dir, tag, client_state, *args, **kwargs)

    def _load(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path, client_state = inner(*args, **kwargs)
        if kwargs.get("load_module_only") and self._host.global_steps == self._global_steps > 0:
            return path, client_state  # other weights in mid-run leave the progress as it is
        self._global_steps = self._host.global_steps
        state = (client_state or {}).get(STATE_KEY)
        # Weights alone, as for fine-tuning, leave the engine at step 0 and begin a new run.
        self.resume_at(self._global_steps, state if self._global_steps else None)
        return path, client_state

    def _log(self) -> None:
        engine, job = self._host, self.live
        if job and job.time != self._logged_time and engine.monitor.enabled:
            self._logged_time = job.time
            events = [
                (name, value, engine.global_samples) for name, value in self.metrics().items()
            ]
            engine.monitor.write_events(events)
