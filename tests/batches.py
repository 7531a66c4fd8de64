"""Small batches in which token i has the value i, and ways to look at them."""

import torch

from nemo_datastep import Topology, default_data_step

CP2 = Topology(cp=2)


def ids(length=8, rows=1, start=0):
    return torch.arange(start, start + rows * length).view(rows, length)


def gpt_batch(length=8, rows=1):
    return {
        "tokens": ids(length, rows),
        "labels": ids(length, rows, 100),
        "position_ids": torch.arange(length).repeat(rows, 1),
        "loss_mask": torch.ones(rows, length),
    }


def cut(batch, cp=0, step=default_data_step, topology=CP2, **place):
    return step(iter([batch]), rank=topology.rank(cp=cp, device="cpu", **place))


def row(tensor):
    return tensor[0].tolist()


def owned_by_loop(lengths, cp_size, cp_rank):
    """Transformer Engine's per-document layout, spelled out."""
    owned, start = [], 0
    for length in lengths:
        chunk = length // (2 * cp_size)
        for number in (cp_rank, 2 * cp_size - 1 - cp_rank):
            owned += range(start + number * chunk, start + (number + 1) * chunk)
        start += length
    return owned


def megatrons_cut(batch, rank):
    """megatron-core's own slicer, run as `rank`."""
    import inspect

    from megatron.core import parallel_state
    from megatron.core.utils import get_batch_on_this_cp_rank

    from nemo_datastep.testing import as_rank

    with as_rank(rank):
        options = {"dynamic_cp": False, "cp_group": parallel_state.get_context_parallel_group()}
        known = inspect.signature(get_batch_on_this_cp_rank).parameters
        return get_batch_on_this_cp_rank(dict(batch), **{name: options[name] for name in options if name in known})
