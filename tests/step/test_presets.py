import pytest
import torch
from batches import cut, gpt_batch, ids, row
from preset_batches import BATCHES

from nemo_datastep import BatchError, Field, Topology, presets

PP2 = Topology(pp=2, cp=2)


def test_bert_has_types_on_the_first_stage():
    first, last = (cut(BATCHES["bert"], 0, presets.bert, PP2, pp=pp) for pp in range(2))
    assert (row(first["types"]), first["is_random"]) == ([0, 0, 1, 1], None)
    assert (last["types"], last["is_random"].tolist(), row(last["padding_mask"])) == (None, [0, 1], [1, 1, 1, 0])


def test_t5_cuts_each_length_on_its_own_and_makes_the_models_masks():
    result = cut(BATCHES["t5"], 0, presets.t5)
    assert (row(result["text_enc"]), row(result["text_dec"])) == ([0, 1, 2, 9, 10, 11], [0, 1, 6, 7])
    assert row(result["labels"]) == [100, 101, 106, 107]
    assert result["enc_mask"][0].tolist() == [[[False] * 5 + [True]]]
    assert (result["dec_mask"], result["enc_dec_mask"][0][0].tolist()) == (None, [[[False] * 3 + [True]]])


def test_vlm_leaves_the_cut_to_the_model():
    last = cut(BATCHES["vlm"], 1, presets.vlm, PP2, pp=1)
    torch.testing.assert_close(last, BATCHES["vlm"])


def test_embedding_labels_belong_to_rows():
    result = cut(BATCHES["embedding"], 0, presets.embedding)
    assert (row(result["input_ids"]), row(result["labels"])) == ([0, 1, 6, 7], list(range(8)))
    assert "shift_labels" not in result


def test_diffusion_is_contiguous_and_keeps_its_text_whole():
    raw = BATCHES["diffusion"]
    result = cut(raw, 1, presets.diffusion)
    torch.testing.assert_close(result, raw | {key: raw[key][:, 4:] for key in ("video", "pos_ids", "loss_mask")})


@pytest.mark.parametrize("name", BATCHES)
def test_a_missing_key_is_named(name):
    step = getattr(presets, name)
    assert step.required
    for key in step.required:
        missing = key.split("|")[0]
        for raw in ({k: v for k, v in BATCHES[name].items() if k != missing}, BATCHES[name] | {missing: None}):
            with pytest.raises(BatchError, match=f"lacks '{missing}'"):
                cut(raw, step=step, topology=Topology())


def test_extending_leaves_the_preset_alone():
    step = presets.gpt.extend({"advantages": Field(on="last", seq_dim=1)})
    raw = gpt_batch() | {"advantages": ids(), "padding_mask": torch.zeros(1, 8, dtype=torch.bool)}
    assert cut(raw, 0, step, PP2)["advantages"] is None
    assert row(cut(raw, 0, presets.gpt, PP2)["advantages"]) == [0, 1, 6, 7]
    assert type(presets.t5.extend(pad=False)) is presets.T5Step


def test_a_video_is_never_cut_on_its_channels():
    video = torch.arange(32.0).view(1, 4, 4, 2, 1)
    raw = {"video": video, "loss_mask": torch.ones(1, 4)}
    with pytest.raises(BatchError, match=r"seq_dim=2"):
        cut(raw, step=presets.diffusion)
    assert torch.equal(cut(raw, 1, presets.diffusion.extend({"video": Field(seq_dim=2)}))["video"], video[:, :, 2:])


def test_packed_bert_rows_are_not_padded():
    with pytest.raises(BatchError, match="BERT attends both ways"):
        cut(BATCHES["bert"] | {"cu_seqlens": torch.tensor([[0, 3, 8, -1]] * 2)}, step=presets.bert)
