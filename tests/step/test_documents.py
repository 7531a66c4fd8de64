"""Which marks make documents, further sequences, and media."""

import gc
import weakref

import pytest
import torch
from batches import cut, gpt_batch, ids, row
from torch.nested import nested_tensor

from nemo_datastep import BatchError, DataStep, Field, Topology, gather_sequence, packed_seq_params, presets
from nemo_datastep.step.description import size_of
from nemo_datastep.step.share import Share

P = [0, 1, 2, 3, 0, 1, 2, 3]


def documents(**keys):
    keys = {key: torch.tensor(value) for key, value in keys.items()}
    rows, length = next(iter(keys.values())).shape[-2:]
    raw = {"input_ids": ids(length, rows)} | keys
    whole, piece = packed_seq_params(raw), packed_seq_params(cut(raw | {"labels": raw["input_ids"]}, 1))
    found = [params and [n for n in params.cu_seqlens_q.diff().tolist() if n] for params in (whole, piece)]
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({"position_ids": [P, P]}, [4, 4, 4, 4]),
        ({"position_ids": [P, list(range(8)), P]}, [4, 4, 8, 4, 4]),
        ({"position_ids": [P], "attention_mask": [[1] * 8]}, [4, 4]),
        ({"position_ids": [P], "attention_mask": [[1, 1, 1, 1, 2, 2, 2, 2]]}, [4, 4]),
        ({"attention_mask": [[1, 1, 2, 3, 3, 3, 0, 0], [1] * 8]}, [2, 1, 3, 8]),
        ({"position_ids": [[2, 3, 4, 2, 3, 4, 5, 6]] * 2}, [3, 5, 3, 5]),
        ({"position_ids": [[5, 6, 7, 0, 1, 2, 0, 1]] * 2}, [3, 3, 2] * 2),  # rows that begin inside a document
        ({"position_ids": [[1, 1, 0, 1, 0, 1, 2, 0]], "attention_mask": [[0, 0, 1, 1, 1, 1, 1, 0]]}, [2, 3]),
        ({"seq_idx": [[0, 0, 0, 1, 1, 2, 2, 2]]}, [3, 2, 3]),
        ({"position_ids": [[0, 1, 2, 3, 0, 0, 0, 0]], "attention_mask": [[1, 1, 1, 1, 0, 0, 0, 0]]}, None),
        ({"position_ids": [[0, 1, 2, 0, 1, 2, 3, 4]], "attention_mask": [[0, 0, 0, 1, 1, 1, 1, 1]]}, None),
        ({"position_ids": [[0, 1, 2, 3, 2, 3, 4, 5]] * 2}, None),  # a step back is no return to the start
        ({"position_ids": [[P], [P], [P]]}, None),
        ({"position_ids": [P, P], "attention_mask": [[0] * 8, [1] * 8]}, [4, 4]),
    ],
)
def test_each_mark_starts_its_documents(keys, lengths):
    assert documents(**keys) == lengths


def test_megatrons_names_keep_their_meaning_where_positions_restart():
    result = cut(gpt_batch() | {"position_ids": torch.tensor([P])})
    assert (row(result["tokens"]), packed_seq_params(result)) == ([0, 1, 6, 7], None)


def test_a_square_mask_decides_attention_and_documents_still_end_the_targets():
    raw = {"input_ids": ids(), "labels": ids(), "position_ids": torch.tensor([P])}
    result = cut(raw | {"attention_mask": torch.ones(1, 1, 8, 8)}, 1)
    assert (row(result["shift_labels"]), "cu_seq_lens_q" in result) == ([3, -100, 5, 6], False)


def test_packed_rows_without_labels_are_padded_for_prediction():
    raw, topology = {"input_ids": ids(8, 2, 1), "position_ids": torch.tensor([P, P])}, Topology(cp=3)
    pieces = [cut(raw, rank, topology=topology)["input_ids"] for rank in range(3)]
    assert torch.equal(gather_sequence(pieces, topology.rank(), cu_seqlens=[0, 4, 8, 12, 16]), ids(16, start=1))


