"""The only module that touches megatron-core's global `parallel_state`."""

from __future__ import annotations

import functools
import gc
import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from megatron import core
from megatron.core.utils import get_attr_wrapped_model

from nemo_datastep.errors import LayoutError
from nemo_datastep.megatron import compat
from nemo_datastep.running.processes import end_groups, has_ended
from nemo_datastep.topology import Rank, Topology

# The real module, even if this one is first imported while a test has patched it.
parallel_state = importlib.import_module("megatron.core.parallel_state")
_retired: list[tuple[Rank | None, object]] = []
_made_groups: list[dist.ProcessGroup] = []
_AXES = ("tensor_model", "pipeline_model", "context", "data")
_read_sources = operator.itemgetter(
    *(f"get_{axis}_parallel_{what}" for axis in _AXES for what in ("world_size", "rank")),
    *(f"_{axis.upper()}_PARALLEL_GROUP" for axis in _AXES),
    *(name for name in vars(parallel_state) if name.startswith("_MPU_") or name in compat.DP_GROUPS[1:]),
)
_known: tuple[tuple[object, ...], Rank | None] = (), None


def process_rank() -> Rank | None:
    """This process's rank as far as the groups tell it, or `None` before they exist.

    They know no model, so virtual chunks share their process's keys and the shapes count as fixed.
    """
    live = core.parallel_state  # looked up in every call, since users' tests patch the module or its getters
    tp = _axis(live.get_tensor_model_parallel_world_size, live.get_tensor_model_parallel_rank)
    pp = _axis(live.get_pipeline_model_parallel_world_size, live.get_pipeline_model_parallel_rank)
    cp = _axis(live.get_context_parallel_world_size, live.get_context_parallel_rank)
    dp = _axis(live.get_data_parallel_world_size, live.get_data_parallel_rank)
    rank = _rank(tp, pp, cp, dp)
    return rank if tp[0] * pp[0] * cp[0] * dp[0] > 1 or live.model_parallel_is_initialized() else None


def active_rank() -> Rank | None:
    """`process_rank`, unless the groups are those of a run that has finished.

    The data step asks in every call, so the answer is kept for as long as all that it was made from is the same.
    """
    global _known
    sources = _read_sources(vars(parallel_state)) if core.parallel_state is parallel_state else None
    if sources is not None and sources == _known[0]:
        return _known[1]
    rank = process_rank()
    rank = None if _retired and _retired[0] == (rank, cp_group()) else rank
    if sources is not None and all(getattr(g, "__globals__", None) is vars(parallel_state) for g in sources[:8]):
        _known = sources, rank  # not with a mock for a getter, whose answer may change
    return rank


def _forget() -> None:
    global _known
    _known = (), None


def retire_groups() -> None:
    """They stay, since the model holds them and may yet be saved, but no data step goes by them any more."""
    _retired[:] = [(process_rank(), cp_group())]
    _forget()


def _axis(get_size: Callable[[], Any], get_rank: Callable[[], Any]) -> tuple[int, int]:
    try:
        size = get_size()
    except AssertionError:  # before the groups exist, some getters assert and the others answer 0
        return 1, 0
    if type(size) is not int:
        raise LayoutError(
            f"megatron-core's parallel_state gave {size!r} as a size. To test a step as some rank, pass "
            "rank=Topology(...).rank(...), or use nemo_datastep.testing.as_rank in place of the mock."
        )
    return (size, get_rank()) if size > 1 else (1, 0)


@functools.lru_cache(maxsize=64)
def _rank(tp: tuple[int, int], pp: tuple[int, int], cp: tuple[int, int], dp: tuple[int, int]) -> Rank:
    topology = Topology(tp[0], pp[0], cp[0], dp[0], fixed_shapes=pp[0] > 1)
    return topology.rank(tp=tp[1], pp=pp[1], cp=cp[1], dp=dp[1])


def rank_of(model: Any) -> Rank:
    """The rank of one model chunk, wrapped or not, from its own groups, config and virtual stage."""
    while hasattr(model, "module"):
        model = model.module
    config = get_attr_wrapped_model(model, "config")
    process, groups = process_rank() or Rank(), getattr(model, "pg_collection", None)
    sizes, places = {}, {}
    for axis in ("tp", "pp", "cp", "dp"):
        group = getattr(groups, axis, None)
        sizes[axis] = getattr(process.topology, axis) if group is None else group.size()
        places[axis] = getattr(process, axis) if group is None else group.rank()
    vp_size, vp = config.virtual_pipeline_model_parallel_size or 1, getattr(model, "vp_stage", None)
    if vp_size > 1 and vp is None:
        raise LayoutError(f"{type(model).__name__} is one of {vp_size} virtual chunks, so it needs `vp_stage`.")
    topology = Topology(
        **sizes,
        vp=vp_size,
        sequence_parallel=config.sequence_parallel,
        mtp_stage=(vp or 0) * sizes["pp"] + places["pp"] if getattr(model, "mtp_process", False) else None,
        fixed_shapes=sizes["pp"] > 1 and not config.variable_seq_lengths,
        token_multiple=compat.token_multiple(config),
    )
    return Rank(topology, vp=vp or 0, device=None, **places)


