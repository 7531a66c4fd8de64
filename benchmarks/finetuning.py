"""Real tokens a second for one model and the same samples: ours, and transformers' Trainer in three ways."""

import logging
import statistics
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from io import StringIO

import lightning as L
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from benchmarks.simulation import lengths_of
from benchmarks.timing import table
from nemo_datastep import FSDP2Strategy, PackedLoader
from nemo_datastep.transformers import causal_lm_step, use_packed_attention

ON_GPU = torch.cuda.is_available()
BATCH, VOCAB = 8, 1024
_generator = torch.Generator().manual_seed(0)
_IDS = [torch.randint(VOCAB, (n,), generator=_generator).tolist() for n in lengths_of("chat", 0, 512 if ON_GPU else 32)]
SAMPLES = [{"input_ids": ids, "labels": ids} for ids in _IDS]
BY_LENGTH = sorted(SAMPLES, key=lambda sample: len(sample["labels"]))


def llama():
    torch.manual_seed(0)
    width = 1024 if ON_GPU else 128
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2, "vocab_size": VOCAB}
    heads = {"num_attention_heads": width // 64, "max_position_embeddings": 8192, "use_cache": False}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))


class Module(L.LightningModule):
    def configure_model(self):
        self.model = fully_shard(use_packed_attention(llama()), mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return causal_lm_step(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def seconds_of(train):
    started = time.perf_counter()
    with redirect_stdout(StringIO()):
        train()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def ours():
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    precision = "bf16-mixed" if ON_GPU else "32-true"
    trainer = L.Trainer(
        strategy=FSDP2Strategy(), devices=1, max_epochs=1, gradient_clip_val=1, precision=precision, **quiet
    )
    return seconds_of(lambda: trainer.fit(Module(), PackedLoader(SAMPLES, max_tokens=8192, samples_per_step=BATCH)))


def padded(samples):
    def pad(fill):
        rows = [torch.tensor(sample["input_ids"]) for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    return {"input_ids": pad(0), "labels": pad(-100), "attention_mask": (pad(-100) >= 0).long()}


def theirs(collator, samples=SAMPLES, **options):
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": ON_GPU}
        settings = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "bf16": ON_GPU} | quiet | options
        arguments = transformers.TrainingArguments(folder, **settings)
        return seconds_of(transformers.Trainer(llama(), arguments, collator, samples).train)


def rows_of(runs):
    speeds = []
    for name, run in runs.items():
        if ON_GPU:
            run()  # The first pass loads kernels and chooses one for each shape, which takes longer than the pass.
        speeds.append(sum(map(len, _IDS)) / statistics.median(run() for _ in range(5 if ON_GPU else 1)))
        yield name, f"{speeds[-1]:,.0f}", f"{speeds[0] / speeds[-1]:.2f}"


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    runs = {
        "`PackedLoader` and `FSDP2Strategy`": ours,
        "`Trainer`, padded batches of 8": lambda: theirs(padded),
        # Its own grouping sorts only within a quarter of the data, which for so few samples is one batch.
        "the same, grouped by length": lambda: theirs(padded, BY_LENGTH, train_sampling_strategy="sequential"),
        "`Trainer`, flattening collator": lambda: theirs(transformers.DataCollatorWithFlattening()),
    }
    theirs(padded, BY_LENGTH[:BATCH])  # to warm up
    headings = ["Run", "Real tokens a second", "Ours over it"]
    table(f"Fine-tuning on {'cuda' if ON_GPU else 'cpu'}", headings, rows_of(runs))
    torch.distributed.destroy_process_group()
