"""NeMo 2.7's own Trainer, strategy, GPT, forward step and loss, with our step in its config."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import lightning as L
import numpy as np
import pytest
import torch
from megatron.core.optimizer import OptimizerConfig
from models import VOCAB, samples
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.llm.gpt.data.core import GPTSFTPackedDataset
from nemo.collections.llm.gpt.model.base import gpt_data_step
from pages import run_page
from processes import ROOT, alone, on_ranks, preload
from torch.utils.data import DataLoader

from nemo_datastep import default_data_step, presets
from nemo_datastep.megatron import cpu, gpt_layer_spec, init_weights

preload("nemo.collections.llm", "nemo.collections.llm.modelopt")
LENGTH = 16


def dense():
    causal = torch.ones(1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return DataLoader([row | {"attention_mask": causal} for row in samples(8, 8, LENGTH)])


def packed(*lengths):
    """NeMo's own packed dataset, in which each document has one token more than it predicts."""
    starts = np.cumsum([0, *lengths]) + np.arange(len(lengths) + 1)
    draws = np.random.default_rng(0).integers(1, VOCAB, (8, starts[-1])).tolist()
    rows = [
        {"input_ids": ids, "loss_mask": [id % 3 > 0 for id in ids], "seq_start_id": starts[:-1].tolist()}
        for ids in draws
    ]
    np.save(file := f"packed-{torch.multiprocessing.current_process().pid}.npy", rows)
    dataset = GPTSFTPackedDataset(
        file,
        SimpleNamespace(eos_id=0),
        max_seq_length=LENGTH,
        pad_to_max_length=True,
        prompt_template="{input} {output}",
        truncation_field="input",
        label_key="output",
    )
    return DataLoader(dataset, collate_fn=dataset.collate_fn)


DATA = {"dense": dense, "packed": lambda: packed(4, 8), "packed, odd lengths": lambda: packed(5, 2, 6)}


class Data(L.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.data_sampler = kind, nl.MegatronDataSampler(LENGTH, micro_batch_size=1, global_batch_size=2)

    def train_dataloader(self):
        return DATA[self.kind]()


class Watch(L.Callback):
    def __init__(self):
        self.losses = []

    def on_train_start(self, trainer, _):
        for chunk in trainer.strategy.megatron_parallel:
            while hasattr(chunk, "module"):
                chunk = chunk.module
            init_weights(chunk)

    def on_train_batch_end(self, trainer, *_):
        self.losses.append(trainer.callback_metrics["reduced_train_loss"].item())


def train(step, kind, pp=1, cp=1):
    config = llm.GPTConfig(
        data_step_fn=step,
        transformer_layer_spec=gpt_layer_spec(),  # NeMo's local spec refuses CP and packed rows
        num_layers=4,
        hidden_size=16,
        num_attention_heads=2,
        seq_length=LENGTH,
        vocab_size=VOCAB,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        calculate_per_token_loss=True,
        gradient_accumulation_fusion=False,
        cross_entropy_loss_fusion=False,
        use_cpu_initialization=True,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=False,
    )
    optimizer = nl.MegatronOptimizerModule(OptimizerConfig(optimizer="sgd", lr=0.5, use_distributed_optimizer=False))
    strategy = nl.MegatronStrategy(
        pipeline_model_parallel_size=pp,
        context_parallel_size=cp,
        pipeline_dtype=torch.float32,
        ckpt_async_save=False,
    )
    quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    with cpu.stand_in(), patch.multiple(torch.cuda, Stream=lambda: None, stream=nullcontext):
        trainer = nl.Trainer(
            accelerator="cpu", devices=pp * cp, max_steps=3, strategy=strategy, callbacks=[watch := Watch()], **quiet
        )
        trainer.fit(llm.GPTModel(config, optimizer), Data(kind))
    return watch.losses


@pytest.fixture(scope="module")
def nemos_own():
    losses = {kind: alone(train, gpt_data_step, kind) for kind in DATA}
    assert len({loss for own in losses.values() for loss in own}) == 9
    return losses


@pytest.mark.parametrize(
    ("step", "kind", "pp", "cp"),
    [
        (default_data_step, "dense", 1, 1),
        (default_data_step, "dense", 2, 2),
        (presets.gpt, "packed", 1, 1),
        (presets.gpt, "packed", 2, 2),
        (default_data_step, "packed, odd lengths", 2, 1),
        (default_data_step, "packed, odd lengths", 1, 2),
    ],
)
def test_our_step_trains_like_nemos_own_on_one_process(step, kind, pp, cp, nemos_own):
    assert on_ranks(pp * cp, train, step, kind, pp, cp)[-1] == pytest.approx(nemos_own[kind], abs=1e-4)


def test_padding_is_refused_where_nemo_has_fixed_the_pipelines_shapes():
    with pytest.raises(AssertionError, match=r"BatchError: 'tokens' has a document of length 5.*fixed in advance"):
        on_ranks(4, train, default_data_step, "packed, odd lengths", 2, 2)


def test_the_code_in_the_manual_runs():
    assert "with_mtp" in alone(run_page, ROOT / "docs/nemo.md")
