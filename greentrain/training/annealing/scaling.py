"""Scales learning rates while an optimizer steps, and puts the same objects back afterwards.

So no scheduler reads a scaled rate back, and no checkpoint holds one. torch's global hooks reach
the optimizers inside any framework's wrappers. `greentrain run` also loads this file into its
command, so it imports nothing of greentrain's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

Group = dict[str, Any]
_Change = tuple[Group, Any, Any]  # a group, its own rate, and the scaled one


class RateScaler:
    """Owns the hooks, and the rates that they have replaced. At scale 1 they touch nothing."""

    def __init__(
        self, scale: Callable[[], float], guard: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """`scale` is asked at each step, and `guard` swallows a failure."""
        self.only: list[Any] = []  # the optimizers to scale; if there are none, then all
        self.has_scaled = False
        self.on_step: Callable[[Any], object] = _same  # as an optimizer's step begins
        self._scale, self._guard = scale, guard
        self._handles: list[Any] = []
        self._stepping: list[tuple[Any, list[_Change]]] = []  # the outermost optimizer first

    def install(self) -> None:
        if not self._handles:
            hooks = import_module("torch.optim.optimizer")
            eager = getattr(getattr(import_module("torch"), "compiler", None), "disable", _same)
            self._handles = [
                hooks.register_optimizer_step_pre_hook(eager(self.before)),
                hooks.register_optimizer_step_post_hook(eager(self.after)),
            ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.put_back()

    def put_back(self) -> None:
        """Between steps. torch calls no hook after a step that has raised."""
        while self._stepping:
            _undo(self._stepping.pop()[1])

    @contextmanager
    def shown(self, optimizers: Iterable[Any]) -> Iterator[None]:
        """For a logger that reads the rates between two steps."""
        changes: list[_Change] = []
        with self._guard():
            self._apply([group for one in optimizers for group in self._groups(one)], changes)
        try:
            yield
        finally:
            _undo(changes)

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._guard():
            self.on_step(optimizer)
            if self._scale() == 1 or not (groups := self._groups(optimizer)):
                return None
            changes: list[_Change] = []
            self._stepping.append((optimizer, changes))
            self._apply(groups, changes)
            self.has_scaled |= bool(changes)
            if changes and callable(closure := kwargs.get("closure")):
                return args, {**kwargs, "closure": self._unscaled(closure, groups, changes)}
            if changes and len(args) == 2 and callable(args[1]):
                return (args[0], self._unscaled(args[1], groups, changes)), kwargs
        return None

    def after(self, optimizer: Any, *_: Any) -> None:
        """A subclass that calls `super().step()` enters twice, and so it leaves twice."""
        if self._stepping and self._stepping[-1][0] is optimizer:
            _undo(self._stepping.pop()[1])

    def _unscaled(self, closure: Any, groups: list[Group], changes: list[_Change]) -> Any:
        """Lightning runs the whole training step in the closure, where it may set the rate."""

        def run(*args: Any, **kwargs: Any) -> Any:
            _undo(changes)
            loss = closure(*args, **kwargs)
            with self._guard():
                self._apply(groups, changes)
            return loss

        return run

    def _groups(self, optimizer: Any) -> list[Group]:
        """A wrapper either shows the groups of the optimizers in it, or steps them in its step."""
        groups = list(optimizer.param_groups)
        if not self.only or self._stepping:
            return groups
        named = {id(group) for one in self.only for group in one.param_groups}
        return [group for group in groups if id(group) in named]

    def _apply(self, groups: list[Group], changes: list[_Change]) -> None:
        if (scale := self._scale()) == 1:
            return
        # A wrapper may have handed our rate on to the optimizer inside it.
        ours = {id(rate) for _, outer in self._stepping for _, _, rate in outer}
        for group in groups:
            if (own := group.get("lr")) is not None and id(own) not in ours:
                group["lr"] = scaled = own * scale  # of a tensor too, a new one
                changes.append((group, own, scaled))


def _undo(changes: list[_Change]) -> None:
    while changes:
        group, own, scaled = changes.pop()
        if group.get("lr") is scaled:  # else the optimizer has set a rate of its own
            group["lr"] = own


def _same(function: Any) -> Any:
    return function