def test_marks_must_agree_with_boundaries_except_inside_padding():
    raw = {"input_ids": ids(), "labels": ids(), "cu_seqlens": torch.tensor([0, 4, 8])}
    with pytest.raises(BatchError, match="'attention_mask' starts a document at token 3"):
        cut(raw | {"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 2, 2]])}, topology=Topology())
    tail = raw | {"cu_seqlens": torch.tensor([0, 4]), "position_ids": torch.tensor([[0, 1, 2, 3, 0, 0, 0, 0]])}
    assert row(cut(tail)["input_ids"]) == [0, 3, 4, 7]


def test_nested_texts_that_are_cut_together_need_the_same_documents():
    def text(positions):
        return {"input_ids": ids(), "labels": ids(), "position_ids": torch.tensor([positions])}

    result = cut({"chosen": text(P), "rejected": text(P)})
    assert [own["cu_seq_lens_q"].tolist() for own in result.values()] == [[0, 4, 8]] * 2
    for other in ([0, 1, 0, 1, 2, 3, 4, 5], list(range(8))):
        with pytest.raises(BatchError, match="'rejected' and 'chosen' are cut together"):
            cut({"chosen": text(P), "rejected": text(other)})


def jagged(*rows):
    return nested_tensor(list(rows), layout=torch.jagged)


def test_jagged_rows_are_documents_under_cp_and_stay_jagged_without():
    tokens = jagged(torch.arange(1, 4), torch.arange(4, 12))
    positions = nested_tensor([ids(3, 3), ids(8, 3)])  # three axes for each token
    raw = {"input_ids": tokens, "labels": tokens, "scores": jagged(torch.ones(3, 2), torch.ones(8, 2)), "id": ids(1, 2)}
    result = cut(raw, 1)
    assert (row(result["input_ids"]), row(result["shift_labels"])) == ([2, 3, 6, 7, 8, 9], [3, -100, 7, 8, 9, 10])
    assert (row(result["position_ids"]), result["scores"].shape) == ([1, 2, 2, 3, 4, 5], (1, 6, 2))
    assert (packed_seq_params(result).cu_seqlens_q.tolist(), result["id"].tolist()) == ([0, 3, 11], [[0], [1]])
    assert cut(raw | {"position_ids": positions}, 1)["position_ids"][1].tolist() == [[4, 5, 10, 11, 12, 13]]
    assert cut(raw, topology=Topology())["input_ids"] is tokens
    assert packed_seq_params(raw).cu_seqlens_q.tolist() == [0, 3, 11]
    with pytest.raises(BatchError, match=r"rows of 'labels' have \[8, 3\]"):
        cut(raw | {"labels": jagged(torch.arange(8), torch.arange(3))})
    with pytest.raises(BatchError, match="beside jagged tokens"):
        cut((tokens, tokens))


@pytest.mark.parametrize("labels", [{}, {"labels": ids()}])
@pytest.mark.parametrize("media", [{"pixel_values": ids(12, 6), "image_grid_thw": ids(3)}, {"images": [ids(5, 5)]}])
def test_positions_are_not_invented_for_a_model_with_media(media, labels):
    raw = {"input_ids": ids(), **labels, **media}
    for rank in Topology(pp=2, cp=2).ranks():
        with pytest.raises(BatchError, match=r"no 'position_ids'.*presets\.vlm"):
            DataStep()(iter([raw]), rank=rank)
    assert list(cut(raw, step=presets.vlm)) == list(cut(raw, topology=Topology())) == list(raw)
    assert cut(raw | {"position_ids": ids(8, 3).view(3, 1, 8)})["position_ids"].shape == (3, 1, 4)


def test_a_vlm_has_its_token_types_on_every_stage():
    result = cut({"input_ids": ids(), "token_type_ids": ids()}, step=presets.vlm, topology=Topology(pp=3), pp=1)
    assert torch.equal(result["token_type_ids"], ids())


@pytest.mark.parametrize(("length", "owned"), [(8, [0, 1, 6, 7]), (12, [0, 1, 2, 9, 10, 11]), (4, [0, 3])])
def test_a_decoder_owns_the_labels_at_any_length(length, owned):
    decoder = dict.fromkeys(("decoder_input_ids", "labels"), ids(length)) | {"decoder_attention_mask": ids(length) > 0}
    result = cut({"input_ids": ids(), "attention_mask": torch.ones(1, 8), **decoder})
    assert list(result) == ["input_ids", "attention_mask", *decoder]
    assert (row(result["input_ids"]), row(result["decoder_input_ids"])) == ([0, 1, 6, 7], owned)
    assert (row(result["labels"]), row(result["decoder_attention_mask"])) == (owned, [n > 0 for n in owned])


@pytest.mark.parametrize(("length", "owned"), [(8, [0, 1, 6, 7]), (12, [0, 1, 2, 9, 10, 11]), (7, [0, 1, 6])])
def test_a_preference_pair_is_cut_side_by_side_at_any_length(length, owned):
    def side(name, size):
        keys = {"input_ids": ids(size), "labels": ids(size), "attention_mask": torch.ones(1, size), "ref": ids(size)}
        return {f"{name}_{key}": value for key, value in keys.items()} | {f"{name}_logps": torch.ones(1)}

    result = cut(side("chosen", 8) | side("rejected", length), topology=Topology(pp=3, cp=2), pp=1)
    assert (row(result["chosen_input_ids"]), row(result["chosen_shift_labels"])) == ([0, 1, 6, 7], [1, 2, 7, -100])
    assert row(result["rejected_input_ids"])[: len(owned)] == row(result["rejected_ref"])[: len(owned)] == owned
    assert row(result["rejected_shift_labels"])[: len(owned)] == [n + 1 if n + 1 < length else -100 for n in owned]
    assert (result["rejected_attention_mask"].sum(), result["rejected_logps"].tolist()) == (len(owned), [1])
    assert not any("position" in key for key in result)


def test_a_further_sequence_follows_its_declaration():
    raw = gpt_batch() | {"prompt_input_ids": ids(), "prompt_attention_mask": torch.ones(1, 8)}
    result = cut(raw, step=DataStep({"prompt_input_ids": Field()}))
    assert (result["prompt_input_ids"].shape, result["prompt_attention_mask"].shape) == ((1, 8), (1, 8))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"query_input_ids": ids(7)}, "'query_input_ids' has length 7.*weight of 0"),
        ({"query_input_ids": ids(8, 3).view(1, 3, 8)}, r"not \[B, S\]"),
        ({"query_input_ids": ids(12), "query_attention_mask": ids(8)}, "does not match 'query_input_ids'"),
        ({"query_input_ids": ids(), "query_position_ids": torch.tensor([P])}, "further sequence that is packed"),
        ({"query_input_ids": ids(), "query_cu_seqlens": torch.tensor([0, 4, 8])}, "further sequence that is packed"),
        ({"query_input_ids": ids(), "query_labels": list(range(8))}, "'query_labels' is a list"),
    ],
)
def test_a_further_sequence_that_cannot_be_cut_is_refused(keys, message):
    with pytest.raises(BatchError, match=message):
        cut(gpt_batch() | keys)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (gpt_batch(8, 2), (2, 16)),
        ({"input_ids": torch.arange(8)}, (1, 8)),
        ({"chosen_input_ids": ids(), "rejected_input_ids": ids(12)}, (1, 20)),
        ({"chosen": {"input_ids": ids()}, "rejected": {"input_ids": ids()}}, (1, 16)),
        ({"pixel_values": torch.ones(2, 3, 4, 4)}, (2, 0)),
        ({"input_ids": jagged(torch.arange(3), torch.arange(8))}, (2, 11)),
        ((ids(8, 2), ids(8, 2)), (2, 16)),
        ({"note": "x"}, (0, 0)),
    ],
)
def test_samples_and_tokens_are_counted_by_what_they_are(batch, size):
    assert size_of(batch) == size


@pytest.mark.parametrize("topology", [Topology(), Topology(cp=2)], ids=["whole", "cut"])
def test_a_description_goes_when_its_batch_does(topology):
    raw = {"input_ids": ids(), "labels": ids(), "attention_mask": torch.ones(1, 1, 8, 8)}
    batch = cut(raw, step=DataStep(labels="unshifted"), topology=topology)
    kept = weakref.ref(Share(batch).targets)
    assert kept().declared
    del batch
    gc.collect()
    assert kept() is None


def test_positions_of_one_axis_mark_documents():
    raw = {"input_ids": ids(8), "labels": ids(8), "position_ids": torch.arange(8) % 4}
    assert packed_seq_params(raw).cu_seqlens_q.tolist() == [0, 4, 8]
    assert row(cut(raw, 1)["input_ids"]) == [1, 2, 5, 6]


@pytest.mark.parametrize("inputs", [{"pixel_values": torch.ones(4, 3)}, [{"pixel_values": torch.ones(4, 3)}]])
def test_nested_media_without_positions_are_not_cut(inputs):
    with pytest.raises(BatchError, match="no 'position_ids'"):
        cut({"input_ids": ids(8), "labels": ids(8), "multi_modal_inputs": inputs})
