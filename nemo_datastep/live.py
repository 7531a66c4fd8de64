"""The seam through which the step learns which rank it is running on, and what its host is doing."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nemo_datastep.errors import LayoutError
from nemo_datastep.topology import Rank, Topology

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from nemo_datastep.step.layout import Layout
    from nemo_datastep.step.share import Carried, Part

_PLAIN_PROCESS = Rank()
_STATE_MODULE = "nemo_datastep.megatron.state"
_LIGHTNING_MODULE = "nemo_datastep.lightning.internals.stock"
_MESH_AXES = dict.fromkeys(("dp", "dp_replicate", "dp_shard", "data_parallel"), "dp")
_MESH_AXES |= {"cp": "cp", "context_parallel": "cp", "tp": "tp", "tensor_parallel": "tp"}
_mesh: list[tuple[Rank, dist.ProcessGroup | None]] = []  # the rank in the one that is in use, and its CP group


@dataclass
class Scope:
    """One microbatch on one rank.

    layout: how the step cut it, so that outputs can be put back.
    carried: what its texts mean. The step fills a list, and spares the work if there is none.
    running: the slots that `gpt_forward_step` ran the model on.
    defers: ranks will compare their `refusal` after the schedule, so it need not be raised inside.
    is_filler: it stands in for a batch that the rank lacks, and must count for nothing.
    outputs: of the frozen models, on the last stage.
    offered_sum: an `OfferedSum`, from the forward step to the loss.
    """

    rank: Rank
    layout: Layout | None = None
    carried: list[Carried] | None = None
    running: Part | None = None
    defers: bool = False
    is_filler: bool = False
    outputs: dict[object, object] = field(default_factory=dict)
    offered_sum: Any = None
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


def use_mesh(mesh: DeviceMesh | None) -> None:
    """Take this process's rank from a mesh of all ranks, until `use_mesh(None)`. Its dimensions must be named."""
    _mesh.clear()
    if mesh is None:
        return
    sizes, places, group = {"dp": 1, "cp": 1, "tp": 1}, {"dp": 0, "cp": 0, "tp": 0}, None
    for name in mesh.mesh_dim_names or ("",):
        if (axis := _MESH_AXES.get(name)) is None or (axis != "dp" and sizes[axis] > 1):
            raise LayoutError(f"The mesh has a dimension named {name!r}. Name each with one of {list(_MESH_AXES)}.")
        sizes[axis] *= mesh[name].size()
        places[axis] = places[axis] * mesh[name].size() + mesh.get_local_rank(name)
        group = mesh.get_group(name) if axis == "cp" else group
    topology = Topology(tp=sizes["tp"], cp=sizes["cp"], dp=sizes["dp"])
    use_place(topology.rank(tp=places["tp"], cp=places["cp"], dp=places["dp"]), group)


def use_place(rank: Rank, cp_group: dist.ProcessGroup | None) -> None:
    """Be this rank, with this CP group, until `use_mesh(None)`."""
    _mesh[:] = [(rank, cp_group)]


def runs_megatron() -> bool:
    return bool((state := _megatron()) and state.active_rank())


def current_rank() -> Rank:
    """The chunk being run, else this process's place in the mesh or megatron-core's groups, else a DP rank of all."""
    if (scope := _scope.get()) is not None:
        return scope.rank
    if _mesh:
        return _mesh[0][0]
    if (state := sys.modules.get(_STATE_MODULE) or _megatron()) and (rank := state.active_rank()):
        return rank
    return _replica(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else _PLAIN_PROCESS


@functools.cache
def _replica(rank: int, size: int) -> Rank:
    return Topology(dp=size).rank(dp=rank)


def cp_group() -> Any:
    """This process's context-parallel group, or `None` where there is none."""
    if _mesh:
        return _mesh[0][1]
    state = _megatron()
    return state and state.cp_group()
