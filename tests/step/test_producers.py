"""Batches from real collators, a real tokenizer and megatron-core's own dataset."""

import types

import numpy as np
import pytest
import torch
from batches import cut
from torch.utils.data import DataLoader

from nemo_datastep import Topology, gather_sequence, packed_seq_params, presets

TEXTS = ["The quick brown fox jumps over the lazy dog today.", "Hello there", "One two three four five six"]


def tokenizer(side="right"):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side=side)
    loaded.pad_token = loaded.eos_token
    return loaded


def language_modeling(side):
    from transformers import DataCollatorForLanguageModeling

    words = tokenizer(side)
    return DataCollatorForLanguageModeling(words, mlm=False)([words(text) for text in TEXTS])


def seq2seq(side):
    from transformers import DataCollatorForSeq2Seq

    words = tokenizer(side)
    rows = [words(text) for text in TEXTS]
    return DataCollatorForSeq2Seq(words)([{**row, "labels": [-100, *row["input_ids"][1:]]} for row in rows])


@pytest.mark.parametrize("cp", [2, 3])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("collate", [language_modeling, seq2seq])
def test_padded_batches_give_transformers_own_loss(collate, side, cp):
    from transformers.loss.loss_utils import ForCausalLMLoss

    raw, topology = collate(side), Topology(cp=cp)
    length = raw["input_ids"].shape[1]

    def logits(batch, positions):
        return torch.sin((batch["input_ids"] + 7 * positions)[..., None] + torch.arange(50257))

    pieces = [cut(raw, rank, topology=topology) for rank in range(cp)]
    count = (raw["labels"][:, 1:] != -100).sum()
    total = sum(
        ForCausalLMLoss(logits(p, p["position_ids"]), p["labels"], 50257, count, shift_labels=p["shift_labels"])
        for p in pieces
    )
    torch.testing.assert_close(total, ForCausalLMLoss(logits(raw, torch.arange(length)), raw["labels"], 50257))
    assert type(pieces[0]) is type(raw)
    assert "shift_labels" not in raw
    for key in raw:
        assert torch.equal(gather_sequence([p[key] for p in pieces], topology.rank(), length=length), raw[key])


@pytest.mark.parametrize("flash", [False, True])
def test_flattened_documents_stay_apart(flash):
    from transformers import DataCollatorWithFlattening

    documents = [tokenizer()(text)["input_ids"] for text in TEXTS]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=flash, return_seq_idx=flash)
    raw = collate([{"input_ids": document} for document in documents])
    pieces = [cut(raw, rank) for rank in range(2)]
    params = packed_seq_params(pieces[0])
    assert params.cu_seqlens_q.diff().tolist() == [len(document) for document in documents]
    assert torch.equal(params.cu_seqlens_q, packed_seq_params(raw).cu_seqlens_q)
    assert pieces[0]["cu_seq_lens_q"].tolist() == params.cu_seqlens_q_padded.tolist() == [0, 12, 16, 24]
    whole = gather_sequence([p["shift_labels"] for p in pieces], Topology(cp=2).rank(), cu_seqlens=params.cu_seqlens_q)
    assert whole[0].tolist() == [label for document in documents for label in [*document[1:], -100]]


@pytest.mark.parametrize("length", [16, 14])
def test_megatron_cores_gpt_dataset_is_cut_right(tmp_path, length):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "text.bin"), dtype=np.int32)
    for start in range(1, 400, 10):
        builder.add_document(torch.tensor([*range(start, start + 10), 0]), [11])
    builder.finalize(str(tmp_path / "text.idx"))
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=length,
        blend=([str(tmp_path / "text")], None),
        split="100,0,0",
        path_to_cache=str(tmp_path),
        tokenizer=types.SimpleNamespace(eod=0, vocab_size=512, unique_identifiers={"name": "numbers"}),
        reset_position_ids=True,
        reset_attention_mask=True,
        eod_mask_loss=True,
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [8, 0, 0], lambda: True, config).build()[0]
    raw = next(iter(DataLoader(dataset, batch_size=2)))
    pieces = [cut(raw, rank, presets.gpt) for rank in range(2)]
    assert len(raw["tokens"].unique()) > length
    assert torch.equal(pieces[1]["tokens"], raw["tokens"][:, 4:12])
    assert sum(piece["loss_mask"].sum() for piece in pieces) == raw["loss_mask"].sum()
    for key, value in raw.items():
        dim = 2 if key == "attention_mask" else 1
        whole = gather_sequence([piece[key] for piece in pieces], Topology(cp=2).rank(), dim=dim, length=length)
        assert torch.equal(whole[..., :length], value)
