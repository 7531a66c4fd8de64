"""A tiny real GPT, and a LightningModule that notes what it is given."""

from functools import partial

import lightning as L
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.models.gpt import GPTModel
from torch.utils.data import DataLoader

from nemo_datastep import MegatronStrategy, current_rank
from nemo_datastep.megatron import ModelChunks, gpt_forward_step, gpt_layer_spec, init_weights, transformer_config
from nemo_datastep.megatron.chunks import sharded_state

VOCAB = 64


class Norm(torch.nn.LayerNorm):
    """megatron-core's plain norm refuses sequence parallelism, which only needs this mark."""

    def __init__(self, config, hidden_size, eps, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = self.bias.sequence_parallel = config.sequence_parallel


def tiny_gpt(spec=None, model=None, **settings):
    base = {"num_layers": 4, "hidden_size": 16, "num_attention_heads": 2, "init_method_std": 0.3}
    config = transformer_config(**base | {"hidden_dropout": 0.0, "attention_dropout": 0.0} | settings)
    options = {"position_embedding_type": "rope"} | (model or {})
    if callable(options.get("mtp_block_spec")):
        options["mtp_block_spec"] = options["mtp_block_spec"](config)
    layers = spec(config) if spec else gpt_layer_spec()
    chunks = ModelChunks(partial(GPTModel, config, layers, VOCAB, 64, **options))
    init_weights(chunks)
    return chunks


def sample(number, length=8):
    tokens = torch.randint(1, VOCAB, (length + 1,), generator=torch.Generator().manual_seed(number))
    mask = (torch.arange(length) <= number % length).float()  # so that samples weigh differently
    return {
        "tokens": tokens[:-1],
        "labels": tokens[1:],
        "position_ids": torch.arange(length),
        "loss_mask": mask,
        "id": number,
    }


def samples(count, start=0, length=8):
    return [sample(number, length) for number in range(start, start + count)]


def loader(count, start=0, length=8, **options):
    return DataLoader(samples(count, start, length), **options)


def microbatch(number, length=8):
    return next(iter(loader(1, number, length)))


def shards(chunks, what):
    """(global name, global slice, values) of `what(parameter)` for each of this rank's parameters."""
    found = []
    for chunk in chunks:
        for shard in nested_values(sharded_state(chunk)):
            if isinstance(shard, ShardedTensor) and isinstance(shard.data, torch.nn.Parameter):
                layer, starts = (
                    shard.global_offset[: shard.prepend_axis_num],
                    shard.global_offset[shard.prepend_axis_num :],
                )
                where = tuple(slice(start, start + size) for start, size in zip(starts, shard.data.shape, strict=True))
                found.append(((shard.key, *layer), where, what(shard.data).detach().float().cpu().clone()))
    return found


def assert_same_shards(of_ranks, whole, atol=2e-5):
    """Every rank's shards equal their part of the one-process values, and together they cover all names."""
    reference = {name: values for name, _, values in whole}
    assert max(values.abs().max() for values in reference.values()) > 100 * atol
    assert {name for own in of_ranks for name, _, _ in own} == set(reference)
    for name, where, values in (shard for own in of_ranks for shard in own):
        torch.testing.assert_close(
            values, reference[name][where], atol=atol, rtol=1e-4, msg=lambda m, n=name: f"{n}: {m}"
        )


class Module(L.LightningModule):
    def __init__(self, data_step=None, optimizer=None, **settings):
        super().__init__()
        if data_step is not None:
            self.data_step = data_step
        self.settings, self.make_optimizer, self.model = settings, optimizer, None
        self.steps, self.losses, self.validated, self.validations = {}, [], [], []

    def configure_model(self):
        if self.model is None:
            self.model = tiny_gpt(**self.settings)

    def training_step(self, batch):
        if current_rank().vp == 0:
            self.steps.setdefault(self.global_step, []).extend(batch["id"].tolist())
        return gpt_forward_step(self.model, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if current_rank().vp == 0 and not self.trainer.sanity_checking:
            self.validated += batch["id"].tolist()
        return gpt_forward_step(self.model, batch)

    def test_step(self, batch):
        return gpt_forward_step(self.model, batch)

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validations.append(self.global_step)

    def configure_optimizers(self):
        return self.make_optimizer(self) if self.make_optimizer else torch.optim.AdamW(self.parameters(), lr=1e-3)

    @property
    def seen(self):
        return list(self.steps.values())


def trainer(layout=None, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    defaults = quiet | {"accelerator": "cpu", "num_sanity_val_steps": 0}
    if "max_steps" not in options:
        defaults["max_epochs"] = 1
    return L.Trainer(strategy=MegatronStrategy(**layout or {}), **defaults | options)


def fit(data, layout=None, module=None, val=None, ckpt_path=None, **options):
    module = module or Module()
    trainer(layout, **options).fit(module, data, val, ckpt_path=ckpt_path)
    return module
