"""The process groups of a run under FSDP2. Each has threads of its own, so none is left behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nemo_datastep import live
from nemo_datastep.running.processes import end_groups
from nemo_datastep.topology import Rank, Topology

_meshes: dict[tuple[object, str], DeviceMesh] = {}
_left_by_errors: list[dist.ProcessGroup] = []


def mesh_of_all_ranks(device_type: str) -> DeviceMesh:
    """As Lightning names it. Models hold it after their run, to be saved, so all runs share one."""
    key = dist.group.WORLD, device_type
    if key not in _meshes:
        _meshes.clear()
        shape = dist.get_world_size(), 1
        _meshes[key] = init_device_mesh(device_type, shape, mesh_dim_names=("data_parallel", "tensor_parallel"))
    return _meshes[key]


@contextmanager
def laid_out(topology: Topology, timeout: timedelta, has_failed: Callable[[], bool]) -> Iterator[Rank]:
    """Be this process's rank of `topology`, in which CP peers are neighbours."""
    end_groups(_left_by_errors)
    _left_by_errors.clear()
    dp, cp = divmod(dist.get_rank(), topology.cp)
    own_groups = []
    cp_group = dist.group.WORLD if topology.cp > 1 else None
    if topology.cp > 1 and topology.dp > 1:
        cp_group = dist.new_subgroups(topology.cp, timeout=timeout)[0]
        own_groups.append(cp_group)
    live.use_place(rank := topology.rank(dp=dp, cp=cp), cp_group)
    try:
        yield rank
    finally:
        live.use_mesh(None)
        if has_failed():  # Ending a group waits for its collectives, which a rank that failed never joins.
            _left_by_errors.extend(own_groups)
        else:
            end_groups(own_groups)
