"""Writes the state of a training loop that has shown us only its optimizers.

Nothing here talks to another rank, so a rank that is missing cannot make it hang.
`greentrain run` also loads this file into its command, so it imports nothing of greentrain's.
"""

from __future__ import annotations

import gc
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel


def save(
    folder: str | Path,
    optimizers: list[Any],
    rank: int | None,
    index: int,
    say: Callable[[str], object],
    **more: Any,
) -> None:
    """`rank` is None for a process on its own, which is the node's worker number `index`."""
    parameters = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    modules, schedulers, scalers = _instances(
        torch.nn.Module, torch.optim.lr_scheduler.LRScheduler, getattr(torch.amp, "GradScaler", ())
    )
    models = _models(modules, parameters)
    if any(hasattr(parameter, "ds_id") for model in models for parameter in model.parameters()):
        raise RuntimeError("DeepSpeed's ZeRO 3 hides the model's state")
    name = f"state-{index}.pt" if index else "state.pt"
    if rank is not None:
        group = _replicas(models, optimizers, parameters)
        if group is not None and group.rank() != 0:
            return
        is_whole = group is not None and group.size() == torch.distributed.get_world_size()
        name = "state.pt" if is_whole else f"state-rank{rank}.pt"
    state = {
        **more,
        "models": [_unwrapped(model).state_dict() for model in models if not _gathers(model)],
        "optimizers": [_state_of(each, say) for each in optimizers if not _is_zero(each)],
        "parameters": [parameter.detach() for parameter in parameters],
        "schedulers": _small_states([s for o in optimizers for s in schedulers if _drives(s, o)]),
        "scalers": _small_states(scalers),
    }
    _write(state, Path(folder, name))


def _instances(*kinds: Any) -> list[list[Any]]:
    # Not isinstance, which asks each object for its class: proxies and lazy modules act on that.
    found = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
    return [[item for item in found if issubclass(type(item), kind)] for kind in kinds]


def _models(modules: list[Any], parameters: list[Any]) -> list[Any]:
    """The outermost modules that hold the parameters, in the parameters' order."""
    modules = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in inner]
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    held = [[places[id(p)] for p in root.parameters() if id(p) in places] for root in roots]
    order = sorted((min(found), -len(found), n) for n, found in enumerate(held) if found)
    # An optimizer that works on copies of the weights leads to no module.
    return [roots[n] for *_, n in order] or [
        root for root in roots if any(parameter.requires_grad for parameter in root.parameters())
    ]


def _replicas(models: list[Any], optimizers: list[Any], parameters: list[Any]) -> Any:
    """The group of ranks that hold the same state as this one, if DDP vouches for that."""
    parts = (part for model in models for part in model.modules())
    copied = [part for part in parts if isinstance(part, DistributedDataParallel)]
    groups = {part.process_group for part in copied}
    shared = {
        id(parameter)
        for part in copied
        for name, parameter in part.module.named_parameters()
        if name not in part.parameters_to_ignore and type(parameter) is torch.nn.Parameter
    }
    if len(groups) != 1 or any(map(_is_zero, optimizers)):
        return None
    return groups.pop() if shared >= {id(parameter) for parameter in parameters} else None


def _unwrapped(model: Any) -> Any:
    """So that the keys fit the model as the script built it."""
    if isinstance(model, (DataParallel, DistributedDataParallel)):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _gathers(model: Any) -> bool:
    """The first FSDP's `state_dict` is a collective. Its shards are among the parameters."""
    return any(type(part).__name__ == "FullyShardedDataParallel" for part in model.modules())


def _is_zero(optimizer: Any) -> bool:
    """ZeroRedundancyOptimizer. The one inside it holds this rank's share, and is saved."""
    return hasattr(optimizer, "consolidate_state_dict")


def _drives(scheduler: Any, optimizer: Any) -> bool:
    driven = getattr(scheduler, "optimizer", None)
    return optimizer in (driven, getattr(driven, "optimizer", None))  # Accelerate wraps it


def _state_of(optimizer: Any, say: Callable[[str], object]) -> Any:
    """None if a framework has taken it apart for its step. The weights are still worth saving."""
    with suppress(KeyError):
        return optimizer.state_dict()
    say("The optimizer's state is hidden by its framework, so only the weights are saved.")
    return None


def _small_states(owners: list[Any]) -> list[Any]:
    """One that cannot be written must not cost the weights."""
    states = []
    for owner in owners:
        with suppress(Exception):
            pickle.dumps(state := owner.state_dict())
            states.append(state)
    return states


def _write(state: dict[str, Any], path: Path) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
