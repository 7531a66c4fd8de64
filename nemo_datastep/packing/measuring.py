"""Read a `PackedLoader`'s dataset once, for its lengths, its fingerprint and what truncation would take from it."""

from __future__ import annotations

import array
import logging
from collections.abc import Callable, Collection, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from nemo_datastep.errors import BatchError
from nemo_datastep.feed import fingerprint
from nemo_datastep.feed.fetching import as_is
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.randomness import OwnRandomness
from nemo_datastep.feed.source import Fingerprint
from nemo_datastep.feed.world import heartbeat, is_first_process
from nemo_datastep.packing import samples
from nemo_datastep.packing.items import Kind, Premeasured, Sizes, checksum_of_all

log = logging.getLogger("nemo_datastep")

# For each item, a number; or for a group a list of them, and for the samples of a chat a tuple.
Lengths = Sequence[int | Sequence[int]] | np.ndarray

_READ_AT_ONCE = 256
_SAMPLES_NAMED = 10


@dataclass(frozen=True)
class Measured:
    sizes: Sizes
    fingerprint: Fingerprint


class _Request(NamedTuple):
    """With `twice`, the answer is a checksum, or `None` if the samples change from read to read or cannot be read."""

    indices: Sequence[int]
    twice: bool = False


class _Facts(NamedTuple):
    """Of some items."""

    lengths: MutableSequence[int]  # of all their samples
    counts: MutableSequence[int]  # of the samples in each
    kinds: MutableSequence[int]
    checksums: MutableSequence[int]
    still_trained: MutableSequence[int]  # those that have a target after truncation
    emptied: MutableSequence[int]  # those that have one only before it


def measure(
    dataset: Loader,
    given_lengths: Lengths | None,
    max_tokens: int,
    too_long: str,
    per_sample: Collection[str],
    workers: int,
) -> Measured:
    """Where the lengths are known, it reads only what truncation would cut, and perhaps a seeded sample."""
    count, truncates = len(dataset), too_long == "truncate"
    reader = _Reader(dataset, per_sample, max_tokens if truncates else None)
    some = fingerprint.seeded_sample(count)
    of_some: int | None
    if isinstance(dataset, Premeasured):
        sizes, checksums = dataset.sizes(), dataset.checksums()
        facts, _ = _read(reader, _too_long(sizes, max_tokens) if truncates else [], [], workers)
        of_some, of_all = checksum_of_all(checksums[some]), checksum_of_all(checksums)
    elif given_lengths is not None:
        sizes, of_all = _checked_lengths(given_lengths, count), None
        facts, of_some = _read(reader, _too_long(sizes, max_tokens) if truncates else [], some, workers)
    else:
        facts, of_some = _read(reader, range(count), some, workers)
        sizes = Sizes.of(facts.lengths, facts.counts, facts.kinds)
        of_all = None if of_some is None else checksum_of_all(facts.checksums)
    check_groups_fit(sizes, max_tokens)
    _check_too_long(sizes, max_tokens, too_long)
    _check_emptied(facts, max_tokens, are_all_read=len(facts.kinds) == count)
    return Measured(sizes, Fingerprint(count=count, of_some=of_some, of_all=of_all, dp_rank=None))


def check_groups_fit(sizes: Sizes, max_tokens: int, multiple: int = 1) -> None:
    """`multiple` is what the layout pads each sample to."""
    if sizes.kinds is None:
        return
    totals = sizes.totals(sizes.lengths + -sizes.lengths % multiple)
    too_long = np.flatnonzero((totals > max_tokens) & (sizes.kinds == Kind.GROUP))
    if len(too_long):
        padding = " with this layout's padding" if multiple > 1 else ""
        raise BatchError(
            f"A group stays in one row, and {len(too_long):,} have more than max_tokens={max_tokens}{padding}. The "
            f"first is item {too_long[0]}, with {totals[too_long[0]]}. Raise max_tokens, or leave those out."
        )


def lengths_to_keep(sizes: Sizes) -> Lengths:
    """In the form that `measure` takes."""
    if sizes.kinds is None:
        return sizes.lengths
    forms: dict[Kind, Callable[[list[int]], int | Sequence[int]]] = {
        Kind.SAMPLE: sum,
        Kind.GROUP: list,
        Kind.CHAT: tuple,
    }
    return [forms[sizes.kind(item)](sizes.of_item(item)) for item in range(len(sizes))]


def sampled_fingerprint(dataset: Loader, per_sample: Collection[str], workers: int) -> Fingerprint:
    _, of_some = _read(_Reader(dataset, per_sample, None), [], fingerprint.seeded_sample(len(dataset)), workers)
    return Fingerprint(count=len(dataset), of_some=of_some, of_all=None, dp_rank=None)


