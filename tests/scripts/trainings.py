"""Five kinds of training script. Each writes the ids of the batches that it really trains on to a file."""

import os
import random
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, default_collate


def note(ids):
    with Path(f"seen-{os.environ.get('RANK', 0)}.txt").open("a") as file:
        print(ids.flatten().tolist(), file=file)


def rows(count=12, start=0):
    return [
        {"input_ids": torch.arange(4) + number, "labels": torch.arange(4)} for number in range(start, start + count)
    ]


def noisy(samples):
    batch = default_collate(samples)
    return batch | {"input_ids": batch["input_ids"] + random.randrange(5)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(64, 2)

    def forward(self, input_ids, labels=None):
        return {"loss": self.embedding(input_ids).sum()}


def plain(prepare=lambda *parts: parts):
    torch.manual_seed(3)
    random.seed(3)
    model = Model()
    train = DataLoader(rows(), batch_size=2, shuffle=True, collate_fn=noisy)
    model, optimizer, train = prepare(model, torch.optim.SGD(model.parameters()), train)
    with torch.no_grad():
        for batch in DataLoader(rows(2, 40)):
            model(**batch)
    peek = iter(train)
    model(**next(peek))
    for batch in train:
        model(**batch)
        break
    model.eval()
    for batch in DataLoader(rows(2, 40)):
        model(**batch)
    model.train()
    for batch in train:
        model(**batch)["loss"].backward()
        note(batch["input_ids"])
        optimizer.step()


def accelerate():
    from accelerate import Accelerator

    plain(Accelerator(cpu=True).prepare)


def transformers():
    from transformers import Trainer, TrainingArguments

    class Noting(Model):
        def forward(self, input_ids, labels=None):
            if self.training:
                note(input_ids)
            return super().forward(input_ids)

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    arguments = TrainingArguments("out", seed=5, use_cpu=True, eval_on_start=True, save_strategy="no", **settings)
    Trainer(Noting(), arguments, train_dataset=rows(), eval_dataset=rows(2, 40)).train()


def lightning(devices="1"):
    import lightning as L

    class Module(Model, L.LightningModule):
        def training_step(self, batch):
            note(batch["input_ids"])
            return self(**batch)

        def validation_step(self, batch):
            self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    L.seed_everything(7)
    train = DataLoader(rows(), batch_size=2, shuffle=True, collate_fn=noisy)
    trainer = L.Trainer(accelerator="cpu", devices=int(devices), max_epochs=1, enable_checkpointing=False)
    trainer.fit(Module(), train, DataLoader(rows(2, 40), shuffle=True))


def megatron():
    sys.path.append(str(Path(__file__).parent.parent))
    import lightning as L
    from models import Module, fit

    from nemo_datastep import next_batch
    from nemo_datastep.megatron import gpt_forward_step

    class Noting(Module):
        def on_train_batch_start(self, microbatches, _):
            for batch in microbatches:
                note(batch["input_ids"])

        def training_step(self, batch):
            return gpt_forward_step(self.model, batch)

    L.seed_everything(9)
    train = DataLoader(rows(), batch_size=2, shuffle=True, collate_fn=noisy)
    fit(train, {"pp": 2, "dp": 2, "microbatches": 2}, Noting(next_batch, num_layers=2))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
