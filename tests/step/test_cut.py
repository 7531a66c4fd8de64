"""The context-parallel cut of dense batches, and padding."""

import pytest
import torch
from batches import CP2, cut, gpt_batch, ids, megatrons_cut, row
from hypothesis import given
from hypothesis import strategies as st

from nemo_datastep import BatchError, DataStep, Field, Topology, presets


@given(st.integers(2, 5), st.integers(1, 3), st.integers(1, 4), st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_cut_equals_megatron_cores(cp, rows, chunk, dtype):
    length = 2 * cp * chunk
    raw = gpt_batch(length, rows)
    raw["attention_mask"] = torch.arange(rows * length * length).view(rows, 1, length, length) % 7 == 0
    raw["loss_mask"] = ids(length, rows).to(dtype)
    raw["features"] = torch.arange(rows * length * 3).view(rows, length, 3)
    for rank in Topology(cp=cp).ranks():
        ours, theirs = cut(raw, rank.cp, topology=rank.topology), megatrons_cut(raw, rank)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert all(tensor.is_contiguous() for tensor in ours.values())


def test_an_unknown_per_token_key_is_cut_like_the_tokens():
    assert row(cut({"tokens": ids(), "weights": ids(start=10)}, cp=1)["weights"]) == [12, 13, 14, 15]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("labels", torch.tensor([3, 4])),
        ("labels", ids(4, 2)),
        ("pixel_values", ids(12, 6)),
        ("pixel_values", ids(8, 2)),
        ("image_grid_thw", ids(3)),
        ("attention_mask", torch.ones(2)),
        ("attention_mask", ids(8, 2).view(2, 1, 1, 8)),
        ("other", ids(5, 2)),
        ("scalar", torch.tensor(1.5)),
    ],
)
def test_what_is_not_per_token_stays_whole(key, value):
    assert torch.equal(cut({"tokens": ids(rows=2), key: value})[key], value)


def test_masks_are_cut_on_the_query_axis():
    assert row(cut({"tokens": ids(), "attention_mask": ids()})["attention_mask"]) == [0, 1, 6, 7]
    square = ids(8, 8).view(1, 1, 8, 8)
    assert torch.equal(cut({"tokens": ids(), "attention_mask": square})["attention_mask"], square[:, :, [0, 1, 6, 7]])


def test_an_expanded_mask_is_cut():
    mask = ids(8, 8).expand(2, 1, 8, 8)
    assert torch.equal(cut({"tokens": ids(rows=2), "attention_mask": mask}, 1)["attention_mask"], mask[:, :, 2:6])


def test_positions_are_cut_on_their_last_axis():
    positions = ids(8, 3).view(3, 1, 8)
    assert torch.equal(cut({"position_ids": positions, "tokens": ids()})["position_ids"], positions[..., [0, 1, 6, 7]])


def test_gradients_flow_through_the_cut():
    embeds = torch.ones(1, 8, 2, requires_grad=True)
    cut({"inputs_embeds": embeds})["inputs_embeds"].sum().backward()
    assert row(embeds.grad[..., 0]) == [1, 1, 0, 0, 0, 0, 1, 1]


def test_a_contiguous_split_and_none_give_their_own_tokens():
    assert row(cut(gpt_batch(), 1, DataStep(split="contiguous"))["tokens"]) == [4, 5, 6, 7]
    assert row(cut(gpt_batch(7), 1, DataStep(split=None))["tokens"]) == list(range(7))


def test_torchtitans_batch_is_cut_with_its_labels():
    inputs, labels = cut(({"input": ids(), "positions": ids()}, ids(start=1)))
    assert (row(inputs["input"]), row(inputs["positions"]), row(labels)) == ([0, 1, 6, 7], [0, 1, 6, 7], [1, 2, 7, 8])


def test_tokens_first_layouts_need_only_one_field():
    raw = {"input": torch.arange(8), "positions": torch.arange(8), "labels": torch.arange(1, 9)}
    with pytest.raises(BatchError, match=r'"input": Field\(seq_dim=0\)'):
        cut(raw)
    result = cut(raw, step=DataStep(fields={"input": Field(seq_dim=0)}))
    assert [value.tolist() for value in result.values()] == [[0, 1, 6, 7], [0, 1, 6, 7], [1, 2, 7, 8]]


