"""Lightning Fabric, and what a Lightning strategy says of the run, under a Trainer too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from greentrain.integrations.loop import LoopMonitor
from greentrain.integrations.monitor import FIXED_BY, Fixed

_FIXED_STRATEGIES = {"DeepSpeedStrategy": "deepspeed", "AxonnStrategy": "axonn"}


class FabricMonitor(LoopMonitor):
    """Make it after `fabric.setup`, and put it in the state given to `fabric.save` and `load`."""

    def __init__(self, fabric: Any, model: Any, **settings: Any) -> None:
        super().__init__(fabric, **settings)
        self._module = getattr(model, "module", model)
        self._stepped = False
        self._changes.hook(fabric.strategy, "optimizer_step", self._optimizer_step)
        self._changes.hook(fabric, "save", self.as_phase("checkpoint"))
        self._log_energy_with("log_dict", "metrics")
        self._see_loss_in_backward("tensor")
        # Fabric leaves it to the loop to scale a micro-batch's loss, which DeepSpeed does itself.
        self._seen_losses_add_up = _engine_of(fabric.strategy) != "deepspeed"

    def _known_settings(self) -> dict[str, float | None]:
        return {"replicas": strategy_replicas(self._host.strategy)}

    def _started(self) -> None:
        strategy = self._host.strategy
        self._stepped = False
        fixed = fixed_precision(strategy, strategy.precision.precision)
        self.watch_model(self._module, fixed=fixed)

    def _optimizer_step(
        self, inner: Callable[..., Any], /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Under DeepSpeed it is the engine, which is stepped at every micro-batch.
        at_boundary = getattr(optimizer, "is_gradient_accumulation_boundary", None)
        self._stepped |= at_boundary() if at_boundary else True
        return inner(optimizer, *args, **kwargs)

    def _optimizer_stepped(self) -> bool:
        stepped, self._stepped = self._stepped, False
        return stepped


def strategy_replicas(strategy: Any) -> int:
    """Ranks that the strategy's sampler does not tell apart are given the same batches."""
    sampler = getattr(strategy, "distributed_sampler_kwargs", None)
    return int(strategy.world_size // sampler["num_replicas"]) if sampler else 1


def _engine_of(strategy: Any) -> str | None:
    names = (_FIXED_STRATEGIES.get(kind.__name__) for kind in type(strategy).__mro__)
    return next(filter(None, names), None)


def fixed_precision(strategy: Any, precision: str) -> Fixed | None:
    """Why bf16 cannot be switched on, if it cannot."""
    if engine := _engine_of(strategy):
        return FIXED_BY[engine]
    return None if precision == "32-true" else Fixed(f"Lightning already runs in {precision}")
