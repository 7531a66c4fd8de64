"""`MegatronParallel` in a plain loop, on real processes, against one process. Gradients are compared too."""

import functools
import itertools

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from models import VOCAB, Norm, assert_same_shards, loader, microbatch, shards, tiny_gpt
from processes import alone, on_ranks
from torch.utils.data import default_collate

from nemo_datastep import (
    BatchError,
    Checks,
    DataStep,
    LayoutError,
    MegatronParallel,
    current_rank,
    gather_sequence,
    presets,
    split_sequence,
)
from nemo_datastep.megatron import gpt_forward_step, gpt_layer_spec, masked_sum, parallel_run, token_loss

DOCUMENTS = [[5, 1, 6], [9, 3]]


def text(length, seed):
    return torch.randint(1, VOCAB, (1, length), generator=torch.Generator().manual_seed(seed))


def document(length, seed):
    return microbatch(seed, length) | {"loss_mask": torch.ones(1, length), "id": None}


def packed():
    seeds = itertools.count()
    rows = [[document(length, next(seeds)) for length in lengths] for lengths in DOCUMENTS]
    keys = ("tokens", "labels", "position_ids", "loss_mask")
    batch = {key: torch.cat([torch.cat([one[key] for one in row], 1) for row in rows]) for key in keys}
    return batch | {"cu_seqlens": torch.tensor([[0, 5, 6, 12, -1], [0, 9, 12, -1, -1]], dtype=torch.int32)}


def prefix_mask():
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    mask[..., :3] = False
    return mask


def left_padded():
    keep = torch.tensor([[0, 0, 0, 1, 1, 1, 1]])
    labels = text(7, 1).masked_fill(keep.cumsum(1) <= 1, -100)
    return {"input_ids": text(7, 1), "labels": labels, "attention_mask": keep}


CASES = {
    "uneven weights": lambda: [microbatch(number) for number in range(4)],
    "lengths 8 and 12, and padding": lambda: [microbatch(i, length) for i, length in enumerate([8, 12, 7, 12, 8])],
    "one microbatch": lambda: [microbatch(5)],
    "a CP rank without a valid token": lambda: [microbatch(1)] * 2,
    "fractional weights": lambda: [microbatch(7) | {"loss_mask": torch.linspace(0, 0.3, 8)[None]}] * 2,
    "custom mask": lambda: [microbatch(number) | {"attention_mask": prefix_mask()} for number in (6, 7)],
    "packed": lambda: [packed()],
    "documents one by one": lambda: [document(n, seed) for seed, n in enumerate(itertools.chain(*DOCUMENTS))],
    "left padded": lambda: [left_padded()],
    "not padded": lambda: [{"input_ids": text(7, 1)[:, 3:], "labels": text(7, 1)[:, 3:]}],
    "flattened": lambda: [{"input_ids": text(9, 2), "labels": text(9, 2), "position_ids": torch.arange(9)[None] % 5}],
    "not flattened": lambda: [{"input_ids": part, "labels": part} for part in text(9, 2).split(5, 1)],
}


def with_own_norms(config):
    spec = gpt_layer_spec()
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
    return TransformerBlockSubmodules([spec] * get_num_layers_to_build(config), Norm)


