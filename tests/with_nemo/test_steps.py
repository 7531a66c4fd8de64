"""The presets beside NeMo's own steps, and steps in NeMo's configs."""

import copy
from types import SimpleNamespace

import fiddle
import nemo_recipe
import nemo_run as run
import pytest
import torch
from nemo.collections import llm
from nemo.collections.llm.bert.loss import BERTLossReduction
from nemo.collections.llm.bert.model import base as bert
from nemo.collections.llm.bert.model import embedding
from nemo.collections.llm.gpt.model import base as gpt
from nemo.collections.llm.t5.model import t5
from nemo.lightning import io
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer
from preset_batches import BATCHES

from nemo_datastep import DataStep, Field, Topology, default_data_step, presets
from nemo_datastep.testing import as_rank

FAMILIES = {
    "gpt": (gpt.gpt_data_step, gpt.gpt_forward_step),
    "bert": (bert.bert_data_step, bert.bert_forward_step),
    "t5": (t5.t5_data_step, t5.t5_forward_step),
    "embedding": (embedding.bert_embedding_data_step, embedding.bert_embedding_forward_step),
}


class Arguments:
    """Takes a model's place, to show what NeMo's forward step hands it."""

    config = SimpleNamespace(num_tokentypes=2)

    def __call__(self, **arguments):
        return arguments


# Under CP, NeMo's T5 step does not cut, and its BERT steps cannot cut a [B, S] mask or a [B] label.
@pytest.mark.parametrize(("name", "cp"), [(name, 1) for name in FAMILIES] + [("gpt", 2)])
@pytest.mark.parametrize("pp", [1, 3])
def test_nemos_forward_step_gets_what_its_own_data_step_gives(name, pp, cp):
    nemos_step, forward_step = FAMILIES[name]
    raw = BATCHES[name] | ({"token_type_ids": BATCHES["bert"]["types"]} if name == "embedding" else {})
    for rank in Topology(pp=pp, cp=cp).ranks():
        with as_rank(rank):
            steps = (getattr(presets, name), nemos_step)
            ours, theirs = (forward_step(Arguments(), step(iter([(copy.deepcopy(raw), 0, 0)]))) for step in steps)
        # Only the embedding reads token types, and NeMo's BERT step keeps them from it. We keep positions.
        if "tokentype_ids" in theirs:
            assert (ours.pop("tokentype_ids") is not None) == rank.is_first
            del theirs["tokentype_ids"]
        if name == "gpt" and not rank.is_first:
            ours["position_ids"] = None
        torch.testing.assert_close(*({k: v for k, v in got.items() if v is not None} for got in (ours, theirs)))


def test_nemos_bert_loss_adds_up_over_cp_with_padding():
    raw, parts = {key: value[:, :7] if value.ndim > 1 else value for key, value in BATCHES["bert"].items()}, []
    for rank in Topology(cp=2).ranks():
        batch = presets.bert(iter([raw]), rank=rank)
        output = {"lm_loss": batch["labels"].float(), "loss_mask": batch["loss_mask"]}
        parts.append(BERTLossReduction(add_sop_loss=False).forward(batch, output)[2]["loss_sum_and_ub_size"])
    assert sum(parts).tolist() == [raw["labels"].sum(), 14]


CUSTOM = DataStep({"advantages": Field(on=("last", "mtp"), seq_dim=1)}, split="contiguous", required=("tokens",))
STEPS = [default_data_step, CUSTOM, presets.gpt.extend(CUSTOM.fields), presets.t5, presets.diffusion]
SIZES = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2}


def serialised(config):
    return fiddle.build(ZlibJSONSerializer().deserialize(ZlibJSONSerializer().serialize(config)))


def test_the_recipe_survives_nemo_runs_serialiser():
    expected = DataStep({"advantages": Field(on="last", seq_dim=1)}, required=("tokens", "labels", "loss_mask"))
    assert serialised(nemo_recipe.model()).config.data_step_fn == expected


@pytest.mark.parametrize("step", STEPS)
def test_a_step_survives_run_config(step):
    assert serialised(run.Config(llm.GPTConfig, **SIZES, data_step_fn=step)).data_step_fn == step


@pytest.mark.parametrize("step", STEPS)
def test_a_step_survives_nemos_io(step, tmp_path):
    llm.GPTModel(llm.GPTConfig(**SIZES, data_step_fn=step)).io_dump(tmp_path, yaml_attrs=[])
    assert io.load(tmp_path).config.data_step_fn == step
