"""The order of a map-style `DataLoader`'s batches, as a function of the seed and the epoch.

The user's samplers are only read. Where one must behave differently, a copy does.
"""

from __future__ import annotations

import copy
import itertools
import json
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdata

from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.loaders import (
    Sampler,
    goes_by_epoch,
    is_stateful,
    length_of,
    owner_of,
    sampler_chain,
    set_epoch,
)
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.feed.source import Shard, State

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, torchdata.RandomSampler)
_DISTRIBUTED = (data.DistributedSampler, torchdata.StatefulDistributedSampler)
# These draw from no generator but the one that they are given.
_KNOWN = (*_RANDOM, *_DISTRIBUTED, data.SequentialSampler, data.BatchSampler, torchdata.BatchSampler)


class Walk(NamedTuple):
    """An epoch from some batch on. `rest` is `None` if it ended before that one.

    mark: a checksum of the epoch's first batch.
    sampler_state: a stateful sampler's, after that batch. Before it, the state may describe the last epoch.
    """

    rest: Iterator[object] | None
    mark: int | None
    sampler_state: State | None


class Order:
    def __init__(self, loader: data.DataLoader[object], shard: Shard) -> None:
        self._loader, self._shard, self._chain = loader, shard, sampler_chain(loader)
        own = next((s for s in self._chain if isinstance(s, data.DistributedSampler)), None)
        if own is not None and (own.num_replicas, own.rank) != (shard.size, shard.rank):
            raise LayoutError(
                f"The loader's DistributedSampler is for rank {own.rank} of {own.num_replicas}, but this is "
                f"DP rank {shard.rank} of {shard.size}. Remove the sampler: the DP ranks take the batches in turn."
            )
        self.is_sharded = own is not None or not shard.divides
        # A DistributedSampler is a function of the epoch, whatever else it keeps.
        self._stateful = next((s for s in self._chain if is_stateful(s) and s is not own), None)
        self._is_known = all(type(sampler) in _KNOWN for sampler in self._chain)
        self.builds_on_reads = not (self._is_known or self._stateful is not None or goes_by_epoch(loader, *self._chain))

    def length(self, epoch: int) -> int | None:
        return length_of(self._sampler(epoch))

    def walk(self, epoch: int, start: int, sampler_state: State | None) -> Walk:
        randomness = nullcontext() if self._is_known else OwnRandomness(mix(self._shard.seed, epoch, "order"))
        sampler = self._sampler(epoch)
        with randomness:
            if sampler_state is not None and self._stateful is not None:
                self._stateful.load_state_dict(copy.deepcopy(sampler_state["state"]))
                rest, first = iter(sampler), [sampler_state["indices"]]
            else:
                first = list(map(copy.copy, itertools.islice(rest := iter(sampler), 1)))
                if first and self._stateful is not None:
                    sampler_state = {"indices": first[0], "state": copy.deepcopy(self._stateful.state_dict())}
            batches = itertools.chain(first, rest)
            reached = not start or bool(list(itertools.islice(batches, start - 1, start)))
        mark = zlib.crc32(json.dumps(first[0], default=_as_plain).encode()) if first else None
        return Walk(_drawn(batches, randomness, self._shard.size) if reached else None, mark, sampler_state)

    def walk_again(self, epochs: Iterator[tuple[int, int]]) -> None:
        """Take so many batches of each past epoch from a sampler that may build on them."""
        for epoch, count in epochs if not self._is_known and self._stateful is None else ():
            self.walk(epoch, count, None)

    def _sampler(self, epoch: int) -> Sampler:
        set_epoch(epoch, self._loader, *self._chain)
        inner = None
        for original in reversed(self._chain):
            sampler = original
            if inner is not None and inner is not original.sampler:
                sampler = copy.copy(original)
                sampler.sampler = inner
            if type(original) in _RANDOM:
                # torchdata makes up a generator where the user gave none, and it differs between processes.
                given = (self._loader if type(original) is torchdata.RandomSampler else original).generator
                seed = self._shard.seed if given is None else given.initial_seed()
                sampler = copy.copy(sampler)
                sampler.generator = torch.Generator().manual_seed(mix(seed, epoch))
            if owner_of(original, "__iter__") in _DISTRIBUTED and type(self._chain[0]) is data.BatchSampler:
                sampler = _WithoutRepeats(original)
            inner = sampler
        return inner


def _drawn(batches: Iterator[object], randomness: AbstractContextManager[None], at_once: int) -> Iterator[object]:
    while True:
        with randomness:
            drawn = list(map(copy.copy, itertools.islice(batches, at_once)))  # a sampler may refill one list
        if not drawn:
            return
        yield from drawn


def _as_plain(index: Any) -> object:
    return index.tolist() if hasattr(index, "tolist") else list(index) if isinstance(index, range) else None


class _WithoutRepeats:
    """A `DistributedSampler` less the samples that it repeats to even out the ranks."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        sampler = self._sampler
        return min(len(sampler), len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)))

    def __iter__(self) -> Iterator[object]:
        return itertools.islice(self._sampler, len(self))
