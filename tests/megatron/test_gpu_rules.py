"""What is handed to Transformer Engine, FP8 and NCCL, against their documented rules. None of them runs here."""

import importlib.metadata
from unittest.mock import patch

import pytest
import torch
from batches import cut, gpt_batch, ids
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins.environments import LightningEnvironment
from models import assert_same_shards, microbatch, shards, tiny_gpt
from processes import alone, on_ranks

from nemo_datastep import (
    BatchError,
    DataStep,
    LayoutError,
    MegatronParallel,
    MegatronStrategy,
    Topology,
    packed_seq_params,
    presets,
)
from nemo_datastep.feed.world import World
from nemo_datastep.megatron import (
    ContextParallelAttention,
    gpt_forward_step,
    gpt_layer_spec,
    parallel_run,
    rank_of,
    token_loss,
)
from nemo_datastep.step import packed_params


def packed(*ends):
    return cut(gpt_batch(ends[-1]) | {"cu_seqlens": torch.tensor([0, *ends])})


def test_boundaries_are_one_tensor_unless_there_is_padding_to_tell_of():
    for params in (packed_seq_params(packed(4, 8)), packed_seq_params(packed(5, 8), causal=True)):
        assert params.cu_seqlens_q is params.cu_seqlens_q_padded is params.cu_seqlens_kv is params.cu_seqlens_kv_padded
    assert params.cu_seqlens_q.tolist() == [0, 8, 12]
    assert packed_seq_params(packed(5, 8)).cu_seqlens_q.tolist() == [0, 5, 8]


@pytest.mark.parametrize("release", ["2.9.0", "2.17.1+cu13", "2.18.0"])
def test_padding_after_the_last_document_is_seen_by_every_release(release):
    packed_params._overlooks_last_boundary.cache_clear()
    with patch.object(importlib.metadata, "version", lambda _: release):
        params = packed_seq_params(packed(4, 7))
    packed_params._overlooks_last_boundary.cache_clear()
    real, padded = params.cu_seqlens_q, params.cu_seqlens_q_padded
    assert real is not padded if release == "2.18.0" else not torch.equal(real[:-1], padded[:-1])
    assert (real.unique().tolist(), padded.unique().tolist()) == ([0, 4, 7], [0, 4, 8])


class CausalOnly(torch.nn.Module):
    """Like Transformer Engine's core under a causal layer spec, it ignores the mask."""

    def __init__(self, **settings):
        super().__init__()
        self.inner = ContextParallelAttention(**settings)

    def forward(self, query, key, value, attention_mask, **options):
        return self.inner(query, key, value, None, **options)


def causal_only(_):
    spec = gpt_layer_spec()
    spec.submodules.self_attention.submodules.core_attention = lambda config, **rest: CausalOnly(config=config, **rest)
    return spec


def masks(layout):
    causal = torch.ones(1, 1, 7, 7, dtype=torch.bool).triu(1)
    in_documents = causal | (ids(7).T >= 3) & (ids(7) < 3)
    batch = microbatch(6, 7)
    right = {"input_ids": batch["tokens"], "labels": batch["tokens"], "attention_mask": (ids(7) < 5).long()}
    with parallel_run(**layout, cuda=False):
        step = DataStep({"attention_mask": presets.gpt.fields["attention_mask"]})
        ours, other = (MegatronParallel(tiny_gpt(spec, num_layers=2), data_step=step) for spec in (None, causal_only))
        ends_padded = batch | {"attention_mask": causal | (ids(7) >= 5), "loss_mask": (ids(7) < 5).float()}
        for accepted in (
            batch | {"attention_mask": causal},
            ends_padded,
            right,
            right | {"attention_mask": ids(7) < 9},
        ):
            assert other(iter([accepted])).item() == pytest.approx(ours(iter([accepted])).item(), abs=1e-5)
        for mask in (in_documents, causal & (ids(7) > 2)):
            with pytest.raises(BatchError, match="ignores 'attention_mask'"):
                other(iter([batch | {"attention_mask": mask}]))
        with pytest.raises(BatchError, match="pads on the left"):
            other(iter([right | {"attention_mask": (ids(7) > 1).long()}]))
        with pytest.raises(BatchError, match="pass ~mask"):
            ours(iter([batch | {"attention_mask": ~causal}]))
        return True


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "cp": 2}], ids=str)
def test_a_mask_that_the_core_would_ignore_is_refused_and_our_own_padding_is_not(layout):
    assert all(on_ranks(Topology(**layout).world_size, masks, layout))


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 3), st.booleans(), st.sampled_from([16, 32])
)
def test_each_ranks_tokens_are_a_multiple_for_fp8(lengths, cp, sequence_parallel, multiple):
    topology = Topology(tp=2, cp=cp, sequence_parallel=sequence_parallel, token_multiple=multiple)
    raw = gpt_batch(sum(lengths)) | ({"cu_seqlens": torch.tensor([0, *lengths]).cumsum(0)} if lengths[1:] else {})
    pieces = [cut(raw, rank, topology=topology) for rank in range(cp)]
    assert all(piece["tokens"].numel() % (multiple * (1 + sequence_parallel)) == 0 for piece in pieces)
    assert sorted(n for piece in pieces for n in piece["tokens"][piece["loss_mask"] > 0].tolist()) == [
        *range(sum(lengths))
    ]


