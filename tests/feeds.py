"""Datasets and stages whose batches show where a feed stands."""

import itertools
import random

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nemo_datastep import DataStage, StagedLoader, Topology
from nemo_datastep.testing import as_rank


def numbers(start, count, **options):
    return DataLoader(range(start, start + count), **options)


def flat(batches):
    return [int(value) for batch in batches for value in torch.as_tensor(batch).flatten()]


def staged(*stages, **options):
    return StagedLoader([DataStage(*stage) for stage in stages], **options)


def resumed(make, position):
    first, second = make(), make()
    list(itertools.islice(first, position))
    second.load_state_dict(first.state_dict())
    return second


class Noisy(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor([index, random.randrange(1000), torch.randint(1000, ())])


class Cursor(IterableDataset):
    """Every pass gives other numbers, so a resume must know the pass as well as the place."""

    def __init__(self):
        self.passes = self.place = self.reads = 0

    def __iter__(self):
        while self.place < 3:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield 10 * self.passes + self.place
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsItsReads(Dataset):
    def __init__(self, size):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return index


class Grows:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 + self.epoch

    def __iter__(self):
        return iter(range(len(self)))


class InPlace:
    """Each epoch's order builds on the last one's, and there is no state to save."""

    def __init__(self, shuffle):
        self.items, self.shuffle = list(range(6)), shuffle

    def __iter__(self):
        self.shuffle(self.items)
        return (torch.tensor(item) for item in self.items)


def on_each(dp, work):
    results = []
    for rank in Topology(dp=dp).ranks():
        with as_rank(rank):
            results.append(work())
    return results
