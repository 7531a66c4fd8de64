"""What can be known of a user's loader, and the loader that is read in its place, so that theirs stays untouched."""

from __future__ import annotations

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from nemo_datastep import live
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.shielding import is_shielding, shield_this_worker
from nemo_datastep.topology import Rank

# Users' objects, which have whatever methods they have.
Loader = Any
Sampler = Any

_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
_MEMBERS_LOOKED_AT = 1000  # of a list, which may as well be the data itself


def owner_of(value: object, method: str) -> type | None:
    return next((base for base in type(value).__mro__ if method in vars(base)), None)


def is_plain(loader: Loader) -> bool:
    """Whether it is a `DataLoader` that iterates as torch's or torchdata's does, and so can be built again."""
    known = (DataLoader, StatefulDataLoader)
    return owner_of(loader, "__iter__") in known and owner_of(loader, "_get_iterator") in known


def is_stateful(value: Loader) -> bool:
    if not callable(getattr(value, "state_dict", None)) or not callable(getattr(value, "load_state_dict", None)):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except TypeError:  # it takes arguments, as litdata's does, which only its own loader knows
        return False
    return True


def length_of(value: Loader) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def set_epoch(epoch: int, *parts: Loader) -> None:
    for part in parts:
        if callable(method := getattr(part, "set_epoch", None)):
            method(epoch)


def goes_by_epoch(*parts: Loader) -> bool:
    """`set_epoch` says that an epoch depends on its number, and not on what was read before."""
    return any(callable(getattr(part, "set_epoch", None)) for part in parts)


def sampler_chain(loader: Loader) -> list[Sampler]:
    """The sampler that gives a loader its batches, then the samplers that it draws from."""
    chain = []
    sampler = live.lightning().users_sampler(getattr(loader, "batch_sampler", None))
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    while sampler is not None:
        chain.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return chain


def stateful_parts(loader: Loader) -> Iterator[Loader]:
    """The loader, its dataset, and whatever has a state inside them."""
    seen, waiting = set(), [loader, getattr(loader, "dataset", None)]
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen.add(id(part))
            yield part
            for value in getattr(part, "__dict__", {}).values():
                members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
                waiting += [m for m in itertools.islice(members, _MEMBERS_LOOKED_AT) if hasattr(type(m), "state_dict")]


def loader_like(
    loader: DataLoader[object],
    dataset: Loader,
    stateful: bool,
    after_worker_init: Callable[[], None] | None = None,
    **changes: Any,
) -> Loader:
    loaded = getattr(loader, "next_iter_state", None) or {}
    if loaded.get("_num_yielded") or loaded.get("_snapshot", {}).get("_snapshot_step"):
        raise ResumeError(
            "This StatefulDataLoader has a state loaded, which would be lost: its position is kept by the "
            "StagedLoader or the strategy that reads it. Resume through them, and drop load_state_dict."
        )
    start = functools.partial(
        _start_worker, live.current_rank(), is_shielding(), loader.worker_init_fn, after_worker_init
    )
    # Not in_order: with batches out of order, peers would differ and a position would mean nothing.
    settings: dict[str, Any] = {
        **{name: getattr(loader, name) for name in _SETTINGS},
        "generator": torch.Generator(),
        **changes,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*set_vital")
        return (StatefulDataLoader if stateful else DataLoader)(dataset, worker_init_fn=start, **settings)


def _start_worker(
    rank: Rank, is_shielded: bool, users: Callable[[int], None] | None, ours: Callable[[], None] | None, worker: int
) -> None:
    live.remain(rank)  # a spawned worker has no process groups to tell it
    if is_shielded:  # A fork server's worker has not inherited that.
        shield_this_worker()
    if users is not None:
        users(worker)
    if ours is not None:
        ours()