def fp8():
    with parallel_run(cuda=False):
        chunks, multiples = tiny_gpt(num_layers=1), []
        model, config, layer = MegatronParallel(chunks), chunks[0].config, chunks[0].decoder.layers[0]
        for config.fp8, config.fp8_recipe in ((None, "delayed"), ("hybrid", "mxfp8"), ("hybrid", "tensorwise")):
            multiples.append(rank_of(chunks[0]).topology.token_multiple)
        layer.is_first_microbatch, seen = False, []

        def forward(_, batch):
            seen.append(layer.is_first_microbatch)
            layer.is_first_microbatch = False  # as Transformer Engine's layers do
            return batch["loss_mask"]

        model.forward_step = forward
        with torch.no_grad():
            model(iter([microbatch(0)] * 2), 2)
        return multiples, seen


def test_fp8_sets_the_multiple_and_evaluation_starts_with_fresh_weights():
    assert alone(fp8) == ([1, 32, 16], [True, False])


def test_nccl_is_not_started_eagerly():
    strategy = MegatronStrategy()
    strategy.cluster_environment, strategy.parallel_devices = LightningEnvironment(), [torch.device("cuda", 0)]
    with patch("torch.distributed.init_process_group") as init, patch.dict("os.environ"), patch("atexit.register"):
        strategy.setup_distributed()
    assert init.call_args.args == ("nccl",)
    assert init.call_args.kwargs.get("device_id") is None


STEPS = [[8, 8], [8, 8], [8, 12], [7, 7], [12, 12], [8]]


def exchanges(layout, settings):
    told = patch.object(World, "send_numbers", autospec=True, side_effect=World.send_numbers)
    with parallel_run(**layout, cuda=False), told as spy:
        model, results = MegatronParallel(tiny_gpt(**settings)), []
        for lengths in STEPS:
            spy.reset_mock()
            loss = model(iter(map(microbatch, (6, 7), lengths)), 2).item()
            results.append((spy.called, loss, shards(model.chunks, lambda parameter: parameter.grad)))
        return results


@pytest.mark.parametrize(
    ("layout", "settings", "told"),
    [
        ({"pp": 2, "cp": 2}, {}, [True, False, True, False, False, False]),
        ({"pp": 2, "vp": 2}, {}, [True, False, True, False, False, True]),  # the last step has an idle turn
        ({"pp": 2}, {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}, [True] * 6),
    ],
    ids=["cp", "vp", "asked"],
)
def test_stages_tell_each_other_shapes_only_when_these_may_differ(layout, settings, told):
    of_ranks = on_ranks(Topology(**layout).world_size, exchanges, layout, settings)
    for step, (_, loss, gradients) in enumerate(alone(exchanges, {}, {})):
        assert [own[step][:2] for own in of_ranks] == [(told[step], pytest.approx(loss, abs=1e-5))] * len(of_ranks)
        assert_same_shards([own[step][2] for own in of_ranks], gradients)


def shortening(lengths):
    def forward(chunk, batch):
        short = {key: value[:, :length] for key, value in batch.items() if getattr(value, "ndim", 0) == 2}
        output = gpt_forward_step(chunk, batch | short)
        return token_loss(output, batch | short) if chunk.post_process else output

    with parallel_run(pp=2, cuda=False):
        model, losses = MegatronParallel(tiny_gpt(), forward_step=forward), []
        for length in lengths:  # noqa: B007
            losses.append(model(iter([microbatch(7)])).item())
        return losses


def test_a_forward_step_that_changes_shapes_is_followed_or_stopped():
    short, whole, again = on_ranks(2, shortening, [4, 8, 4])[0]
    assert short == again != whole
    with pytest.raises(AssertionError, match=f"{LayoutError.__name__}: The forward step returned"):
        on_ranks(2, shortening, [8, 4])
