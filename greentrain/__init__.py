"""Keep a distributed PyTorch run inside an energy or carbon budget."""

from __future__ import annotations

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from greentrain.core.errors import (
    AllowanceSpentError,
    GreentrainError,
    LedgerError,
    SettingError,
    StartError,
)
from greentrain.version import __version__

if TYPE_CHECKING:
    from greentrain.report.build import load_run
    from greentrain.training.monitor import Monitor

__all__ = [
    "AllowanceSpentError",
    "GreentrainError",
    "LedgerError",
    "Monitor",
    "SettingError",
    "StartError",
    "__version__",
    "load_run",
]

# Loaded on first use, so that a rank never pays for the report, nor the agent for the monitor.
_HOMES = {"Monitor": "greentrain.training.monitor", "load_run": "greentrain.report.build"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'greentrain' has no attribute {name!r}")
    # An import makes no garbage, but could set off a walk over all of torch's objects.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        globals()[name] = getattr(import_module(_HOMES[name]), name)
    finally:
        if was_collecting:
            gc.enable()
    return globals()[name]
