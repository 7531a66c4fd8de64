"""Notice when a thread draws from torch's global generator, before it does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class BeforeDraws(TorchFunctionMode):
    """Inside this, and in this thread alone, `action` is called before every such draw."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_random(getattr(func, "__name__", "")) and kwargs.get("generator") is None:
            self._action()
        return func(*args, **kwargs)


@functools.cache
def _is_random(name: str) -> bool:
    """torch tags its operators that draw. Its functions and methods have the names of their operators."""
    operator: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, overload).tags for overload in overloads)
