"""What a model needs besides its batch: experts' losses, multi-token prediction, positions, frozen parts."""

import functools

import pytest
import torch
from batches import ids
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer import MegatronModule, multi_token_prediction
from models import assert_same_shards, microbatch, shards, tiny_gpt
from processes import alone, on_ranks
from variants import moe_gpt, mtp_gpt

from nemo_datastep import BatchError, DataStep, LayoutError, MegatronParallel, Topology, current_rank
from nemo_datastep.megatron import ModelChunks, gpt_layer_spec, masked_sum, parallel_run, transformer_config

RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def full(number, length):
    return microbatch(number, length) | {"loss_mask": torch.ones(1, length)}


def gradients(chunks):
    return shards(chunks, lambda p: torch.zeros_like(p) if p.grad is None else p.grad)


def on_layout(layout, function, *args):
    return on_ranks(Topology(**layout).world_size, function, layout, *args)


def assert_as_expected(of_ranks, expected, atol=2e-5):
    for name, (loss, grads) in expected.items():
        if name in of_ranks[0]:
            assert [own[name][0] for own in of_ranks] == pytest.approx([loss] * len(of_ranks), abs=1e-5), name
            assert_same_shards([own[name][1] for own in of_ranks], grads, atol)


MOE = {
    "none": {"moe_aux_loss_coeff": 0.0},
    "balance": {"moe_aux_loss_coeff": 0.5},
    "z": {"moe_z_loss_coeff": 0.5},
    "by sequence": {"moe_aux_loss_coeff": 0.5, "moe_router_load_balancing_type": "seq_aux_loss"},
    "global": {"moe_aux_loss_coeff": 0.5, "moe_router_load_balancing_type": "global_aux_loss"},
    "recomputed": {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1, **RECOMPUTED},
    "all-gather": {
        "moe_aux_loss_coeff": 0.5,
        "moe_token_dispatcher_type": "allgather",
        "moe_shared_expert_intermediate_size": 8,
    },
}
LENGTHS = (5, 8, 2, 7)


def moe_by_autograd():
    """megatron-core's own rule, with a config that asks for per-token loss from the start."""
    with parallel_run(cuda=False):
        results = {}
        for name, settings in MOE.items():
            chunks, total = moe_gpt(calculate_per_token_loss=True, **settings), 0
            for batch in map(full, range(4), LENGTHS):
                loss = chunks(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]).sum()
                loss.backward()
                total += loss.item() / sum(LENGTHS)
            results[name] = total, shards(chunks, lambda p: (p.grad if p.grad is not None else 0 * p) / sum(LENGTHS))
        return results


def as_hugging_face(batch, padding):
    """The same tokens and targets, on a row that the dataset has padded."""
    keys = {"input_ids": batch["tokens"], "labels": batch["labels"], "attention_mask": batch["loss_mask"].long()}
    return {key: torch.nn.functional.pad(value, (0, padding), value=0) for key, value in keys.items()}


def own_forward(chunk, batch):
    return chunk(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])


def moe_trained(layout, variant):
    with parallel_run(**layout, cuda=False):
        results, batches, options = {}, list(map(full, range(4), LENGTHS)), {}
        if variant == "masked":
            batches, options = (
                [as_hugging_face(batch, 3) for batch in batches],
                {"data_step": DataStep(labels="shifted")},
            )
        elif variant == "padding_mask":
            batches = [batch | {"padding_mask": batch["loss_mask"] == 0} for batch in batches]
        elif variant == "own forward":
            options = {"forward_step": own_forward}
        for name, settings in MOE.items():
            chunks = moe_gpt(**settings)
            MegatronParallel(chunks, trainable=False)  # as validate before fit would
            results[name] = MegatronParallel(chunks, **options)(iter(batches), 4).item(), gradients(chunks)
        return results


@functools.cache
def moe_expected():
    return alone(moe_by_autograd)


