"""Packed rows in every dialect, and Hugging Face batches."""

import copy
import dataclasses
import itertools

import pytest
import torch
from batches import cut, gpt_batch, ids, owned_by_loop, row
from hypothesis import given
from hypothesis import strategies as st

from nemo_datastep import BatchError, DataStep, Topology, packed_seq_params
from nemo_datastep.running.loss import token_loss


def bounds(*rows):
    return torch.tensor(rows, dtype=torch.int32)


def boundaries_of(batch):
    params = packed_seq_params(batch)
    return params.cu_seqlens_q.tolist(), params.cu_seqlens_q_padded.tolist(), params.max_seqlen_q


def test_nemos_packed_row_is_cut_inside_each_document():
    raw = gpt_batch(12) | {"cu_seqlens": bounds([0, 8, 12, -1]), "attention_mask": torch.ones(1)}
    first, second = cut(raw, 0), cut(raw, 1)
    assert (row(first["tokens"]), row(second["tokens"])) == ([0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10])
    assert (row(first["cu_seqlens"]), first["attention_mask"].tolist()) == ([0, 8, 12, -1], [1])
    assert boundaries_of(second) == ([0, 8, 12], [0, 8, 12], 8)


def test_padding_keeps_nemos_dialect():
    keys = {"cu_seqlens": bounds([0, 5, 8, -1]), "cu_seqlens_argmin": torch.tensor([[3]]), "max_seqlen": bounds([5])}
    result = cut(gpt_batch() | keys, 1)
    assert row(result["labels"]) == [102, 103, 104, -100, 106, 107]
    assert {key: row(value) for key, value in result.items() if "seqlen" in key} == {
        "cu_seqlens": [0, 8, 12, -1],
        "cu_seqlens_argmin": [3],
        "max_seqlen": [8],
        "cu_seqlens_unpadded": [0, 5, 8, -1],
        "cu_seqlens_unpadded_argmin": [3],
    }


def test_padding_keeps_megatrons_dialect():
    result = cut(gpt_batch() | {"cu_seqlens": bounds([0, 5, 8, 8, 8]), "max_seqlen": torch.tensor([5])})
    assert (row(result["cu_seqlens"]), row(result["cu_seqlens_padded"])) == ([0, 5, 8], [0, 8, 12])
    assert result["max_seqlen"].tolist() == [8]


def test_rows_that_came_padded_are_cut_by_their_padded_boundaries():
    result = cut(gpt_batch(12) | {"cu_seqlens": bounds([0, 5, 8]), "cu_seqlens_padded": bounds([0, 8, 12])})
    assert row(result["tokens"]) == [0, 1, 6, 7, 8, 11]
    assert boundaries_of(result) == ([0, 5, 8], [0, 8, 12], 8)


def test_packed_seq_params_inside_a_batch_follow_the_padding():
    params = packed_seq_params(gpt_batch() | {"cu_seqlens": bounds([0, 5, 8])})
    result = cut(gpt_batch() | {"packed_seq_params": params})["packed_seq_params"]
    assert (result.cu_seqlens_kv.tolist(), result.cu_seqlens_kv_padded.tolist()) == ([0, 5, 8], [0, 8, 12])
    assert (result.max_seqlen_kv, params.max_seqlen_kv) == (8, 5)


def test_several_rows_without_cp_stay_rows():
    result = cut(gpt_batch(8, 2) | {"cu_seqlens": bounds([0, 3, 8, -1], [0, 6, -1, -1])}, topology=Topology(pp=3), pp=1)
    assert result["position_ids"].shape == (2, 8)
    assert boundaries_of(result) == ([0, 3, 8, 14, 16], [0, 3, 8, 14, 16], 6)


def test_a_stage_without_per_token_tensors_still_knows_the_rows_end():
    raw = {"tokens": ids(8, 2), "cu_seqlens": bounds([0, 3], [0, 6])}
    assert boundaries_of(cut(raw, topology=Topology(pp=3), pp=1))[1] == [0, 3, 8, 14, 16]


def test_dense_batches_have_no_packed_params():
    assert packed_seq_params(gpt_batch()) is None
    assert packed_seq_params(cut({"input_ids": ids(), "labels": ids()})) is None


def test_joined_rows_take_shared_and_multimodal_positions_along():
    raw = gpt_batch(4, 2) | {"cu_seqlens": bounds([0, 4], [0, 4]), "positions": torch.arange(4)}
    result = cut(raw | {"position_ids": ids(4, 6).view(3, 2, 4)})
    assert result["position_ids"].tolist() == [[[0, 3, 4, 7]], [[8, 11, 12, 15]], [[16, 19, 20, 23]]]
    assert result["positions"].tolist() == [[0, 3, 0, 3]]


