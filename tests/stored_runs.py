"""The data of the runs in `stored/`, each of which was stopped at DP=2 after `STOPPED_AT` steps."""

import random

import torch
from models import loader, sample
from torch.utils.data import DataLoader, IterableDataset

from nemo_datastep import DataStage, RoundRobin, StagedLoader, current_rank

STOPPED_AT = 4


class Resuming(IterableDataset):
    """With `draws`, its ids show the global generator."""

    def __init__(self, count, draws=False):
        self.count, self.draws, self.at = count, draws, 0

    def __iter__(self):
        rank = current_rank()
        own = range(rank.dp, self.count, rank.topology.dp)
        while self.at < len(own):
            self.at += 1
            yield sample(own[self.at - 1]) | {"id": own[self.at - 1] + self.draws * 1000 * random.randrange(1, 999)}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def shuffled(count, start):
    return loader(count, start, shuffle=True, generator=torch.Generator().manual_seed(start))


def rotation():
    members = {"short": shuffled(1, 100), "long": shuffled(9, 200), "other": shuffled(6, 300)}
    return StagedLoader([DataStage("first", 0, shuffled(5, 0)), DataStage("mix", 1, RoundRobin(members))])


def mixed():
    return StagedLoader([DataStage("mix", 0, RoundRobin([DataLoader(Resuming(3)), shuffled(13, 100)]))])


RUNS = {
    "shuffled": lambda: shuffled(15, 0),
    "rotation": rotation,
    "stream": lambda: DataLoader(Resuming(15, draws=True)),
}
FEEDS = {
    "shuffled": lambda: StagedLoader([DataStage("all", 0, shuffled(15, 0))]),
    "rotation": rotation,
    "stream": lambda: StagedLoader([DataStage("all", 0, DataLoader(Resuming(15, draws=True)))]),
    "mixed": mixed,
    "repeating": lambda: StagedLoader([DataStage("all", 0, shuffled(3, 0), repeat=True)]),
}
