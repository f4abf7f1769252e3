"""AxoNN's pipeline engine and its tensor-parallel layers. Under Fabric, use FabricMonitor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from axonn import axonn, config

from greentrain.core.errors import StartError
from greentrain.integrations.loop import LoopMonitor
from greentrain.integrations.monitor import FIXED_BY


class AxonnMonitor(LoopMonitor):
    """Make it after `ax.init` and the data loader, with the pipeline engine or with the model.

    Call `step` after each `forward_backward_optimizer`, whose batch it counts by itself. Without
    the engine, call it after each micro-batch, with `accumulating=True` for all but a step's last.
    """

    def __init__(self, engine_or_model: Any, **settings: Any) -> None:
        super().__init__(engine_or_model, **settings)
        self._accumulating = False
        hooked = self._changes.hook(engine_or_model, "forward_backward_optimizer", self._run_batch)
        self._module = engine_or_model.model if hooked else engine_or_model
        self._counts_by_itself = hooked

    def step(
        self,
        tokens: Any = None,
        loss: Any = None,
        samples: Any = None,
        *,
        batch: Any = None,
        accumulating: bool = False,
    ) -> None:
        self._accumulating = accumulating
        super().step(tokens, self._if_last_stage(loss), samples, batch=batch)

    def _if_last_stage(self, loss: Any) -> Any:
        """The engine returns 0 on every other."""
        has_loss = self.running and config.inter_layer_parallel_rank == config.G_inter - 1
        return loss if has_loss else None

    def _run_batch(
        self,
        inner: Callable[..., Any],
        /,
        batch: Any,
        labels: Any,
        optimizer: Any,
        eval_mode: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if eval_mode:
            with self.phase("eval"):
                loss = inner(batch, labels, optimizer, eval_mode, *args, **kwargs)
            self.evaluated(self._if_last_stage(loss))
            return loss
        self.add_micro_batch(batch)
        loss = inner(batch, labels, optimizer, eval_mode, *args, **kwargs)
        self._see_loss(self._if_last_stage(loss))
        return loss

    def _known_settings(self) -> dict[str, float | None]:
        if not axonn.is_initialized:
            raise StartError("AxoNN is not initialised; call ax.init() before starting the monitor")
        # By default each rank brings its own batch, and the layers exchange them. AxoNN's own data
        # loader, and layers in expert mode, give one batch to all rows and columns.
        shares_batches = hasattr(config, "global_batch_size") or any(
            getattr(module, "expert_mode", False) for module in self._module.modules()
        )
        grid = config.G_intra_r * config.G_intra_c if shares_batches else 1
        return {
            "replicas": config.G_inter * grid,
            "stage": getattr(config, "inter_layer_parallel_rank", None),
        }

    def _started(self) -> None:
        self.watch_model(self._module, fixed=FIXED_BY["axonn"], parts=config.G_inter)

    def _optimizer_stepped(self) -> bool:
        return not self._accumulating
