"""The examples that override `post_dataloading_process`, and the Megatron-LM recipe."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from batches import cut, gpt_batch, ids
from dtensor_step import DTensorStep
from flex_attention_step import FlexAttentionStep
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron_forward_step import forward_step
from models import microbatch, tiny_gpt
from processes import alone, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from nemo_datastep import BatchError, MegatronParallel, Topology, gather_sequence, split_sequence
from nemo_datastep.megatron import parallel_run


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("cp", [1, 3])
def test_a_block_mask_follows_the_cut(cp):
    lengths, topology = [[5, 9], [11, 3]], Topology(cp=cp)
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    raw = gpt_batch(14, 2) | {"position_ids": positions}
    query, key, value = torch.randn(3, 2, 1, 14, 16, generator=torch.Generator().manual_seed(0))
    pieces = []
    for rank in topology.ranks():
        mask = cut(raw, rank.cp, FlexAttentionStep(), topology)["block_mask"]
        pieces.append(flex_attention(split_sequence(query, rank, dim=2), key, value, block_mask=mask))
    visible = torch.stack([torch.block_diag(*(torch.ones(n, n).tril() for n in row)) for row in lengths])
    expected = F.scaled_dot_product_attention(query, key, value, visible.bool()[:, None])
    torch.testing.assert_close(gather_sequence(pieces, topology.rank(), dim=2, length=14), expected)


def test_a_whole_block_mask_is_refused_under_cp():
    mask = create_block_mask(lambda row, head, query, key: query >= key, None, None, 8, 8, "cpu")
    with pytest.raises(BatchError, match=r"'masks\.causal' is a BlockMask.*flex_attention_step\.py"):
        cut(gpt_batch() | {"masks": {"causal": mask}})


def as_dtensors():
    dist.init_process_group("gloo")
    step = DTensorStep(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp")))
    own_row = ids(start=8 * (int(os.environ["RANK"]) // 2))
    tokens = step(iter([{"tokens": own_row}]))["tokens"]
    return tokens.to_local().tolist(), tokens.full_tensor().tolist()


def test_a_step_returns_dtensors_on_a_mesh():
    for rank, (local, whole) in enumerate(on_ranks(4, as_dtensors)):
        assert (local, whole) == (ids(4, start=4 * rank).tolist(), ids(8, 2).tolist())


def batches(packed):
    boundaries = {"cu_seqlens": torch.tensor([[0, 4, 16]], dtype=torch.int32)} if packed else {}
    return [microbatch(number, 16) | boundaries for number in (5, 15)]


def bare_megatron(layout):
    """megatron-core's schedule with the recipe and nothing else of ours, at shapes fixed in advance."""
    with parallel_run(**layout, cuda=False) as rank:
        chunks, means = list(tiny_gpt(batch_p2p_comm=False, overlap_p2p_comm="vp" in layout)), []
        run = partial(get_forward_backward_func(), forward_step_func=forward_step, model=chunks, forward_only=True)
        for packed in (False, True):
            iterators = [iter(batches(packed)) for _ in chunks]
            reports = run(data_iterator=iterators, num_microbatches=2, seq_length=16, micro_batch_size=1)
            totals = sum((report["lm loss"] for report in reports), torch.zeros(2))
            dist.all_reduce(totals)
            means.append((totals[0] / totals[1]).item())
        if rank.topology.pp > 1:
            with pytest.raises(BatchError, match="shapes are fixed in advance"):
                forward_step(iter([microbatch(0, 15)]), chunks[0])
        return means


def wrapped():
    with parallel_run(cuda=False):
        model = MegatronParallel(tiny_gpt())
        return [model(iter(batches(packed)), 2).item() for packed in (False, True)]


def test_the_megatron_lm_recipe_gives_the_loss_of_one_process():
    assert on_ranks(4, bare_megatron, {"pp": 2, "cp": 2, "vp": 2}) == [pytest.approx(alone(wrapped), abs=1e-5)] * 4
