"""Notice when a thread draws from a global random generator, before it does."""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


class BeforeDraws(TorchFunctionMode):
    """Inside this, and in this thread alone, `action` is called before every draw from torch's generator."""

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


class _Listener(threading.local):
    action: Callable[[], None] | None = None


_listener = _Listener()


@contextmanager
def before_python_draws(action: Callable[[], None]) -> Iterator[None]:
    """Inside this, `action` is called before this thread first uses Python's or NumPy's generator.

    Neither library has a hook for that, so their functions are wrapped meanwhile.
    """
    _listener.action = action
    wrapped = [(owner, name, getattr(owner, name)) for owner, name in _drawing_functions()]
    for owner, name, function in wrapped:
        setattr(owner, name, functools.partial(_after_the_action, function))
    try:
        yield
    finally:
        _listener.action = None
        for owner, name, function in wrapped:
            setattr(owner, name, function)


@functools.cache
def _drawing_functions() -> list[tuple[object, str]]:
    pythons_generator = random.seed.__self__  # type: ignore[attr-defined]
    # All of Python's other draws call these two on the generator, also those that were imported by name.
    primitives = [(owner, name) for owner in (random, pythons_generator) for name in ("random", "getrandbits")]
    of_numpy = [(np.random, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)]
    return [*primitives, (random, "seed"), *of_numpy]


def _after_the_action(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if (action := _listener.action) is not None:
        _listener.action = None
        action()
    return function(*args, **kwargs)
