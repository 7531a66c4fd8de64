"""The batches that are measured, and the installed libraries' own ways to cut them."""

import inspect
import itertools
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental._attention import _context_parallel_shard, _HeadTailLoadBalancer
from torch.testing._internal.distributed.fake_pg import FakeStore

import nemo_datastep.megatron  # noqa: F401 (quiets the next import)

# isort: split
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank

PER_TOKEN = ("tokens", "labels", "position_ids", "loss_mask")
_SLICER_OPTIONS = (
    {"dynamic_cp": False} if "dynamic_cp" in inspect.signature(get_batch_on_this_cp_rank).parameters else {}
)


def dense(rows, length, seed=0, mask=False):
    tokens = torch.arange(seed, seed + rows * length).view(rows, length)
    batch = {"tokens": tokens, "labels": tokens + 1, "position_ids": tokens + 2, "loss_mask": (tokens % 3).float()}
    if mask:
        batch["attention_mask"] = torch.ones(rows, 1, length, length, dtype=torch.bool).triu_(1)
    return batch


def packed(documents, length, multiple, seed=0):
    inner = np.random.default_rng(abs(seed)).choice(np.arange(multiple, length, multiple), documents - 1, replace=False)
    return dense(1, length, seed) | {"cu_seqlens": torch.tensor([[0, *sorted(inner), length]], dtype=torch.int32)}


@contextmanager
def as_cp_rank(size, rank):
    """Real process groups on torch's fake backend, since cutting needs no other rank."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    parallel_state.initialize_model_parallel(context_parallel_size=size, create_gloo_process_groups=False)
    try:
        yield DeviceMesh("cpu", list(range(size)))
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def megatron_core(batch):
    return get_batch_on_this_cp_rank(batch, cp_group=parallel_state.get_context_parallel_group(), **_SLICER_OPTIONS)


def torch_sharding(mesh, batch):
    balancer = _HeadTailLoadBalancer(batch["tokens"].shape[1], mesh.size(), "cpu")
    dims = [2 if key == "attention_mask" else 1 for key in batch]
    return dict(zip(batch, _context_parallel_shard(mesh, list(batch.values()), dims, balancer), strict=True))


def document_loop(cp_size, cp_rank, batch):
    """One index from a Python loop over the documents, then one gather for each key."""
    bounds, runs = batch["cu_seqlens"][0].tolist(), []
    for start, end in itertools.pairwise(bounds):
        chunk = (end - start) // (2 * cp_size)
        runs.append(torch.arange(start + cp_rank * chunk, start + (cp_rank + 1) * chunk))
        runs.append(torch.arange(end - (cp_rank + 1) * chunk, end - cp_rank * chunk))
    return _take(batch, torch.cat(runs))


def transformer_engine(cp_size, cp_rank, batch):
    from transformer_engine_torch import thd_get_partitioned_indices

    return _take(batch, thd_get_partitioned_indices(batch["cu_seqlens"][0], batch["tokens"].shape[1], cp_size, cp_rank))


def _take(batch, index):
    return batch | {key: batch[key].index_select(1, index) for key in PER_TOKEN}
