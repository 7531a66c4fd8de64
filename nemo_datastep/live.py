"""The seam through which the step learns which rank it is running on."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nemo_datastep.topology import Rank

_PLAIN_PROCESS = Rank()
_STATE_MODULE = "nemo_datastep.megatron.state"


@dataclass
class Scope:
    """One microbatch on one rank. The step leaves its `Layout` here, so that outputs can be put back."""

    rank: Rank
    layout: Any = None


_scope: ContextVar[Scope | None] = ContextVar("nemo_datastep_scope", default=None)
current_scope = _scope.get


@contextmanager
def inside(scope: Scope) -> Iterator[Scope]:
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


def _megatron() -> ModuleType | None:
    # A program that has not imported megatron-core cannot have set it up, and should not pay for it.
    if "megatron.core.parallel_state" not in sys.modules:
        return None
    return sys.modules.get(_STATE_MODULE) or importlib.import_module(_STATE_MODULE)


def current_rank() -> Rank:
    """The chunk being run, else this process's place in megatron-core's groups, else one plain process."""
    if (scope := _scope.get()) is not None:
        return scope.rank
    state = _megatron()
    return (state and state.process_rank()) or _PLAIN_PROCESS


def cp_group() -> Any:
    """This process's context-parallel group, or `None` where there is none."""
    state = _megatron()
    return state and state.cp_group()
