"""Found through PYTHONPATH. It does nothing until the command itself imports torch."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
_PACKAGE = "_greentrain_injected"
_LIGHTNING = ".trainer.connectors.callback_connector"
# A module of the command's, and our module and function that it is passed to once it has loaded.
_HOOKS = {
    "torch.optim.optimizer": ("optimizers", "follow"),
    "transformers.trainer_callback": ("trainers", "hook_transformers"),
    "lightning.pytorch" + _LIGHTNING: ("trainers", "hook_lightning"),
    "pytorch_lightning" + _LIGHTNING: ("trainers", "hook_lightning"),
}


class _Finder:
    """Lets the usual finders load a module, and then adds our hooks."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == _PACKAGE:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, f"{_HERE}/__init__.py")
        if name == "torch":  # its import can take a minute, and the wrapper should not wonder
            _call("shared", "announce_torch")
        if name not in _HOOKS or name in self._asking:
            return None
        from importlib.util import find_spec

        self._asking.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve a whole archive
                _call(*_HOOKS[name], module)

        spec.loader.exec_module = execute_and_hook
        return spec


def _call(module: str, function: str, *arguments: Any) -> None:
    with contextlib.suppress(Exception):
        getattr(importlib.import_module(f"{_PACKAGE}.{module}"), function)(*arguments)


def _run_the_environments_own() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_environments_own()
