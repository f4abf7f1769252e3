"""Wrapping a method of one framework object, where the framework offers no callback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Hook:
    """Stands for `inner`, and calls `around(inner, *args, **kwargs)` in its place."""

    def __init__(self, around: Callable[..., Any], inner: Callable[..., Any]) -> None:
        self.around = around
        self.__wrapped__ = inner
        self.method_of: tuple[Any, str] | None = None  # an object, and its class's name for `inner`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the hooked object gets the plain method."""
        # A bound method pickles by its `__name__`, which a decorator may have changed.
        return (getattr, self.method_of) if self.method_of else (_same, (self.__wrapped__,))


def _same(value: Any) -> Any:
    return value


class Changes(ExitStack):
    """What has been altered on a framework's objects. `close` puts all of it back."""

    def hook(self, target: Any, name: str, around: Callable[..., Any]) -> bool:
        """False if this version of the framework has no such method."""
        inner = getattr(target, name, None)
        if not callable(inner):
            return False
        hook, earlier = Hook(around, inner), vars(target).get(name)
        if earlier is None and hasattr(type(target), name):
            hook.method_of = target, name
        vars(target)[name] = hook

        @self.callback
        def unhook() -> None:
            hook.around = _pass_on  # someone else may have wrapped it since, and will still call it
            if vars(target).get(name) is hook:
                del vars(target)[name]
                if earlier is not None:
                    vars(target)[name] = earlier

        return True

    def set(self, target: Any, name: str, value: Any) -> None:
        self.callback(setattr, target, name, getattr(target, name))
        setattr(target, name, value)


def _pass_on(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return inner(*args, **kwargs)
