"""The seam through which the step learns which rank it is running on, and what its host is doing."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nemo_datastep.topology import Rank, Topology

if TYPE_CHECKING:
    from nemo_datastep.step.layout import Layout
    from nemo_datastep.step.share import Carried, Part

_PLAIN_PROCESS = Rank()
_STATE_MODULE = "nemo_datastep.megatron.state"
_LIGHTNING_MODULE = "nemo_datastep.lightning.internals"


@dataclass
class Scope:
    """One microbatch on one rank.

    layout: how the step cut it, so that outputs can be put back.
    carried: what its texts mean. The step fills a list, and spares the work if there is none.
    running: the slots that `gpt_forward_step` ran the model on.
    defers: ranks will compare their `refusal` after the schedule, so it need not be raised inside.
    is_filler: it stands in for a batch that the rank lacks, and must count for nothing.
    """

    rank: Rank
    layout: Layout | None = None
    carried: list[Carried] | None = None
    running: Part | None = None
    defers: bool = False
    is_filler: bool = False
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


def remain(rank: Rank) -> None:
    """Be this rank from now on."""
    _scope.set(Scope(rank))


def lightning() -> ModuleType:
    """What is known of Lightning's insides. It does not import Lightning."""
    return sys.modules.get(_LIGHTNING_MODULE) or importlib.import_module(_LIGHTNING_MODULE)


def _megatron() -> ModuleType | None:
    # A program that has not imported megatron-core cannot have set it up, and should not pay for it.
    if "megatron.core.parallel_state" not in sys.modules:
        return None
    return sys.modules.get(_STATE_MODULE) or importlib.import_module(_STATE_MODULE)


def runs_megatron() -> bool:
    return bool((state := _megatron()) and state.active_rank())


def current_rank() -> Rank:
    """The chunk being run, else this process's place in megatron-core's groups, else a DP rank of the whole world."""
    if (scope := _scope.get()) is not None:
        return scope.rank
    if (state := _megatron()) and (rank := state.active_rank()):
        return rank
    return _replica(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else _PLAIN_PROCESS


@functools.cache
def _replica(rank: int, size: int) -> Rank:
    return Topology(dp=size).rank(dp=rank)


def cp_group() -> Any:
    """This process's context-parallel group, or `None` where there is none."""
    state = _megatron()
    return state and state.cp_group()