@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        ({}, "plain"),
        ({}, "masked"),
        ({"cp": 2}, "padding_mask"),
        ({"cp": 3}, "own forward"),
        ({"cp": 2, "pp": 2}, "masked"),
        ({"tp": 2, "pp": 2}, "plain"),
    ],
    ids=str,
)
def test_experts_get_the_auxiliary_gradients_of_the_samples_alone(layout, variant):
    expected = moe_expected()
    for name in MOE.keys() - {"none", "all-gather"}:
        with pytest.raises(AssertionError):
            assert_same_shards([expected[name][1]], expected["none"][1], atol=1e-3)
    assert_as_expected(on_layout(layout, moe_trained, variant), expected)


def moe_rows(layout, padding):
    """Two rows for each DP rank."""
    with parallel_run(**layout, cuda=False) as rank:
        rows = [as_hugging_face(full(2 * rank.dp + row, 6), padding) for row in range(2)]
        batch, results = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}, {}
        for name in ("balance", "by sequence", "global", "z"):
            model = MegatronParallel(moe_gpt(**MOE[name]), data_step=DataStep(labels="shifted"))
            results[name] = model(iter([batch])).item(), gradients(model.chunks)
        return results


def test_padding_changes_no_auxiliary_loss_with_several_rows_and_dp_ranks():
    assert_as_expected(on_layout({"dp": 2, "cp": 2}, moe_rows, 3), on_layout({"dp": 2}, moe_rows, 0)[0])


BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "moe_aux_loss_coeff": 0.1}


