"""The chunked head against whole logits and torch's cross entropy."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from models import microbatch, tiny_gpt
from pretrained import SAMPLES, loaded, mean_loss, random_model
from processes import Together, preload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from tuning import on_the_first_rank

from nemo_datastep import BatchError, MegatronParallel
from nemo_datastep.head import Head, Positions, head_loss, loss
from nemo_datastep.megatron import gpt_forward_step, load_pretrained, parallel_run, save_pretrained
from nemo_datastep.transformers import causal_lm_step, use_packed_attention

preload("transformers.models.llama.modeling_llama", "nemo_datastep.lightning.fsdp")

two_ranks = Together(2)
FINISHES = [None, lambda logits: logits / 3, lambda logits: 2 * torch.tanh(logits / 2)]


def in_small_chunks():
    return patch.object(loss, "_FEWEST_LOGITS_IN_A_CHUNK", 1)


@given(st.integers(0, 40), st.sampled_from(FINISHES), st.booleans(), st.booleans(), st.booleans(), st.integers(0, 2))
def test_losses_and_gradients_are_those_of_whole_logits(count, finish, summed, has_bias, is_frozen, padding):
    torch.manual_seed(count)
    hidden, weight, bias = (torch.randn(*shape).double().requires_grad_() for shape in ((count, 4), (9, 4), (9,)))
    weight.requires_grad_(not is_frozen)
    bias = bias if has_bias else None
    labels, weights = torch.randint(9 - padding, (count,)), torch.rand(count)
    weights[(trained := 2 * count // 3) :] = 0
    logits = (finish or torch.clone)(F.linear(hidden, weight, bias))[:, : 9 - padding]
    expected = 3 * (F.cross_entropy(logits, labels, reduction="none") * weights).sum()

    positions = Positions((1, 40), torch.arange(count), labels, weights if summed else None, trained)
    inputs = [tensor for tensor in (hidden, weight, bias) if tensor is not None and tensor.requires_grad]
    with in_small_chunks():
        output = head_loss(hidden, weight, bias, positions, Head(finish, vocabulary=9 - padding))
        found = 3 * (output.total if summed else (output.each * weights).sum())
        first, second = (torch.autograd.grad(found, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(found, expected)
    for gradients in (first, second):
        torch.testing.assert_close(
            gradients, torch.autograd.grad(expected, inputs, retain_graph=True), atol=1e-6, rtol=0
        )


class Logits(TorchDispatchMode):
    """Notes the most rows of a tensor that is as wide as the vocabulary, other than the head's weight."""

    def __init__(self, vocabulary=67, width=32):
        super().__init__()
        self.vocabulary, self.width, self.most_rows = vocabulary, width, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.shape[-1:] == (self.vocabulary,) and tensor.shape[0] != self.width:
                self.most_rows = max(self.most_rows, tensor.numel() // self.vocabulary)
        return result


def row():
    joined = {key: torch.cat([sample[key] for sample in SAMPLES])[None] for key in ("input_ids", "labels")}
    return joined | {"position_ids": torch.cat([torch.arange(len(sample["labels"])) for sample in SAMPLES])[None]}


def with_a_hook(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))


def with_a_backward_hook(model):
    model.lm_head.register_full_backward_pre_hook(lambda _, gradients: (gradients[0].flip(-1),))


