"""Deal a map-style `DataLoader`'s batches to the DP ranks like cards.

Batch i goes to rank i mod DP, and its content depends only on the seed, the epoch and i. So no sample
is repeated to even out the ranks, a step holds the same samples at every DP size, and skipping forward
reads nothing. The user's loader is only read, never changed.
"""

from __future__ import annotations

import copy
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, get_worker_info

from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.randomness import OwnRandomness, mix, seed_host


@dataclass(frozen=True)
class Shard:
    """Which of `size` DP ranks this is. `deal=False` leaves sharding to the loaders."""

    rank: int = 0
    size: int = 1
    seed: int = 0
    deal: bool = True

    def batch_seed(self, epoch: int, read: int) -> int:
        return mix(self.seed, epoch, read * self.size + self.rank)


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def sampler_chain(loader: Any) -> list[Any]:
    """The sampler that gives a loader its batches, then the samplers that it draws from."""
    chain = []
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(sampler, "_batch_sampler", sampler)  # Lightning wraps it when predicting
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while sampler is not None:
        chain.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return chain


class Dealer:
    """The sampler of the loader that is really read. Yields (seed, indices) for this rank's batches."""

    def __init__(self, loader: DataLoader[Any], shard: Shard) -> None:
        self._loader, self._shard, self._chain = loader, shard, sampler_chain(loader)
        own = next((s for s in self._chain if isinstance(s, DistributedSampler)), None)
        if own is not None and (own.num_replicas, own.rank) != (shard.size, shard.rank):
            raise LayoutError(
                f"The loader's DistributedSampler is for rank {own.rank} of {own.num_replicas}, but this is "
                f"DP rank {shard.rank} of {shard.size}. Remove the sampler: batches are dealt to the DP ranks."
            )
        self._hands, self._hand = (shard.size, shard.rank) if shard.deal and own is None else (1, 0)
        # A DistributedSampler is a function of the epoch, whatever else it keeps.
        self._stateful = next((s for s in self._chain if is_stateful(s) and s is not own), None)
        self._is_stock = all(type(s).__module__.startswith(("torch.", "torchdata.")) for s in self._chain)
        self.deals = self._hands > 1
        self.epoch = self.skip = self.dealt = 0
        self.first: dict[str, Any] | None = None
        self.order_mark: int | None = None

    def __len__(self) -> int:
        return len(range(self._hand, len(self._sampler()), self._hands))

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        randomness = nullcontext() if self._is_stock else OwnRandomness(mix(self._shard.seed, self.epoch, "order"))
        mine = itertools.islice(self._all_batches(), self._hand + self.skip * self._hands, None, self._hands)
        self.dealt = self.skip
        while True:
            with randomness:
                indices = next(mine, _END)
            if indices is _END:
                return
            self.dealt += 1
            yield self._shard.batch_seed(self.epoch, self.dealt - 1), indices

    def rehearse(self, epoch: int) -> None:
        """Draw an epoch's first batch of indices, unless the order is known to depend on the epoch alone."""
        if not self._is_stock and self._stateful is None:
            self.epoch, self.skip = epoch, 0
            next(iter(self), None)

    def _all_batches(self) -> Iterator[Any]:
        if self.first is not None and self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(self.first["state"]))
            batches, first = iter(self._sampler()), self.first["indices"]
        else:
            batches = iter(self._sampler())
            if (first := next(batches, _END)) is _END:
                return
            if self._stateful is not None:
                # Before its first batch, a sampler's state may still describe the last epoch.
                self.first = {"indices": first, "state": copy.deepcopy(self._stateful.state_dict())}
        self.order_mark = zlib.crc32(json.dumps(first, default=_as_plain).encode())
        yield first
        yield from batches

    def _sampler(self) -> Any:
        """The user's chain of samplers, with copies in place of those that must behave differently."""
        inner = None
        for original in reversed(self._chain):
            sampler = original
            if inner is not None and inner is not original.sampler:
                sampler = copy.copy(original)
                sampler.sampler = inner
            if hasattr(original, "generator") and type(original).__module__.startswith(("torch.", "torchdata.")):
                sampler = copy.copy(sampler)
                sampler.generator = torch.Generator().manual_seed(mix(self._order_seed(original), self.epoch))
            if isinstance(original, DistributedSampler) and type(self._chain[0]) is BatchSampler:
                sampler = _WithoutRepeats(original)
            inner = sampler
        return inner

    def _order_seed(self, sampler: Any) -> int:
        # torchdata makes up a generator where the user gave none, and it differs between processes.
        given = self._loader.generator if "torchdata" in type(sampler).__module__ else sampler.generator
        return self._shard.seed if given is None else given.initial_seed()


_END: Any = object()


def _as_plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else list(index) if isinstance(index, range) else None


class _WithoutRepeats:
    """A `DistributedSampler` less the samples that it repeats to even out the ranks."""

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        sampler: Any = self._sampler
        return min(len(sampler), len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)))

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, len(self))


class Batches:
    """A dataset whose items are whole batches, each made under its own seed.

    Attributes go to the user's dataset, for a `worker_init_fn` that reaches it through the worker info.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        vars(self).update(_data=loader.dataset, _collate=loader.collate_fn, _many=loader.batch_sampler is not None)

    def __getitem__(self, dealt: tuple[int, Iterable[Any]]) -> Any:
        seed, indices = dealt
        if get_worker_info() is not None:  # in the main process the reader has seeded already
            seed_host(seed)
        if not self._many:
            return self._collate(self._data[indices])
        if fetch_many := getattr(self._data, "__getitems__", None):
            return self._collate(fetch_many(indices))
        return self._collate([self._data[index] for index in indices])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_data" not in vars(self):
            raise AttributeError(name)
        return getattr(self._data, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._data, name, value)


class StatefulBatches(Batches):
    """Spells out the two methods, since torchdata looks for them on the class."""

    def state_dict(self) -> Any:
        return self._data.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._data.load_state_dict(state)
