"""Keeping torch.compile out of greentrain's code, which a compiled training step may call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing the compiler for a job that does not."""
    disabled: Any = None

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal disabled
        if not disabled and (disable := getattr(sys.modules.get("torch._dynamo"), "disable", None)):
            disabled = disable(function)
        result: Result = (disabled or function)(*args, **kwargs)
        return result

    return call