def test_padding_weighs_nothing():
    result = cut(gpt_batch(7) | {"weights": ids(7, start=1)})
    assert {key: row(value) for key, value in result.items()} == {
        "tokens": [0, 1, 6, 0],
        "labels": [100, 101, 106, -100],
        "position_ids": [0, 1, 6, 7],
        "loss_mask": [1, 1, 1, 0],
        "weights": [1, 2, 7, 0],
    }


@pytest.mark.parametrize(("tp", "cp", "padded"), [(4, 1, 12), (4, 2, 16), (3, 2, 12), (1, 3, 12)])
def test_sequence_parallelism_pads_to_its_multiple(tp, cp, padded):
    topology = Topology(tp=tp, cp=cp, sequence_parallel=True)
    pieces = [cut(gpt_batch(9), rank, topology=topology) for rank in range(cp)]
    assert sorted(p for piece in pieces for p in row(piece["position_ids"])) == list(range(padded))
    assert sum(piece["loss_mask"].sum() for piece in pieces) == 9


def test_a_square_mask_of_known_polarity_is_padded():
    causal = torch.ones(1, 1, 7, 7, dtype=torch.bool).triu(1)
    mask = cut(gpt_batch(7) | {"attention_mask": causal}, step=presets.gpt)["attention_mask"]
    assert (~mask[0, 0]).sum(1).tolist() == [1, 2, 7, 0]
    assert mask[..., 7].all()


def cyclic():
    batch = {"tokens": ids(), "loop": []}
    batch["loop"] += [batch, batch]
    return batch


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"tokens": ids(7), "labels": ids(7)}, "'tokens' has length 7.*multiple of 4.*weight of 0"),
        (gpt_batch(7) | {"attention_mask": torch.ones(1, 1, 7, 7)}, "which value hides.*'attention_mask'"),
        (gpt_batch(7) | {"attention_mask": torch.ones(1, 1, 1, 7)}, "which value hides.*'attention_mask'"),
        (gpt_batch(7) | {"labels": ids(7).byte()}, "'labels'.*cannot hold.*-100"),
        ({"tokens": ids(), "w": ids(1, 8)}, r'"w": Field\(seq_dim=0\)'),
        ({"tokens": ids(), "labels": torch.arange(8)}, "'labels'.*unclear"),
        (gpt_batch() | {"position_ids": ids(12)}, "'position_ids'.*does not match 'tokens'"),
        (gpt_batch() | {"loss_mask": ids(4)}, "'loss_mask'.*does not match"),
        (gpt_batch() | {"attention_mask": ids(4)}, "'attention_mask'.*does not match"),
        (gpt_batch() | {"token_type_ids": ids(8, 2)}, "'token_type_ids'.*does not match"),
        ({"input_ids": [[1, 2, 3, 4], [5, 6]]}, "'input_ids' is a list"),
        ({"input_ids": [torch.arange(4), torch.arange(2)]}, "'input_ids' is a list"),
        ({"tokens": ids(), "labels": [[1, 2], [3]]}, "'labels' is a list"),
        ({"tokens": ids(), "labels": [torch.arange(8)]}, "'labels' is a list"),
        ({"tokens": ids(0)}, "'tokens'.*is empty"),
        ({"tokens": ids(8, 0)}, "'tokens'.*is empty"),
        ({"score": torch.ones(4)}, "no sequence to cut"),
        ({}, "no sequence to cut"),
        (cyclic(), "'loop' contains itself"),
    ],
)
def test_what_cannot_be_cut_is_refused_on_every_stage(raw, message):
    for rank in Topology(pp=3, cp=2).ranks():
        with pytest.raises(BatchError, match=message):
            DataStep()(iter([raw]), rank=rank)


def test_padding_can_be_forbidden():
    with pytest.raises(BatchError, match=r"length 7.*multiple of 4.*pad=False"):
        cut(gpt_batch(7), step=DataStep(pad=False))
    with pytest.raises(BatchError, match="shapes are fixed"):
        cut(gpt_batch(7), topology=Topology(pp=2, cp=2, fixed_shapes=True))


def test_the_plan_cache_is_bounded_and_keeps_ranks_and_lengths_apart():
    step = DataStep()
    for length in range(4, 1200, 4):
        for rank in CP2.ranks():
            assert row(cut({"tokens": ids(length)}, rank.cp, step)["tokens"])[0] == rank.cp * length // 4
    assert step._plan.cache_info().currsize == 256