def expert_bias(layout):
    with parallel_run(**layout, cuda=False):
        model = MegatronParallel(moe_gpt(**BIASED))
        nothing = as_hugging_face(full(0, 4), 0) | {
            "attention_mask": torch.zeros(1, 4),
            "labels": torch.full((1, 4), -100),
        }
        for number in range(6):
            model(iter([full(number, 5)]))
        biases = [buffer.tolist() for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
        model(iter([nothing, full(0, 5)]), 2)
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
        return biases


def wrapped_in_bf16():
    with parallel_run(cuda=False):
        chunks = moe_gpt(bf16=True, **BIASED)
        router = chunks[0].decoder.layers[0].mlp.router
        router.expert_bias.fill_(1.001)
        chunks[0].decoder.final_layernorm.bias.keep_in_fp32 = True
        MegatronParallel(chunks)
        tensors = router.weight, *chunks[0].decoder.final_layernorm.parameters(), router.local_tokens_per_expert
        return bool((router.expert_bias == 1.001).all()), [tensor.dtype is torch.bfloat16 for tensor in tensors]


def test_bf16_spares_what_megatron_core_keeps_in_fp32():
    assert alone(wrapped_in_bf16) == (True, [True, True, False, False])


def test_the_expert_bias_ignores_padding():
    expected = alone(expert_bias, {})
    assert any(any(layer) for layer in expected)
    assert on_layout({"cp": 2}, expert_bias) == [expected] * 2


def mtp_trained(layout, stages=None):
    packed = full(3, 12) | {"cu_seqlens": torch.tensor([[0, 5, 12]], dtype=torch.int32)}
    with parallel_run(**layout, cuda=False):
        results = {}
        for tied in (False, True):
            model = MegatronParallel(mtp_gpt(tied, pipeline_model_parallel_layout=stages))
            for name, batches in {"packed": [packed], "dense": [full(0, 7), full(1, 8)]}.items():
                results[f"{name}, tied={tied}"] = model(iter(batches), 2).item(), gradients(model.chunks)
        left = {"input_ids": ids(), "labels": ids(), "attention_mask": (ids() > 1).long()}
        with pytest.raises(BatchError, match="multi-token prediction would learn from it"):
            model(iter([left]))
        if stages:
            with pytest.raises(LayoutError, match="learned positions"):
                MegatronParallel(mtp_gpt(positions="learned_absolute", pipeline_model_parallel_layout=stages))
        return results


@functools.cache
def mtp_expected():
    return alone(mtp_trained, {})


@pytest.mark.parametrize(("layout", "stages"), [({"cp": 2}, None), ({"cp": 3}, None), ({"pp": 3}, "Ett|m|L")], ids=str)
def test_multi_token_prediction_gives_the_gradients_of_one_process(layout, stages):
    assert_as_expected(on_layout(layout, mtp_trained, stages), mtp_expected())


def first_weights(layout, tied):
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    with parallel_run(**layout, cuda=False):
        config = transformer_config(
            num_layers=2,
            hidden_size=16,
            num_attention_heads=2,
            mtp_num_layers=1,
            pipeline_model_parallel_layout="Ett|m|L",
        )
        options = {"position_embedding_type": "rope", "share_embeddings_and_output_weights": tied}
        spec = get_gpt_mtp_block_spec(config, gpt_layer_spec(), False)
        chunks = ModelChunks(
            functools.partial(GPTModel, config, gpt_layer_spec(), 64, 64, mtp_block_spec=spec, **options)
        )
        MegatronParallel(chunks)
        return chunks[0].shared_embedding_or_output_weight().detach()


@pytest.mark.parametrize("tied", [False, True])
def test_mtp_on_its_own_stage_starts_from_the_first_stages_embedding(tied):
    first, mtp, last = on_layout({"pp": 3}, first_weights, tied)
    assert (torch.equal(first, mtp), torch.equal(first, last)) == (True, tied)
    assert first.std().item() == pytest.approx(0.02, rel=0.1)


def learned_positions(layout):
    long, short = full(0, 63), full(1, 7)
    del short["position_ids"]
    with parallel_run(**layout, cuda=False):
        model = MegatronParallel(tiny_gpt(num_layers=1, model={"position_embedding_type": "learned_absolute"}))
        cases = {"padded past the table": long, "no positions": short}
        return {name: (model(iter([batch])).item(), gradients(model.chunks)) for name, batch in cases.items()}


def test_learned_positions_train_under_cp():
    assert_as_expected(on_layout({"cp": 3}, learned_positions), alone(learned_positions, {}))


def frozen(layout, settings):
    with parallel_run(**layout, cuda=False):
        results = {}
        for name, parts in {"embedding": ("embedding",), "first half": ("embedding", "layers.0")}.items():
            chunks = tiny_gpt(num_layers=2, **settings)
            for key, parameter in chunks[0].named_parameters() if current_rank().is_first else ():
                parameter.requires_grad_(not any(part in key for part in parts))
            results[name] = MegatronParallel(chunks)(iter([full(0, 8)] * 2), 2).item(), gradients(chunks)
        return results


@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=str)
def test_recomputed_layers_train_behind_a_frozen_embedding(layout):
    assert_as_expected(on_layout(layout, frozen, RECOMPUTED), alone(frozen, {}, {}))


class Wrapped(MegatronModule):
    def __init__(self, config, inner, **_):
        super().__init__(config)
        self.inner, self.pre_process, self.post_process = inner, True, True

    def set_input_tensor(self, _):
        pass


def transformers_models(layout):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    eyes = transformers.ViTModel(transformers.ViTConfig(image_size=4, patch_size=2, **sizes))

    def forward(chunk, batch):
        logits = chunk.inner(batch["tokens"]).logits
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        return masked_sum(losses, batch["loss_mask"])

    with parallel_run(**layout, cuda=False):
        config = transformer_config(num_layers=1, hidden_size=8, num_attention_heads=1)
        for model in (Wrapped(config, llama), llama):
            with pytest.raises(LayoutError, match="LlamaForCausalLM is a transformers model"):
                MegatronParallel(model)
        MegatronParallel(Wrapped(config, eyes))
        model = MegatronParallel(Wrapped(config, llama), data_step=DataStep(split=None), forward_step=forward)
        total, count = forward(model.chunks[0], full(0, 8))
        return model(iter([full(0, 8)])).item(), (total / count).item()


def test_a_transformers_model_is_refused_where_it_would_see_only_a_part_of_the_row():
    for loss, expected in on_layout({"cp": 2}, transformers_models):
        assert loss == pytest.approx(expected)
