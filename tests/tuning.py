"""One tiny Llama under either strategy, so that a test can ask the same of both."""

import functools
import os
import tempfile

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from processes import preload
from safetensors.torch import save_model
from torch.distributed.fsdp import fully_shard

from nemo_datastep import FSDP2Strategy, MegatronStrategy, PackedLoader
from nemo_datastep.megatron import gpt_forward_step, load_pretrained, save_pretrained
from nemo_datastep.transformers import causal_lm_step, save_sharded, use_packed_attention

preload("transformers.models.llama.modeling_llama", "nemo_datastep.lightning.fsdp")

KINDS = ("megatron", "fsdp2")
DP2 = {"dp": 2}
VOCAB = 24
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCAB}


def llama(**settings):
    """Its weights come from a formula, so that they are the same under every release of torch and transformers."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | settings))
    for number, (name, parameter) in enumerate(model.named_parameters()):
        waves = torch.arange(parameter.numel(), dtype=torch.float64).add(number).square().sin()
        parameter.data.copy_(0.3 * waves.view_as(parameter) + ("norm" in name))
    return model


@functools.cache
def folder_of(**settings):
    """Each rank writes its own, which transformers' save_pretrained would do on the first alone."""
    folder, model = tempfile.mkdtemp(dir=os.getcwd()), llama(**settings)
    model.config.to_json_file(f"{folder}/config.json")
    save_model(model, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def chats(count=12, start=0):
    """Another `start` gives other ids of the same lengths."""
    rows = [[(start + 5 * number + at * at) % VOCAB for at in range(3 + number % 5)] for number in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def packed(samples=None, **options):
    return PackedLoader(samples or chats(), **{"max_tokens": 16, "samples_per_step": 4} | options)


def loss_alone(model, samples):
    """The mean over all targets, from one plain process on each sample alone."""
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in rows])
    return F.cross_entropy(logits.float(), torch.cat([ids[1:] for ids in rows]))


class Tuning(L.LightningModule):
    """As in the README, `configure_model` builds a new model whenever it is called."""

    def __init__(self, kind, **settings):
        super().__init__()
        self.kind, self.settings, self.losses = kind, settings, []

    def configure_model(self):
        if self.kind == "megatron":
            self.model = load_pretrained(folder_of(**self.settings))
        else:
            self.model = self.sharded(llama(**self.settings))

    def sharded(self, model, **options):
        use_packed_attention(model)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], **options)
        return model

    def loss_of(self, batch):
        return (gpt_forward_step if self.kind == "megatron" else causal_lm_step)(self.model, batch)

    def training_step(self, batch):
        return self.loss_of(batch)

    def validation_step(self, batch):
        return self.loss_of(batch)

    def test_step(self, batch):
        return self.loss_of(batch)

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.03, eps=1e-4)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    def save(self, folder, **options):
        (save_pretrained if self.kind == "megatron" else save_sharded)(self.model, folder, **options)


def trainer_for(kind, layout=None, **options):
    strategy = (MegatronStrategy if kind == "megatron" else FSDP2Strategy)(**layout or {})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(one, L.pytorch.callbacks.Checkpoint) for one in options.get("callbacks", ()))
    defaults = quiet | {"accelerator": "cpu", "enable_checkpointing": saves, "max_steps": 6}
    return L.Trainer(strategy=strategy, **defaults | options)


@functools.cache
def unbroken(kind, **options):
    """The losses of six steps at DP=2. Those of any other layout are the same."""
    return pytest.approx(tune(kind, layout=DP2, **options).losses, abs=1e-5)


def assert_goes_on(kind, path, step, layout=DP2):
    losses = tune(kind, layout=layout, ckpt_path=path).losses
    assert losses == pytest.approx(unbroken(kind).expected[step:], abs=1e-5)


def on_the_first_rank(change):
    """Every rank sees the files as they were before it, and then as they are after it."""
    dist.barrier()
    if dist.get_rank() == 0:
        change()
    dist.barrier()


def tune(module, data=None, layout=None, ckpt_path=None, val=None, **options):
    """`module` may be just its kind."""
    module = Tuning(module) if isinstance(module, str) else module
    trainer_for(module.kind, layout, **options).fit(
        module, packed() if data is None else data, val, ckpt_path=ckpt_path
    )
    return module
