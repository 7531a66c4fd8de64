"""NCCL's groups. gloo does their work, and they refuse the tensors that NCCL refuses."""

import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

COLLECTIVES = ("all", "reduce", "broadcast", "gather", "scatter", "send", "recv")  # how their methods' names begin
VERSION_2 = 2 << 32

_groups = weakref.WeakSet()


def install():
    torch._C._nccl_version = lambda: VERSION_2
    torch._C._nccl_version_suffix = lambda: b""
    c10d._new_process_group_helper = _with_gloo_for_nccl(c10d._new_process_group_helper)
    dist.ProcessGroup._device_types = _with_cuda_for_nccl(dist.ProcessGroup._device_types)
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(COLLECTIVES):
            setattr(dist.ProcessGroup, name, _checking_tensors(name, getattr(dist.ProcessGroup, name)))


def _with_gloo_for_nccl(new_group):
    def new_emulated_group(size, rank, ranks, backend, *args, **options):
        options |= {"device_id": None, "backend_options": None}
        if "nccl" not in str(backend):
            return new_group(size, rank, ranks, backend, *args, **options)
        group, store = new_group(size, rank, ranks, dist.Backend("gloo"), *args, **options)
        if isinstance(group, dist.ProcessGroup):  # A process that is no member gets a number.
            _groups.add(group)
            c10d._world.pg_map[group] = dist.Backend("nccl"), store
        return group, store

    return new_emulated_group


def _with_cuda_for_nccl(device_types):
    """By these, torch decides on which device objects travel."""
    return property(lambda group: [torch.device("cuda")] if group in _groups else device_types.fget(group))


def _checking_tensors(name, collective):
    def checked(group, *args, **options):
        tensors = [value for value in tree_leaves((args, options)) if isinstance(value, torch.Tensor)]
        for tensor in tensors if group in _groups else ():
            if not tensor.is_cuda:
                raise RuntimeError(f"No backend type associated with device type cpu, in {name}")
            if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
                raise ValueError(f"Tensors must be contiguous, in {name}")
        return collective(group, *args, **options)

    return checked
