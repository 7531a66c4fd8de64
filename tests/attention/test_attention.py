"""Attention by segments against one dense mask."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.enums import AttnMaskType
from models import assert_same_shards, microbatch, shards, tiny_gpt
from processes import alone, on_ranks

from nemo_datastep import MegatronParallel, Topology, split_sequence
from nemo_datastep.attention import Documents, attend, flash, function, plan_segments, segments
from nemo_datastep.megatron import ContextParallelAttention, parallel_run
from nemo_datastep.step import documents as boundaries
from nemo_datastep.step.packed_params import params_for

WINDOWS = [(-1, 0), (-1, -1), (0, 0), (3, 0), (2, 1), (-1, 2), (4, -1)]


def allowed(queries, keys, window):
    ahead = keys[None] - queries[:, None]
    return ((window[0] < 0) | (ahead >= -window[0])) & ((window[1] < 0) | (ahead <= window[1]))


def masked(query, key, value, mask):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    return F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (query, key, value)), mask).transpose(0, 1)


def flash_by_its_rule(query, key, value, cu_q, cu_k, max_q, max_k, _dropout, is_causal, **options):
    """In each segment, the last query has the place of the last key."""
    assert (cu_q.dtype, cu_k.dtype) == (torch.int32, torch.int32)
    assert (max_q, max_k, options["scale"]) == (cu_q.diff().max(), cu_k.diff().max(), None)
    window_size = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    parts = zip(query.split(cu_q.diff().tolist()), *(t.split(cu_k.diff().tolist()) for t in (key, value)), strict=True)
    places = lambda q, k: (torch.arange(len(k) - len(q), len(k)), torch.arange(len(k)))  # noqa: E731
    return [torch.cat([masked(q, k, v, allowed(*places(q, k), window_size)) for q, k, v in parts]), *[None] * 4]


@torch.enable_grad()
def flash_backward_by_its_rule(gradient, query, key, value, _output, _log_sum_exp, *shapes, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    return torch.autograd.grad(flash_by_its_rule(*inputs, *shapes[:6], **options)[0], inputs, gradient)


class Gathered(torch.autograd.Function):
    """All ranks' keys and values, in one process. What each rank would send back is added up in `whole.grad`."""

    @staticmethod
    def forward(ctx, _own, whole):
        ctx.whole = whole
        return whole.values.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.whole.grad += gradient
        return gradient.new_zeros(len(gradient) // ctx.whole.ranks, *gradient.shape[1:]), None


def compare(spans, cp, window, heads, device="cpu", dtype=torch.float64, tolerance=1e-9):
    """`spans` are each document's padding on the left, and its tokens."""
    slots = tuple(left + count + -(left + count) % (2 * cp if cp > 1 else 1) for left, count in spans)
    documents = Documents(slots, tuple(left for left, _ in spans), tuple(map(sum, spans)))
    numbers, places = torch.arange(len(slots)).repeat_interleave(torch.tensor(slots)), torch.arange(sum(slots))
    real = torch.cat([(torch.arange(n) >= a) & (torch.arange(n) < b) for n, a, b in zip(*documents, strict=True)])
    generator, bounds = torch.Generator().manual_seed(0), [0, *np.cumsum(slots)]
    *inputs, weights = (torch.randn(len(real), n, 8, generator=generator).double() for n in (4, heads, heads, 4))
    inputs, weights = [tensor.requires_grad_() for tensor in inputs], weights * real[:, None, None]
    mask = allowed(places, places, window) & (numbers == numbers[:, None]) & (real | (places == places[:, None]))
    expected = masked(*inputs, mask)

    ranks, total = Topology(cp=cp).ranks(), 0
    pieces = [[split_sequence(t, rank, dim=0, cu_seqlens=bounds).to(device, dtype) for t in inputs] for rank in ranks]
    gathered = torch.cat([torch.cat(own[1:], -1) for own in pieces])
    whole = SimpleNamespace(values=gathered.detach(), grad=torch.zeros_like(gathered), ranks=cp)
    with patch.object(function, "all_gather", lambda own, *_: Gathered.apply(own, whole)):
        for rank, own in zip(ranks, pieces, strict=True):
            planned = plan_segments(documents, window, cp, rank.cp, torch.device(device))
            output = attend(*own, planned, SimpleNamespace(size=lambda: cp)).to(expected)
            is_real, *mine = (split_sequence(t, rank, dim=0, cu_seqlens=bounds) for t in (real, expected, weights))
            assert output.isfinite().all()
            torch.testing.assert_close(output[is_real], mine[0][is_real], atol=tolerance, rtol=0)
            total += (output * mine[1]).sum()
        total.backward(retain_graph=True)
    gathered.backward(whole.grad)
    gradients = tuple(tensor.grad for tensor in inputs), torch.autograd.grad((expected * weights).sum(), inputs)
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


SPANS = st.lists(st.tuples(st.sampled_from([0, 0, 0, 1, 5]), st.integers(1, 20)), min_size=1, max_size=4)


@settings(max_examples=200)
@given(SPANS, st.integers(1, 4), st.sampled_from(WINDOWS), st.sampled_from([1, 2, 4]), st.booleans())
def test_outputs_and_gradients_are_those_of_a_dense_mask(spans, cp, window, heads, as_on_a_gpu):
    with (
        patch.object(flash, "can_run", lambda _, __, planned, ___: as_on_a_gpu and planned.suits_flash_attention),
        patch.object(torch.ops.aten, "_flash_attention_forward", flash_by_its_rule),
        patch.object(torch.ops.aten, "_flash_attention_backward", flash_backward_by_its_rule),
        patch.object(segments, "_WINDOWED_QUERIES", 2),
    ):
        plan_segments.cache_clear()
        compare(spans, cp, window, heads)


@pytest.mark.parametrize("window", [(-1, 0), (3, 0), (-1, -1)])
def test_the_usual_windows_suit_flash_attention(window):
    assert plan_segments(
        Documents((8, 2048), (1, 0), (7, 2040)), window, 2, 1, torch.device("cpu")
    ).suits_flash_attention


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.03), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("cp", [1, 3])
def test_the_gpu_kernel_gives_the_outputs_and_gradients_of_a_dense_mask(cp, window, dtype, tolerance):
    compare([(0, 700), (5, 33), (0, 1)], cp, window, 2, "cuda", dtype, tolerance)


