"""The seam through which the step learns which rank it is running on."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nemo_datastep.topology import Rank

if TYPE_CHECKING:
    from nemo_datastep.step.layout import Layout
    from nemo_datastep.step.share import Carried, Part

_PLAIN_PROCESS = Rank()
_STATE_MODULE = "nemo_datastep.megatron.state"


@dataclass
class Scope:
    """One microbatch on one rank.

    layout: how the step cut it, so that outputs can be put back.
    carried: what its texts mean. The step fills a list, and spares the work if there is none.
    running: the slots that `gpt_forward_step` ran the model on.
    defers: ranks will compare their `refusal` after the schedule, so it need not be raised inside.
    """

    rank: Rank
    layout: Layout | None = None
    carried: list[Carried] | None = None
    running: Part | None = None
    defers: bool = False
    refusal: Exception | None = None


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