def with_a_column_changed_in_place(model):
    forward = model.forward

    def favouring_the_first_token(*args, labels=None, num_items_in_batch=None, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits * 2
        output.logits[..., 0] = 5
        if labels is not None:
            output.loss = model.loss_function(output.logits, labels, 67, num_items_in_batch)
        return output

    model.forward = favouring_the_first_token


HEADS = {
    "plain": ("Llama", {}, None),
    "tied": ("Qwen3", {"tie_word_embeddings": True, "head_dim": 8}, None),
    "divided": ("Granite", {"logits_scaling": 3.0}, None),
    "multiplied": ("Cohere", {"logit_scale": 0.3}, None),
    "capped": ("Gemma2", {"final_logit_softcapping": 1.5, "attn_logit_softcapping": None, "head_dim": 8}, None),
    "biased": ("Phi", {}, None),
    "hooked": ("Llama", {}, with_a_hook),
    "changed by column": ("Llama", {}, with_a_column_changed_in_place),
    "hooked in backward": ("Llama", {}, with_a_backward_hook),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_model_of_transformers_gets_its_own_loss_and_a_plain_head_holds_no_rows_logits(kind):
    family, settings, change = HEADS[kind]
    reference, model = (random_model(family, **settings, eos_token_id=1, bos_token_id=1) for _ in range(2))
    for one in (reference, model) if change else ():
        change(one)
    (expected := mean_loss(reference)).backward()
    with in_small_chunks(), Logits() as logits:
        total, count = causal_lm_step(use_packed_attention(model), row())
        (total / count).backward()
    assert (total / count).item() == pytest.approx(expected.item(), abs=1e-5)
    for own, other in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, atol=1e-5, rtol=1e-4)
    assert logits.most_rows == (count if change else -(-row()["input_ids"].numel() // 16))


def test_a_compiled_model_gets_its_loss():
    model = torch.compile(use_packed_attention(random_model(num_hidden_layers=1)), backend="eager")
    total, count = causal_lm_step(model, row())
    total.backward()
    assert (total / count).item() == pytest.approx(mean_loss(random_model(num_hidden_layers=1)).item(), abs=1e-5)


def test_weights_that_are_learned_get_their_gradient():
    model, ids = use_packed_attention(random_model()), torch.tensor([[3, 4, 5]])
    weights = torch.ones(1, 3, requires_grad=True)
    causal_lm_step(model, {"tokens": ids, "labels": ids + 1, "loss_mask": weights})[0].backward()
    expected = F.cross_entropy(random_model()(ids).logits[0], ids[0] + 1, reduction="none")
    torch.testing.assert_close(weights.grad[0], expected)


def test_a_label_outside_the_vocabulary_is_refused_and_an_error_leaves_the_model_whole():
    model, ids = use_packed_attention(random_model()), torch.tensor([[3, 4, 5]])
    with pytest.raises(BatchError, match="holds 67, and the vocabulary has 67"):
        causal_lm_step(model, {"input_ids": ids, "labels": ids + 62})
    with pytest.raises(BatchError, match=r"'labels' are \[1, 2\], and the model has run on \[1, 3\]"):
        causal_lm_step(model, {"tokens": ids, "labels": ids[:, 1:]})
    with pytest.raises(IndexError):
        causal_lm_step(model, {"input_ids": ids + 99, "labels": ids})
    assert type(model.lm_head) is torch.nn.Linear


@two_ranks.test("resharded", "rounding")
def test_a_head_that_is_sharded_by_itself_gives_the_whole_loss(kind):
    mesh = init_device_mesh("cpu", (2,))
    model = use_packed_attention(random_model())
    policy = MixedPrecisionPolicy(output_dtype=torch.float16 if kind == "rounding" else None)
    fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    total, count = causal_lm_step(fully_shard(model, mesh=mesh), row())
    (total / count).backward()
    (expected := mean_loss(reference := random_model())).backward()
    assert total.dtype is torch.float32
    assert (total / count).item() == pytest.approx(expected.item(), abs=3e-4)
    torch.testing.assert_close(
        model.lm_head.weight.grad.full_tensor(), reference.lm_head.weight.grad, atol=3e-4, rtol=0
    )


def per_token(model, batch):
    losses = gpt_forward_step(model, batch, per_token=True)
    return losses.sum(), (losses != 0).sum()


UNDER_TP = {
    "plain": ({}, {}, gpt_forward_step),
    "tied, sequence parallel": ({"tie_word_embeddings": True}, {"sequence_parallel": True}, gpt_forward_step),
    "for each token, sequence parallel": ({}, {"sequence_parallel": True}, per_token),
}


@two_ranks.test(*UNDER_TP)
def test_under_tp_a_padded_vocabulary_trains_as_in_transformers(case):
    settings, overrides, step = UNDER_TP[case]
    reference = random_model("Qwen3", head_dim=8, **settings)
    with parallel_run(tp=2, cuda=False), in_small_chunks():
        on_the_first_rank(lambda: reference.save_pretrained("model"))
        model = MegatronParallel(chunks := load_pretrained("model", **overrides), forward_step=step)
        with Logits(vocabulary=34) as logits:
            found = model(iter([row()]))
        torch.optim.SGD(model.parameters(), lr=1).step()
        save_pretrained(chunks, "stepped")
    (expected := mean_loss(reference)).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    assert 0 < logits.most_rows <= 8
    torch.testing.assert_close(loaded("stepped").state_dict(), reference.state_dict(), atol=2e-5, rtol=0)


@two_ranks.test()
def test_unweighted_losses_are_megatrons_own_also_where_nothing_is_trained():
    batch = microbatch(2)
    with parallel_run(tp=2, cuda=False):
        (chunk,) = tiny_gpt(num_layers=1)
        expected = chunk(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        torch.testing.assert_close(gpt_forward_step(chunk, batch), expected)
        torch.testing.assert_close(gpt_forward_step(chunk, batch, per_token=True), expected * batch["loss_mask"])
        chunk.output_layer.register_forward_hook(lambda _, __, output: (output[0] * 0, None))
        torch.testing.assert_close(gpt_forward_step(chunk, batch), torch.full_like(expected, 64).log())


def doubled(losses, _):
    return losses.mul_(2)


def with_other_weights(losses, batch):
    batch["loss_mask"].fill_(1)
    return losses


EDITS = {"none": lambda losses, _: losses, "doubled": doubled, "other weights": with_other_weights}


@two_ranks.test(*EDITS)
def test_unweighted_losses_are_computed_once_unless_they_or_their_weights_change(edit):
    def gradients(is_plain):
        chunks = tiny_gpt(num_layers=1)
        if is_plain:
            chunks[0].output_layer.register_forward_hook(lambda *_: None)
        model = MegatronParallel(chunks, forward_step=lambda *args: EDITS[edit](gpt_forward_step(*args), args[1]))
        return model(iter([microbatch(2)])), [parameter.grad for parameter in model.parameters()]

    with parallel_run(tp=2, cuda=False), patch.object(loss, "_run_chunks", wraps=loss._run_chunks) as passes:
        torch.testing.assert_close(gradients(is_plain=False), gradients(is_plain=True))
    assert passes.call_count == (1 if edit == "none" else 2)


@two_ranks.test()
def test_with_apex_the_layers_still_have_an_rms_norm():
    def apexs(*_, **__):
        raise AssertionError("RMSNorm is not supported in FusedLayerNorm")

    norms = ("megatron.core.models.backends.LNImpl", "megatron.core.transformer.transformer_block.LayerNormImpl")
    with parallel_run(tp=2, cuda=False), patch(norms[0], apexs, create=True), patch(norms[1], apexs):
        on_the_first_rank(lambda: random_model("Qwen3", head_dim=8).save_pretrained("model"))
        found = MegatronParallel(load_pretrained("model"))(iter([row()]))
    assert found.item() == pytest.approx(
        mean_loss(transformers.Qwen3ForCausalLM.from_pretrained("model")).item(), abs=1e-5
    )