def test_hugging_face_labels_are_shifted_before_the_cut():
    raw = {"input_ids": ids(), "labels": ids(start=10)}
    first, second = cut(raw, 0), cut(raw, 1)
    assert (row(first["shift_labels"]), row(second["shift_labels"])) == ([11, 12, 17, -100], [13, 14, 15, 16])
    assert (row(first["position_ids"]), row(first["labels"])) == ([0, 1, 6, 7], [10, 11, 16, 17])
    assert list(raw) == ["input_ids", "labels"]
    assert cut(raw, topology=Topology(pp=2, cp=2))["shift_labels"] is None


def test_given_shift_labels_are_kept():
    assert row(cut({"input_ids": ids(), "labels": ids(), "shift_labels": ids(start=50)})["shift_labels"]) == [
        50,
        51,
        56,
        57,
    ]


def test_restarting_positions_are_documents():
    raw = {"input_ids": ids(), "labels": ids(start=10), "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3]])}
    packed = cut(raw)
    assert (row(packed["input_ids"]), row(packed["shift_labels"])) == ([0, 3, 4, 7], [11, -100, 15, -100])
    assert (packed["cu_seq_lens_q"].tolist(), packed["max_length_k"]) == ([0, 4, 8], 4)
    assert row(cut(raw | {"attention_mask": torch.ones(1, 8)})["input_ids"]) == [0, 3, 4, 7]


def test_a_container_that_cannot_take_new_keys_says_so():
    fields = ["input_ids", "labels"]
    with pytest.raises(BatchError, match="field `shift_labels`"):
        cut(dataclasses.make_dataclass("Batch", fields)(ids(), ids()))
    roomy = dataclasses.make_dataclass("Batch", [*fields, "shift_labels", "position_ids"])
    assert row(cut(roomy(ids(), ids(), None, None)).shift_labels) == [1, 2, 7, -100]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cu_seqlens": bounds([0, 6, 4, 8])}, "'cu_seqlens' decreases from 6 to 4"),
        ({"cu_seqlens": bounds([0, 4, -1, 8])}, "'cu_seqlens' decreases"),
        ({"cu_seqlens": bounds([0, 4, 12])}, "'cu_seqlens' reaches 12"),
        ({"cu_seqlens": bounds([4, 8])}, "'cu_seqlens' must start at 0"),
        ({"cu_seqlens": bounds([0, 8], [0, 8])}, "'cu_seqlens' has 2 row"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, "'cu_seqlens' is torch.float32"),
        ({"cu_seqlens": bounds([])}, "'cu_seqlens' is torch.int32"),
        ({"cu_seqlens": [0, 4, 8]}, "'cu_seqlens' is a list"),
        ({"cu_seq_lens_q": bounds([0, 4, 8]), "cu_seq_lens_k": bounds([0, 3, 8])}, "'cu_seq_lens_k' disagrees"),
        ({"cu_seqlens": bounds([0, 5, 8]), "cu_seqlens_padded": bounds([0, 4, 8])}, "'cu_seqlens' disagrees"),
        ({"cu_seqlens": bounds([0, 4, 8, -1]), "cu_seqlens_argmin": bounds([2])}, "'cu_seqlens_argmin' is"),
        ({"cu_seqlens": bounds([0, 4, 8]), "max_seqlen": 3}, "'max_seqlen' is 3"),
        (
            {"cu_seqlens": bounds([0, 3, 8]), "attention_mask": torch.ones(1, 1, 8, 8)},
            "'attention_mask'.*drop the mask",
        ),
    ],
)
def test_bad_boundaries_are_refused_on_every_stage(keys, message):
    for rank in Topology(pp=3, cp=2).ranks():
        with pytest.raises(BatchError, match=message):
            DataStep()(iter([gpt_batch() | keys]), rank=rank)


def test_positions_that_disagree_with_the_boundaries_are_refused():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    with pytest.raises(BatchError, match="'position_ids' restart at token 3"):
        cut({"input_ids": ids(), "labels": ids(), "position_ids": positions, "cu_seq_lens_q": bounds([0, 4, 8])[0]})


def test_fixed_pipeline_shapes_refuse_joining_rows():
    with pytest.raises(BatchError, match="microbatch size of 1"):
        cut(gpt_batch(8, 2) | {"cu_seqlens": bounds([0, 8], [0, 8])}, topology=Topology(pp=2, cp=2, fixed_shapes=True))


