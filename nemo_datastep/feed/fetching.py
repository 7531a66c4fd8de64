"""Load the batches of a map-style `DataLoader` that are asked for, each under a seed of its own."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, get_worker_info

from nemo_datastep.feed.checks import fingerprints
from nemo_datastep.feed.fingerprint import checksum_of
from nemo_datastep.feed.loaders import Loader, is_stateful, loader_like
from nemo_datastep.feed.randomness import OwnRandomness, mix, seed_host
from nemo_datastep.step import tree

T = TypeVar("T")
Request = tuple[int, Any]  # a seed, and what the user's sampler yielded


class Requests:
    """A sampler that yields what it is handed."""

    def __init__(self) -> None:
        self.pending: Iterator[object] = iter(())

    def __iter__(self) -> Iterator[object]:
        return self.pending


def fetcher(loader: DataLoader[object]) -> Loader:
    """A loader with the same settings, whose sampler is a `Requests`."""
    stateful = is_stateful(loader.dataset)
    batches = (_StatefulBatches if stateful else _Batches)(loader, loader.collate_fn)
    return on_request(loader, batches, stateful)


def on_request(like: Loader, batches: Loader, stateful: bool = False) -> Loader:
    """With the settings of `like`, it yields `batches[request]` for each of its sampler's `pending`."""
    settings = {"batch_size": None, "collate_fn": as_is, "persistent_workers": like.persistent_workers}
    return loader_like(like, batches, stateful, None, sampler=Requests(), **settings)


def sample_checksum(loader: DataLoader[object], indices: Any, reads: int) -> int | None:
    """Of a batch's first sample, unless it changes between reads."""
    first = indices if loader.batch_sampler is None else list(indices)[:1]
    found = set(_read_aside(loader, [first] * reads, _checksum))
    return found.pop() if len(found) == 1 else None


def steady_checksum(loader: DataLoader[object], indices: list[int]) -> int | None:
    """Of the samples at `indices`, unless one changes between two reads, or the dataset has other keys than those."""
    is_batched = loader.batch_sampler is not None
    requests = [[index] if is_batched else index for index in indices for _ in range(2)]
    checksums, found = _read_aside(loader, requests, _of_the_only_sample if is_batched else checksum_of), []
    try:
        for first, second in zip(checksums, checksums, strict=True):
            if first != second:
                return None
            found.append(first)
    except Exception:  # An error of the dataset's own is raised where that sample is due, if it ever is.
        return None
    return mix(*found)


def _read_aside(loader: DataLoader[object], requests: list[Any], checksum: Callable[[Any], int]) -> Iterator[int]:
    """Each request under one and the same seed. A dataset that expects a worker gets one."""
    settings = {"batch_size": None, "collate_fn": as_is, "num_workers": min(loader.num_workers, 1), "pin_memory": False}
    sampler = [(0, request) for request in requests]
    checksums = iter(loader_like(loader, _Batches(loader, checksum), False, None, sampler=sampler, **settings))
    for _ in requests:
        with OwnRandomness(0, watched=False):
            found = next(checksums)
        yield found


def _of_the_only_sample(samples: Any) -> int:
    return checksum_of(samples[0] if isinstance(samples, list) else samples)  # `__getitems__` may give a batch.


def _checksum(sample: object) -> int:
    others = json.dumps(list(tree.leaves(sample).values()), default=lambda _: None, skipkeys=True)
    return mix(others, *fingerprints(sample).values())


def as_is(batch: T) -> T:
    return batch


class _Batches:
    """A dataset whose items are whole batches.

    Attributes go to the user's dataset, for a `worker_init_fn` that reaches it through the worker info.
    """

    def __init__(self, loader: DataLoader[object], collate: Callable[[Any], object]) -> None:
        vars(self).update(_data=loader.dataset, _collate=collate, _many=loader.batch_sampler is not None)

    def __getitem__(self, request: Request) -> object:
        seed, indices = request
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

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._data, name, value)


class _StatefulBatches(_Batches):
    """Spells out the two methods, since torchdata looks for them on the class."""

    def state_dict(self) -> object:
        return self._data.state_dict()

    def load_state_dict(self, state: object) -> None:
        self._data.load_state_dict(state)
