"""Train on short rows of prose, then on longer rows of prose and code in turn."""

import inspect
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from train_gpt import GPT

from nemo_datastep import DataStage, MegatronStrategy, RoundRobin, StagedLoader

PROSE, CODE = "\n\n".join(topics.values()), inspect.getsource(inspect)


def loader(text, length):
    windows = torch.tensor(list(text.encode())).unfold(0, length + 1, length)
    rows = [{"tokens": row[:-1], "labels": row[1:], "loss_mask": torch.ones(length)} for row in windows]
    return DataLoader(rows, batch_size=2, shuffle=True)


def mixed():
    return RoundRobin({"prose": loader(PROSE, 128), "code": loader(CODE, 128)})


if __name__ == "__main__":
    feed = StagedLoader(
        [
            DataStage("short", start_step=0, loader=loader(PROSE, 32)),
            DataStage("long", start_step=10, loader=mixed),  # a function is called when its stage starts
        ]
    )
    strategy = MegatronStrategy(microbatches=4)
    L.Trainer(strategy=strategy, devices=1, max_steps=20, default_root_dir="logs").fit(GPT(), feed)