@st.composite
def cases(draw):
    """(raw batch, how to find its dict, lengths of its documents or None)."""
    dialect = draw(st.sampled_from(["dense", "dense hf", "nemo", "megatron", "flash", "positions"]))
    rows, length = 1 if dialect == "positions" else draw(st.integers(1, 3)), draw(st.integers(2, 24))
    cuts = st.just([]) if "dense" in dialect else st.lists(st.integers(1, length - 1), unique=True, max_size=5)
    ends = [[0, *sorted(draw(cuts)), length] for _ in range(rows)]
    lengths = [b - a for own in ends for a, b in itertools.pairwise(own)]
    dtype = draw(st.sampled_from([torch.int64, torch.int32, torch.int16]))
    tokens = ids(length, rows, start=1).to(dtype)
    positions = torch.cat([torch.arange(n) for n in lengths]).view(rows, length).to(dtype)
    extra = tokens[..., None].repeat(1, 1, 25).to(draw(st.sampled_from([torch.float64, torch.bfloat16])))
    batch = {"labels": tokens + 1000, "position_ids": positions, "extra": extra}
    if dialect in ("dense hf", "flash", "positions"):
        batch["input_ids"] = tokens
    else:
        batch |= {"tokens": tokens, "loss_mask": torch.ones(rows, length)}
    if dialect in ("nemo", "megatron"):
        batch["cu_seqlens"] = bounds(*[own + [-1 if dialect == "nemo" else length] * (8 - len(own)) for own in ends])
    if dialect == "flash":
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = bounds([0, *itertools.accumulate(lengths)])[0]
        if draw(st.booleans()):
            del batch["position_ids"]
    if draw(st.booleans()):
        batch = {key: value if value.dtype is torch.bfloat16 else value.numpy() for key, value in batch.items()}
    wrap, find = draw(
        st.sampled_from([(lambda b: b, lambda r: r), (lambda b: [{"a": (b, "x")}], lambda r: r[0]["a"][0])])
    )
    return wrap(batch), find, positions.flatten().tolist(), lengths, "dense" not in dialect


@given(cases(), st.integers(2, 4), st.integers(1, 3), st.booleans(), st.sampled_from(["zigzag", "contiguous"]))
def test_every_token_reaches_one_rank_with_its_own_label_and_position(case, cp, tp, sequence_parallel, split):
    raw, find, positions, lengths, packed = case
    before, topology = copy.deepcopy(find(raw)), Topology(tp=tp, cp=cp, sequence_parallel=sequence_parallel)
    last_of_document, seen = set(itertools.accumulate(lengths)), []
    for cp_rank in range(cp):
        result = find(cut(raw, cp_rank, DataStep(split=split), topology))
        tokens = result.get("tokens", result.get("input_ids"))
        real, own = tokens > 0, tokens[tokens > 0].tolist()
        seen += own
        assert tokens.shape[1] % (tp if sequence_parallel else 1) == 0
        assert torch.equal(result["labels"], torch.where(real, tokens + 1000, -100))
        assert torch.equal(result["extra"][..., 3].long(), tokens.long())
        assert result["position_ids"][real].tolist() == [positions[token - 1] for token in own]
        if "loss_mask" in result:
            assert torch.equal(result["loss_mask"], real.float())
        else:
            assert result["shift_labels"][real].tolist() == [-100 if t in last_of_document else t + 1001 for t in own]
            assert (result["shift_labels"][~real] == -100).all()
        if packed and (params := packed_seq_params(result)) is not None:
            slots = params.cu_seqlens_q_padded.diff().tolist()
            assert params.cu_seqlens_q.diff().tolist() == lengths
            counter = itertools.count(1)
            whole = [next(counter) if i < n else 0 for n, size in zip(lengths, slots, strict=True) for i in range(size)]
            if split == "zigzag":
                assert row(tokens) == [whole[i] for i in owned_by_loop(slots, cp, cp_rank)]
        else:
            assert not packed or len(lengths) == 1
    assert sorted(seen) == list(range(1, len(positions) + 1))
    torch.testing.assert_close(find(raw), before, rtol=0, atol=0)


def test_a_million_tokens_in_ten_thousand_documents_are_cut_right():
    ends = torch.randperm(999_999, generator=torch.Generator().manual_seed(0))[:9_999].sort().values + 1
    raw = gpt_batch(1_000_000) | {"cu_seqlens": torch.cat([torch.tensor([0]), ends, torch.tensor([1_000_000])])}
    pieces = [cut(raw, rank, topology=Topology(cp=4)) for rank in range(4)]
    real = torch.cat([piece["tokens"][piece["loss_mask"] > 0] for piece in pieces])
    assert torch.equal(real.sort().values, torch.arange(1_000_000))


def test_a_share_that_was_cut_for_another_rank_has_a_loss_outside_any_run():
    share = cut(gpt_batch(12) | {"cu_seqlens": bounds([0, 5, 12, -1])}, 1)
    total, count = token_loss(share["tokens"].float(), share)
    assert (total.item(), count.item()) == (2 + 3 + 4 + 7 + 8 + 9 + 10, 7)
