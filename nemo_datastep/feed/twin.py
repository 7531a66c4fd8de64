"""Build the loader that is read in place of the user's `DataLoader`, so that theirs stays untouched."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.dealing import Batches, Dealer, Shard, StatefulBatches, is_stateful

_SETTINGS = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


def twin_of(loader: Any, shard: Shard) -> tuple[Any, Dealer | None]:
    """A loader with the same settings, and its dealer if it is map-style.

    Anything with an `__iter__` of its own cannot be rebuilt, and is returned as it is.
    """
    if not isinstance(loader, DataLoader) or not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        return loader, None
    loaded = getattr(loader, "next_iter_state", None) or {}
    if loaded.get("_num_yielded") or loaded.get("_snapshot", {}).get("_snapshot_step"):
        raise ResumeError(
            "This StatefulDataLoader has a state loaded, which would be lost: its position is kept by the "
            "StagedLoader or the strategy that reads it. Resume through them, and drop load_state_dict."
        )
    dataset = loader.dataset
    # Not in_order: with batches out of order, peers would differ and a position would mean nothing.
    settings = {name: getattr(loader, name) for name in _SETTINGS} | {"generator": torch.Generator()}
    if isinstance(dataset, IterableDataset):
        # The state may be on the dataset's iterator, which a generator cannot have.
        stateful = is_stateful(dataset) or (is_stateful(loader) and not inspect.isgeneratorfunction(dataset.__iter__))
        batching = {name: getattr(loader, name) for name in ("batch_size", "drop_last", "collate_fn")}
        return _build(dataset, stateful, **batching, **settings), None
    dealer, stateful = Dealer(loader, shard), is_stateful(dataset)
    batches = (StatefulBatches if stateful else Batches)(loader)
    settings |= {"batch_size": None, "collate_fn": _as_is, "persistent_workers": loader.persistent_workers}
    return _build(batches, stateful, sampler=dealer, **settings), dealer


def _build(dataset: Any, stateful: bool, **settings: Any) -> Any:
    if not stateful:
        return DataLoader(dataset, **settings)
    from torchdata.stateful_dataloader import StatefulDataLoader

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*set_vital")
        return StatefulDataLoader(dataset, **settings)


def _as_is(batch: Any) -> Any:
    return batch