@pytest.mark.cuda
def test_float32_queries_beside_bf16_values_reach_the_flash_kernel_under_autocast():
    query, key, value = torch.randn(3, 24, 2, 8, device="cuda")
    planned = plan_segments(Documents.unpadded((16, 8)), (-1, 0), 1, 0, query.device)
    with patch.object(flash, "flash_attention", wraps=flash.flash_attention) as kernel:
        expected = attend(query, key, value, planned)
        assert kernel.call_count == 0
        with torch.autocast("cuda", torch.bfloat16):
            found = attend(query, key, value.bfloat16(), planned)
        assert kernel.call_count == 1
    torch.testing.assert_close(found.float(), expected, atol=0.05, rtol=0)


def kept_for_backward(length, cp, window=(-1, 0), **options):
    """The bytes of one rank, for one document. Its own keys stand in for those that it would gather."""
    storages = {}
    tensors = [torch.ones(length // cp, heads, 8, requires_grad=True, **options) for heads in (4, 2, 2)]

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    planned = plan_segments(Documents.unpadded((length,)), window, cp, cp // 4, tensors[0].device)
    gathers = patch.object(function, "all_gather", lambda piece, *_: piece.repeat(cp, 1, 1))
    with gathers, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        note(attend(*tensors, planned, SimpleNamespace(size=lambda: cp)))
    return sum(storages.values())


@pytest.mark.parametrize("window", [(-1, 0), (100, 0)])
def test_one_long_document_under_cp_keeps_nothing_quadratic(window):
    assert kept_for_backward(8192, 4, window) < 2.1 * kept_for_backward(4096, 4, window)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"device": "cuda", "dtype": torch.bfloat16}, marks=pytest.mark.cuda)], ids=str
)
def test_a_cp_rank_keeps_only_its_own_keys_and_values(options):
    assert kept_for_backward(1024, 4, **options) < 0.26 * kept_for_backward(1024, 1, **options)


def without_the_host():
    """A tensor on the meta device has no values, so any look at one fails."""
    with parallel_run(cuda=False):
        model, lengths = tiny_gpt(num_layers=1)[0], np.array([3, 5])
        packed = params_for(boundaries.Documents(lengths, lengths), torch.device("meta"), causal=True)
        query, group = torch.ones(8, 2, 8, device="meta"), model.pg_collection.cp
        known = "max_seqlen" in rope_utils.apply_rotary_pos_emb.__code__.co_varnames
        options = {"cp_group": group} | ({"max_seqlen": 5} if known else {})
        frequencies = torch.ones(5, 1, 1, 8, device="meta")
        query = rope_utils.apply_rotary_pos_emb(query, frequencies, model.config, packed.cu_seqlens_q, **options)
        core = ContextParallelAttention(model.config, 1, AttnMaskType.causal)
        return core(query, query, query, packed_seq_params=packed).shape


def test_no_layer_reads_the_boundaries_from_the_device():
    assert alone(without_the_host) == (8, 1, 16)


def sliding(cp, by_mask):
    places = torch.arange(12)
    with parallel_run(cp=cp, cuda=False):
        model = MegatronParallel(tiny_gpt(num_layers=2, **{} if by_mask else {"window_size": (3, 0)}))
        mask = {"attention_mask": ~allowed(places, places, (3, 0))[None, None]} if by_mask else {}
        return model(iter([microbatch(11, 12) | mask])).item(), shards(model.chunks, lambda parameter: parameter.grad)


def test_a_sliding_window_in_megatrons_config_equals_its_mask():
    loss, gradients = alone(sliding, 1, True)
    for own in (alone(sliding, 1, False), *on_ranks(2, sliding, 2, False)):
        assert own[0] == pytest.approx(loss, abs=1e-5)
        assert_same_shards([own[1]], gradients)
