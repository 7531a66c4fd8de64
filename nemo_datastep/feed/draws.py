"""Notice when a thread draws from a global random generator, before it does."""

from __future__ import annotations

import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

Place = tuple[object, str]  # an object, and the name of its attribute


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
def before_python_draws(functions: list[Place], action: Callable[[], None]) -> Iterator[None]:
    """Inside this, `action` is called before this thread first uses Python's or NumPy's generator.

    Neither library has a hook for that, so the `functions` that `drawing_functions` has found are wrapped meanwhile.
    """
    _listener.action = action
    wrapped = [(owner, name, getattr(owner, name)) for owner, name in functions if hasattr(owner, name)]
    for owner, name, function in wrapped:
        setattr(owner, name, functools.partial(_after_the_action, function))
    try:
        yield
    finally:
        _listener.action = None
        for owner, name, function in wrapped:
            setattr(owner, name, function)


def drawing_functions() -> list[Place]:
    """Every name under which a module holds one, as after `from numpy.random import rand`."""
    # Python's other functions call these two methods of its generator.
    pythons_generator = random.seed.__self__  # type: ignore[attr-defined]
    places: list[Place] = [(pythons_generator, "random"), (pythons_generator, "getrandbits")]
    of_numpy = [getattr(np.random, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)]
    identities = {id(function) for function in (random.random, random.getrandbits, random.seed, *of_numpy)}
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # Looking into a lazy module would import all of it.
            places += [(module, name) for name, value in list(vars(module).items()) if id(value) in identities]
    return places


def _after_the_action(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    if (action := _listener.action) is not None:
        _listener.action = None
        action()
    return function(*args, **kwargs)
