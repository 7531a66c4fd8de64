"""Read a `PackedLoader`'s dataset once, for its lengths, its fingerprint and what truncation would take from it."""

from __future__ import annotations

import array
import logging
import zlib
from collections.abc import Collection, Iterator, MutableSequence, Sequence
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

log = logging.getLogger("nemo_datastep")

_READ_AT_ONCE = 256
_SAMPLES_NAMED = 10


@dataclass(frozen=True)
class Measured:
    lengths: np.ndarray
    fingerprint: Fingerprint


class _Request(NamedTuple):
    """With `twice`, the answer is a checksum, or `None` if the samples change from read to read or cannot be read."""

    indices: Sequence[int]
    twice: bool = False


class _Facts(NamedTuple):
    """Of some samples."""

    lengths: MutableSequence[int]
    checksums: MutableSequence[int]
    still_trained: MutableSequence[int]  # those that have a target after truncation
    emptied: MutableSequence[int]  # those that have one only before it


def measure(
    dataset: Loader,
    given_lengths: Sequence[int] | np.ndarray | None,
    max_tokens: int,
    too_long: str,
    per_sample: Collection[str],
    workers: int,
) -> Measured:
    """With `given_lengths`, it reads only a seeded sample, and those that truncation would cut."""
    count, truncates = len(dataset), too_long == "truncate"
    lengths = None if given_lengths is None else _checked_lengths(given_lengths, count)
    to_read: Sequence[int] = range(count)
    if lengths is not None:
        to_read = np.flatnonzero(lengths > max_tokens).tolist() if truncates else []
    reader = _Reader(dataset, per_sample, max_tokens if truncates else None)
    facts, of_some = _read(reader, to_read, fingerprint.seeded_sample(count), workers)
    of_all = None
    if lengths is None:
        lengths = np.array(facts.lengths, dtype=np.int32)
        of_all = None if of_some is None else _joined(facts.checksums)
    _check_too_long(lengths, max_tokens, too_long)
    _check_emptied(facts, max_tokens, are_all_read=len(to_read) == count)
    return Measured(lengths, Fingerprint(count=count, of_some=of_some, of_all=of_all, dp_rank=None))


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
        found = self._samples(indices)
        if self._first is None:  # All samples must have the keys of sample 0.
            self._first = found[0] if indices[0] == 0 else self._samples([0])[0]
        facts = _Facts([len(sample) for sample in found], [sample.checksum() for sample in found], [], [])
        for sample in found:
            sample.check_keys(self._first)
            if self._limit is not None and sample.part(0, self._limit).has_target():
                facts.still_trained.append(sample.index)
            elif self._limit is not None and sample.has_target():
                facts.emptied.append(sample.index)
        return facts

    def _samples(self, indices: Sequence[int]) -> list[samples.Sample]:
        with OwnRandomness(indices[0], watched=False):
            many = getattr(self._dataset, "__getitems__", None)
            given = many(list(indices)) if many else [self._dataset[index] for index in indices]
        return [samples.checked(*pair, self._per_sample) for pair in zip(given, indices, strict=True)]

    def _steady_checksum(self, indices: Sequence[int]) -> int | None:
        try:
            first, second = ([sample.checksum() for sample in self._samples(indices)] for _ in range(2))
        except Exception:  # The error is raised where the sample is due, if it ever is.
            return None
        return _joined(first) if first == second else None


def _read(reader: _Reader, indices: Sequence[int], some: list[int], workers: int) -> tuple[_Facts, int | None]:
    """The facts of all `indices`, and a checksum of `some`."""
    parts = [_Request(indices[start : start + _READ_AT_ONCE]) for start in range(0, len(indices), _READ_AT_ONCE)]
    requests = [*parts, _Request(some, twice=True)]
    with OwnRandomness(0, watched=False):
        answers: Iterator[Any] = map(reader.__getitem__, requests)
        if workers:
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


def _joined(checksums: Sequence[int]) -> int:
    return zlib.crc32(np.array(checksums, dtype="<u4").data)


def _checked_lengths(lengths: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    given = np.asarray(lengths)
    if given.shape != (count,) or given.dtype.kind not in "iu":
        raise BatchError(
            f"lengths must be {count} whole numbers, one for each sample, not {given.dtype} {given.shape}."
        )
    if given[shortest := given.argmin()] < 1:
        raise BatchError(f"Sample {shortest} has the length {given[shortest]}. Leave empty samples out.")
    return given.astype(np.int32)


def _check_too_long(lengths: np.ndarray, max_tokens: int, too_long: str) -> None:
    if not len(over := np.flatnonzero(lengths > max_tokens)):
        return
    found = f"{len(over):,} of {len(lengths):,} samples have more than max_tokens={max_tokens}"
    found += f" (the first is sample {over[0]}, with {lengths[over[0]]}; the longest has {lengths.max()})"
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
