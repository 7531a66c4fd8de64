"""Gradients that are reduced during the backward pass, and checkpoints that all replicas write."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from models import assert_same_shards, microbatch, shards, tiny_gpt
from processes import Together
from tuning import DP2, Tuning, tune

from nemo_datastep import LayoutError, MegatronParallel, current_rank
from nemo_datastep.megatron import gpt_forward_step, overlap, parallel_run

two_ranks = Together(2)
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def wrapped(overlaps, forward_step=gpt_forward_step, **settings):
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=overlaps, bucket_size=500)
    return MegatronParallel(tiny_gpt(num_layers=2, **settings), forward_step=forward_step, ddp_config=config)


def step(model, counts):
    """Returns the gradients, and whether any reduction began before the backward pass had ended."""
    dp, began_early = current_rank().dp, []

    def end_backward(self, end=overlap.Overlap.end_backward):
        began_early.append(len(self._waiting) < len(self._buckets))
        end(self)

    with patch.object(overlap.Overlap, "end_backward", end_backward):
        model(iter([microbatch(3 * dp + number) for number in range(counts[dp])]), 2)
    return shards(model.chunks, lambda parameter: parameter.main_grad), any(began_early)


def calling(times):
    return lambda chunk, batch: sum(gpt_forward_step(chunk, batch) for _ in range(times()))


@two_ranks.test({}, RECOMPUTE)
def test_reductions_begin_early_except_at_first_and_in_a_filler_and_change_no_gradient(settings):
    with parallel_run(dp=2, cuda=False):
        plain, overlapping = wrapped(False, **settings), wrapped(True, **settings)
        for counts, are_early in (((2, 2), (0, 0)), ((2, 2), (1, 1)), ((2, 1), (1, 0)), ((0, 2), (0, 1))):
            gradients, is_early = step(overlapping, counts)
            assert is_early == are_early[current_rank().dp]
            assert_same_shards([gradients], step(plain, counts)[0])


@two_ranks.test()
def test_recomputed_layers_that_are_used_twice_are_reduced_late_or_the_step_is_refused():
    with parallel_run(dp=2, cuda=False):
        plain, always = (wrapped(overlaps, calling(lambda: 2), **RECOMPUTE) for overlaps in (False, True))
        for _ in range(2):
            assert_same_shards([step(always, (2, 2))[0]], step(plain, (2, 2))[0])
        times = iter([1, 1, 2, 2])
        later = wrapped(True, calling(lambda: next(times)), **RECOMPUTE)
        step(later, (2, 2))
        with pytest.raises(LayoutError, match="after its reduction had begun"):
            step(later, (2, 2))


@two_ranks.test()
def test_it_is_on_by_default_for_a_dense_model_alone():
    with parallel_run(dp=2, cuda=False):
        models = [MegatronParallel(tiny_gpt(num_layers=1, num_moe_experts=experts)) for experts in (None, 2)]
    assert [model.ddp[0].ddp_config.overlap_grad_reduce for model in models] == [True, False]


@two_ranks.test(False, True)
def test_replicas_share_the_writing_of_a_checkpoint(is_distributed):
    layout, wide = DP2 | {"distributed_optimizer": is_distributed}, {"hidden_size": 64, "intermediate_size": 256}
    whole = tune(Tuning("megatron", **wide), layout=layout, max_steps=4).losses
    tune(Tuning("megatron", **wide), layout=layout, max_steps=2).trainer.save_checkpoint("saved")
    written = [sum(path.stat().st_size for path in Path("saved").rglob(f"__{rank}_*.distcp")) for rank in range(2)]
    assert min(written) > 0.35 * sum(written)
    resumed = tune(Tuning("megatron", **wide), layout=layout, max_steps=4, ckpt_path="saved")
    torch.testing.assert_close(resumed.losses, whole[2:])
