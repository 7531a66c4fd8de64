"""Users' own modules under `MegatronStrategy`: what they log, how they are seeded, and models of their own."""

import os
from functools import partial

import pytest
import torch
from megatron.core.transformer import MegatronModule
from models import Module, fit, loader
from processes import alone, on_ranks

from nemo_datastep import LayoutError, current_rank
from nemo_datastep.megatron import ModelChunks, init_weights, transformer_config


class Logging(Module):
    def training_step(self, batch):
        self.log("train_loss", 7.0, True, False)
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("val_loss", 8.0)
        return super().validation_step(batch, 0)

    def on_validation_batch_end(self, outputs, batch, *_):
        self.log("first_id", batch[0]["id"][0].float() if batch else 99.0)


def logged():
    metrics = fit(loader(2), {"dp": 2}, Logging(num_layers=1), val=loader(3)).trainer.callback_metrics
    return [metrics[name].item() for name in ("train_loss", "val_loss", "first_id")]


def test_a_users_log_wins_and_a_rank_that_sits_out_adds_nothing():
    assert on_ranks(2, logged) == [[7, 8, 1], [7, 8, 1]]


def seeded_by_torch():
    def run(seed):
        torch.manual_seed(seed + int(os.environ["RANK"]))
        module = fit(loader(6, shuffle=True), {"pp": 2}, Module(num_layers=2))
        return module.seen

    return run(1), run(1), run(5)


def test_rank_0s_torch_seed_is_the_runs():
    first, last = on_ranks(2, seeded_by_torch)
    assert first == last
    assert first[0] == first[1] != first[2]


class Small(MegatronModule):
    def __init__(self, config, clash, pre_process, post_process, vp_stage):
        super().__init__(config)
        self.pre_process, self.post_process = pre_process, post_process
        self.embedding = torch.nn.Embedding(64, 4) if pre_process else None
        self.head = torch.nn.Linear(4, 1) if post_process else None
        self.gate = torch.nn.Parameter(torch.randn(4)) if post_process or clash else None

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, tokens):
        hidden = self.embedding(tokens.T) if self.pre_process else self.received
        return self.head(hidden * self.gate)[..., 0].T if self.post_process else hidden


class Own(Module):
    def configure_model(self):
        config = transformer_config(num_layers=2, hidden_size=4, num_attention_heads=1, init_method_std=1.0)
        self.model = ModelChunks(partial(Small, config, self.settings.get("clash")))
        init_weights(self.model)

    def training_step(self, batch):
        output = self.model(batch["tokens"])
        return (output - 1) ** 2 if current_rank().is_last else output


def own_model(pp):
    if pp > 1:
        with pytest.raises(LayoutError, match="Several pipeline stages have a parameter 'gate'"):
            fit(loader(3), {"pp": pp}, Own(clash=True), enable_checkpointing=True)
    return fit(loader(3), {"pp": pp}, Own(), enable_checkpointing=True).losses


def test_a_model_with_plain_torch_layers_trains_alike_at_every_layout():
    assert on_ranks(2, own_model, 2) == [pytest.approx(alone(own_model, 1), abs=1e-5)] * 2