MODELS = {
    "plain": dict,
    "tied": lambda: {
        "model": {"share_embeddings_and_output_weights": True},
        "num_attention_heads": 4,
        "num_query_groups": 2,
    },
    "recomputed": lambda: {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "sequence parallel": lambda: {"spec": with_own_norms, "sequence_parallel": current_rank().topology.tp > 1},
    "stock attention": lambda: {"spec": lambda _: get_gpt_layer_local_spec()},
}


def run_cases(layout, kind, names):
    with parallel_run(**layout, cuda=False) as rank:
        step = DataStep(fields={"attention_mask": presets.gpt.fields["attention_mask"]})
        model, results = MegatronParallel(tiny_gpt(**MODELS[kind]()), data_step=step), {}
        for name in names:
            batches = CASES[name]()[rank.dp :: rank.topology.dp]
            loss = model(iter(batches), microbatches=5).item()
            gradients = shards(model.chunks, lambda parameter: parameter.grad)
            with torch.no_grad():
                results[name] = loss, gradients, model([iter(batches) for _ in model.chunks], microbatches=5).item()
        return results


@functools.cache
def one_process(kind):
    return alone(run_cases, {}, kind, list(CASES))


@pytest.mark.parametrize(
    ("world", "layout", "kind"),
    [
        (4, {"pp": 2, "cp": 2}, "plain"),
        (4, {"tp": 2, "dp": 2}, "plain"),
        (2, {"pp": 2, "vp": 2}, "plain"),
        (3, {"cp": 3}, "plain"),
        (4, {"pp": 4}, "plain"),
        (4, {"pp": 2, "vp": 2, "dp": 2}, "tied"),
        (4, {"cp": 2, "dp": 2}, "recomputed"),
        (4, {"tp": 2, "cp": 2}, "sequence parallel"),
        (4, {"tp": 2, "pp": 2}, "sequence parallel"),
    ],
    ids=str,
)
def test_loss_and_gradients_equal_one_process(world, layout, kind):
    of_ranks = on_ranks(world, run_cases, layout, kind, list(CASES))
    for name, (loss, gradients, _) in one_process(kind).items():
        for own in of_ranks:
            assert (own[name][0], own[name][2]) == pytest.approx((loss, loss), abs=1e-5), name
        assert_same_shards([own[name][1] for own in of_ranks], gradients)


@pytest.mark.parametrize(
    ("together", "apart"),
    [("packed", "documents one by one"), ("left padded", "not padded"), ("flattened", "not flattened")],
)
def test_packing_and_padding_change_nothing(together, apart):
    results = one_process("plain")
    assert results[together][0] == pytest.approx(results[apart][0], abs=1e-5)
    assert_same_shards([results[together][1]], results[apart][1])


def test_our_attention_equals_megatron_cores():
    for name, (loss, gradients, _) in alone(
        run_cases, {}, "stock attention", ["uneven weights", "custom mask"]
    ).items():
        assert one_process("plain")[name][0] == pytest.approx(loss, abs=1e-5)
        assert_same_shards([one_process("plain")[name][1]], gradients)


def against_autograd():
    with parallel_run(cuda=False):
        chunks, batches = tiny_gpt(), CASES["uneven weights"]()
        sums = [
            (chunks(b["tokens"], b["position_ids"], None, labels=b["labels"]) * b["loss_mask"]).sum() for b in batches
        ]
        expected = sum(sums) / sum(batch["loss_mask"].sum() for batch in batches)
        expected.backward()
        return expected.item(), shards(chunks, lambda parameter: parameter.grad)


def test_one_process_equals_plain_autograd():
    loss, gradients = alone(against_autograd)
    assert one_process("plain")["uneven weights"][0] == pytest.approx(loss, abs=1e-5)
    assert_same_shards([one_process("plain")["uneven weights"][1]], gradients)


def given_losses(cp):
    """The model's loss for a token is the token's value times one weight, which is 1."""
    with parallel_run(cp=cp, cuda=False):
        chunks = tiny_gpt()
        weight = chunks[0].decoder.final_layernorm.weight
        model = MegatronParallel(chunks, forward_step=lambda _, batch: batch["tokens"] * weight[0])

        def run(*rows):
            batches = [{"tokens": torch.tensor([values]), "loss_mask": torch.tensor([mask])} for values, mask in rows]
            with torch.no_grad():
                validation = model(iter(batches), len(batches)).item()
            return model(iter(batches), len(batches)).item(), weight.grad[0].item(), validation

        counting = [1.0, 2, 3, 4, 5, 6, 7, 8]
        return [
            run(([3.0, 9, 9, 9], [1, 0, 0, 0]), ([1.0, 1, 1, 9], [1, 1, 1, 0])),
            run((counting, [1] * 8)),
            run((counting, [1, 1, 0, 0, 0, 0, 0, 0])),
            run((counting, [0] * 8)),
        ]


@pytest.mark.parametrize("cp", [1, 2])
def test_the_loss_is_the_mean_over_valid_tokens(cp):
    assert on_ranks(cp, given_losses, cp) == [[(1.5,) * 3, (4.5,) * 3, (1.5,) * 3, (0.0,) * 3]] * cp


def mtp_gradients(pp):
    # Without Transformer Engine, this function of megatron-core 0.21 fails as MTP is built.
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    with parallel_run(pp=pp, cuda=False):
        spec = {"mtp_block_spec": lambda config: get_gpt_mtp_block_spec(config, gpt_layer_spec(), False)}
        model = MegatronParallel(tiny_gpt(mtp_num_layers=1, mtp_loss_scaling_factor=0.1, model=spec))
        loss = model(iter(CASES["uneven weights"]()), 4).item()
        return loss, [rank.has_mtp for rank in model.ranks], shards(model.chunks, lambda parameter: parameter.grad)


def test_the_stage_with_mtp_gets_its_tokens():
    (loss, _, gradients), of_ranks = alone(mtp_gradients, 1), on_ranks(2, mtp_gradients, 2)
    assert [own[:2] for own in of_ranks] == [(pytest.approx(loss), [False]), (pytest.approx(loss), [True])]
    assert_same_shards([own[2] for own in of_ranks], gradients)


def distributed_optimizer(dp):
    with parallel_run(cuda=False) as rank:
        ddp = DistributedDataParallelConfig(use_distributed_optimizer=dp > 1, overlap_grad_reduce=dp > 1)
        model = MegatronParallel(tiny_gpt(), ddp_config=ddp)
        config = OptimizerConfig(lr=1e-3, use_distributed_optimizer=dp > 1)
        optimizer, losses = get_megatron_optimizer(config, model.ddp), []
        for count in (4, 3, 1, 4):
            losses.append(model(iter(CASES["uneven weights"]()[:count][rank.dp :: dp]), 4).item())
            optimizer.step()
        return losses


def test_megatron_cores_distributed_optimizer_with_overlap_trains_like_one_process():
    assert on_ranks(2, distributed_optimizer, 2) == [pytest.approx(alone(distributed_optimizer, 1), abs=1e-4)] * 2


def logits(cp):
    def forward(chunk, batch):
        return gather_sequence(gpt_forward_step(chunk, {**batch, "labels": None}))

    with parallel_run(cp=cp, cuda=False):
        whole = torch.arange(7.0)[None].requires_grad_()
        gathered = gather_sequence(split_sequence(whole), length=7)
        (gathered * torch.arange(7)).sum().backward()
        torch.distributed.all_reduce(whole.grad)
        assert gathered.tolist() == whole.tolist() == (whole.grad / cp).tolist()
        model = MegatronParallel(tiny_gpt(), forward_step=forward, trainable=False)
        return model.predict(iter([microbatch(0, 7), packed()]), 2)


def test_predictions_come_back_in_input_order():
    expected = alone(logits, 1)
    assert [output.shape for output in expected] == [(1, 7, VOCAB), (2, 12, VOCAB)]
    torch.testing.assert_close(on_ranks(2, logits, 2), [expected] * 2, atol=1e-4, rtol=0)


def failures():
    def broken():
        raise ValueError("disk on fire")
        yield

    with parallel_run(pp=2, cp=2, cuda=False) as rank:
        model, odd_one = MegatronParallel(tiny_gpt(), checks=Checks(steps=0)), rank.pp == rank.cp == 1
        with pytest.raises(BatchError, match="'position_ids'"):
            model(iter([microbatch(0) | ({"position_ids": torch.zeros(1, 3)} if odd_one else {})]))
        with pytest.raises(ValueError if odd_one else RuntimeError, match="disk on fire"):
            model(broken() if odd_one else iter([microbatch(0)]))
        with pytest.raises(BatchError, match="different numbers of microbatches"):
            model(iter([microbatch(0)] * (1 + odd_one)), 2)
        with pytest.raises(StopIteration):
            model(iter([]))
        with pytest.raises(TypeError, match="Pass an iterator"):
            model([microbatch(0)])
        with pytest.raises(LayoutError, match="5 layers do not divide over pp=2"):
            tiny_gpt(num_layers=5)
        with pytest.raises(LayoutError, match="context_parallel_size=1, and this run has 2"):
            MegatronParallel(tiny_gpt(context_parallel_size=1))
        with pytest.raises(BatchError, match="second batch"):
            MegatronParallel(tiny_gpt(), data_step=lambda batches: (next(batches), next(batches)))(iter([1, 2]))
        return model(iter([microbatch(0)])).item()


def test_a_failure_on_one_rank_is_raised_on_all_and_leaves_them_in_step():
    assert len(set(on_ranks(4, failures))) == 1


def contiguous_split():
    with parallel_run(cp=2, cuda=False), pytest.raises(LayoutError) as caught:
        MegatronParallel(tiny_gpt(), data_step=DataStep(split="contiguous"))(iter([microbatch(0)]))
    return str(caught.value)


def test_the_attention_core_refuses_another_layout():
    assert all("zigzag" in message for message in on_ranks(2, contiguous_split))


@pytest.mark.parametrize(
    ("output", "batch", "message"),
    [
        (torch.tensor(1.0), {"loss_mask": torch.ones(1, 4)}, "a mean"),
        (torch.ones(1, 4, 9), {"loss_mask": torch.ones(1, 4)}, r"losses are \[1, 4, 9\]"),
        (torch.ones(1, 4), {"input_ids": None, "labels": torch.ones(1, 4)}, "shifts the labels"),
        (torch.ones(1, 4), {}, "no 'loss_mask'"),
    ],
)
def test_the_default_loss_does_not_guess(output, batch, message):
    with pytest.raises(BatchError, match=message):
        token_loss(output, batch)


def test_what_weighs_nothing_does_not_count():
    losses = torch.tensor([[1.0, float("nan"), 4.0]])
    assert masked_sum(losses, torch.tensor([[1, 0, 0.5]])) == (3.0, 1.5)
    assert token_loss(losses, {"labels": torch.tensor([[5, -100, 6]]), "loss_mask": torch.ones(1, 3)}) == (5.0, 2.0)


def shuffled_in_a_plain_loop():
    torch.manual_seed(0)
    with parallel_run(pp=2, cuda=False) as rank:
        model, seen = MegatronParallel(tiny_gpt(hidden_dropout=0.1)), []
        data = loader(4, shuffle=True, collate_fn=lambda rows: seen.append(rows[0]["id"]) or default_collate(rows))
        for _ in range(5):
            model(iter(data), 4)
        with pytest.raises(BatchError, match="'tokens' differs between rank pp=0 and rank pp=1"):
            MegatronParallel(tiny_gpt())(iter([microbatch(rank.pp)]))
        return seen


def test_stages_of_a_plain_loop_shuffle_alike_or_are_stopped():
    first, last = on_ranks(2, shuffled_in_a_plain_loop)
    assert first == last != first[:4] * 5


def test_a_nested_loss_mask_does_not_override_the_batchs_own():
    losses, none = torch.ones(1, 2), {"loss_mask": torch.zeros(1, 2)}
    assert token_loss(losses, {"loss_mask": torch.ones(1, 2), "teacher": none}) == (2, 2)
    with pytest.raises(BatchError, match=r"'a\.loss_mask' and 'b\.loss_mask'"):
        token_loss(losses, {"a": none, "b": none})