class _Reader(Dataset[object]):
    """Its items are the answers to requests, so that a `DataLoader`'s workers can give them."""

    def __init__(self, dataset: Loader, per_sample: Collection[str], limit: int | None) -> None:
        self._dataset, self._per_sample, self._limit = dataset, per_sample, limit
        self._first: samples.Sample | None = None

    def __getitem__(self, request: _Request) -> _Facts | int | None:
        return self._steady_checksum(request.indices) if request.twice else self._facts(request.indices)

    def _facts(self, indices: Sequence[int]) -> _Facts:
        found = self._items(indices)
        if self._first is None:  # All samples must have the keys of the very first.
            self._first = (found if indices[0] == 0 else self._items([0]))[0].samples[0]
        facts = _Facts([], [], [], [], [], [])
        for item in found:
            facts.counts.append(len(item.samples))
            facts.kinds.append(int(item.kind))
            facts.checksums.append(item.checksum())
            for sample in item.samples:
                sample.check_keys(self._first)
                facts.lengths.append(len(sample))
                if self._limit is not None and sample.part(0, self._limit).has_target():
                    facts.still_trained.append(sample.index)
                elif self._limit is not None and sample.has_target():
                    facts.emptied.append(sample.index)
        return facts

    def _items(self, indices: Sequence[int]) -> list[samples.Item]:
        with OwnRandomness(indices[0], watched=False):
            many = getattr(self._dataset, "__getitems__", None)
            given = many(list(indices)) if many else [self._dataset[index] for index in indices]
        return [samples.checked_item(*pair, self._per_sample) for pair in zip(given, indices, strict=True)]

    def _steady_checksum(self, indices: Sequence[int]) -> int | None:
        if not indices:
            return None
        try:
            first, second = ([item.checksum() for item in self._items(indices)] for _ in range(2))
        except Exception:  # The error is raised where the sample is due, if it ever is.
            return None
        return checksum_of_all(first) if first == second else None


def _read(reader: _Reader, indices: Sequence[int], some: list[int], workers: int) -> tuple[_Facts, int | None]:
    """The facts of all `indices`, and a checksum of `some`."""
    parts = [_Request(indices[start : start + _READ_AT_ONCE]) for start in range(0, len(indices), _READ_AT_ONCE)]
    requests = [*parts, _Request(some, twice=True)]
    with OwnRandomness(0, watched=False):
        answers: Iterator[Any] = map(reader.__getitem__, requests)
        if workers and (indices or some):
            workers = min(workers, len(requests))
            answers = iter(DataLoader(reader, None, sampler=requests, num_workers=workers, collate_fn=as_is))
    facts = _Facts(*(array.array("q") for _ in _Facts._fields))
    is_hidden = not parts or not is_first_process()
    with tqdm(desc="Finding lengths", total=len(indices), leave=False, disable=is_hidden) as bar:
        for part in parts:
            for whole, more in zip(facts, next(answers), strict=True):
                whole.extend(more)
            bar.update(len(part.indices))
            heartbeat()
    (checksum,) = answers
    return facts, checksum


def _too_long(sizes: Sizes, max_tokens: int) -> list[int]:
    """The items that have such a sample."""
    return np.unique(sizes.items_of(np.flatnonzero(sizes.lengths > max_tokens))).tolist()


def _checked_lengths(lengths: Lengths, count: int) -> Sizes:
    kinds, counts = [], []
    flat = lengths
    if isinstance(lengths, (list, tuple)) and any(isinstance(one, (list, tuple)) for one in lengths):
        kinds = [_kind_by_lengths(one) for one in lengths]
        of_items = [np.atleast_1d(one) for one in lengths]
        counts, flat = list(map(len, of_items)), np.concatenate(of_items)
    given = np.asarray(flat)
    if given.ndim != 1 or len(lengths) != count or given.dtype.kind not in "iu":
        raise BatchError(
            f"lengths must be {count} whole numbers, one for each sample, not {given.dtype} {given.shape}. A group has "
            "a list of them."
        )
    sizes = Sizes.of(given, counts, kinds)
    if given[shortest := given.argmin()] < 1:
        sample = sizes.items_of(np.array([shortest]))[0]
        raise BatchError(f"Sample {sample} has the length {given[shortest]}. Leave empty samples out.")
    return sizes


def _kind_by_lengths(lengths: object) -> Kind:
    if isinstance(lengths, list):
        return Kind.GROUP
    return Kind.CHAT if isinstance(lengths, tuple) else Kind.SAMPLE


def _check_too_long(sizes: Sizes, max_tokens: int, too_long: str) -> None:
    lengths = sizes.lengths
    if not len(over := np.flatnonzero(lengths > max_tokens)):
        return
    first = sizes.items_of(over[:1])[0]
    found = f"{len(over):,} of {len(lengths):,} samples have more than max_tokens={max_tokens}"
    found += f" (the first is sample {first}, with {lengths[over[0]]}; the longest has {lengths.max()})"
    if too_long == "error":
        raise BatchError(f'{found}. Raise max_tokens, or pass too_long="split" or too_long="truncate".')
    if too_long == "truncate" and is_first_process():
        cut = int((lengths[over] - max_tokens).sum(dtype=np.int64))
        log.warning("%s. Truncating them cuts %s tokens from each epoch.", found, f"{cut:,}")


def _check_emptied(facts: _Facts, max_tokens: int, are_all_read: bool) -> None:
    if not facts.emptied:
        return
    named = ", ".join(map(str, facts.emptied[:_SAMPLES_NAMED])) + (", ..." if facts.emptied[_SAMPLES_NAMED:] else "")
    found = f"Truncating to max_tokens={max_tokens} cuts off all labels of {len(facts.emptied):,} samples ({named})"
    fix = 'Raise max_tokens, or pass too_long="split".'
    if are_all_read and not facts.still_trained:
        raise BatchError(f"{found}, and no label is left to train on. {fix}")
    if is_first_process():
        log.warning("%s, so nothing is learned from them. %s", found, fix)