def cp_group() -> Any:
    return parallel_state.get_context_parallel_group(check_initialized=False)


def dp_cp_group() -> Any:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def first_pipeline_rank() -> int:
    return parallel_state.get_pipeline_model_parallel_first_rank()


def virtual_size() -> int:
    return parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1


def expert_size() -> int:
    return parallel_state.get_expert_model_parallel_world_size() or 1


def groups_of_a_whole_model(is_sliced: bool) -> list[tuple[bool | None, dist.ProcessGroup | None]]:
    """Ranks that hold one copy between them: of all gradients (`None`), the dense ones or the experts'."""
    if is_sliced or expert_size() == 1:
        return [(None, dist.group.WORLD if is_sliced else parallel_state.get_model_parallel_group())]
    experts = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
    return [(True, parallel_state.get_model_parallel_group()), (False, experts)]


def create_groups(topology: Topology, timeout: timedelta) -> None:
    """Make megatron-core's groups, unless the ones that exist already have this layout."""
    _retired.clear()
    _forget()
    if (rank := process_rank()) is not None:
        now = rank.topology
        if Topology(now.tp, now.pp, now.cp, now.dp, virtual_size(), ep=expert_size()) == topology:
            return
    destroy_groups()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=topology.tp,
        pipeline_model_parallel_size=topology.pp,
        virtual_pipeline_model_parallel_size=topology.vp if topology.vp > 1 else None,
        context_parallel_size=topology.cp,
        expert_model_parallel_size=topology.ep,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
        create_gloo_process_groups=dist.get_backend() != "fake",
    )
    # megatron-core lists the groups that this rank is in, after a `None` for the default one.
    _made_groups[:] = filter(None, parallel_state._global_process_group_list)


def destroy_groups() -> None:
    """megatron-core only forgets most of them, and their threads would go on."""
    parallel_state.destroy_model_parallel()
    if not _made_groups:
        return
    compat.forget_rotary_embeddings()
    end_groups(_made_groups)
    _made_groups.clear()
    gc.collect()  # A dropped model and its Trainer refer to each other, and hold the groups until this runs.


def check_groups_last(chunk: Any) -> None:
    group = getattr(getattr(chunk, "pg_collection", None), "tp", None)
    if isinstance(group, dist.ProcessGroup) and has_ended(group):
        raise LayoutError(
            "The model's process groups have ended, with its parallel_run or as a run at another layout began. "
            "Build it again; save_pretrained can still save one that load_pretrained gave."
        )


@dataclass(frozen=True)
class _Group:
    """Stands in for a process group: it knows its size and this member, and cannot communicate."""

    members: int
    index: int

    def size(self) -> int:
        return self.members

    def rank(self) -> int:
        return self.index


@contextmanager
def pretending(rank: Rank) -> Iterator[None]:
    """Make `parallel_state` answer as it would on `rank`.

    The groups are replaced, not the getters, so that getters imported by name answer too.
    """
    size = rank.topology
    dp, dp_cp = _Group(size.dp, rank.dp), _Group(size.dp * size.cp, rank.dp * size.cp + rank.cp)
    world = _Group(size.world_size, (rank.pp * dp_cp.members + dp_cp.index) * size.tp + rank.tp)
    values: dict[str, Any] = {
        "_TENSOR_MODEL_PARALLEL_GROUP": _Group(size.tp, rank.tp),
        "_PIPELINE_MODEL_PARALLEL_GROUP": _Group(size.pp, rank.pp),
        "_CONTEXT_PARALLEL_GROUP": _Group(size.cp, rank.cp),
        **dict.fromkeys(compat.DP_GROUPS, dp),
        **dict.fromkeys(compat.DP_CP_GROUPS, dp_cp),
        "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": size.vp if size.vp > 1 else None,
        "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK": rank.vp if size.vp > 1 else None,
    }
    values |= {name: None for name in vars(parallel_state) if name.startswith("_MPU_")}
    answers = {
        "is_initialized": lambda: True,
        "get_rank": lambda group=None: (group or world).rank(),
        "get_world_size": lambda group=None: (group or world).size(),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(parallel_state, create=True, **values))
        stack.enter_context(patch.multiple(dist, **answers))  # type: ignore[call-overload]
        yield
