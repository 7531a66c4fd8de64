"""Any other iterable as a source. Each rank reads its own, and resumes by its state or by reading forward."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm.auto import tqdm

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed import loaders, migration, past, source
from nemo_datastep.feed.checks import fingerprints
from nemo_datastep.feed.foreign_workers import ForeignWorkers
from nemo_datastep.feed.loaders import Loader, is_stateful
from nemo_datastep.feed.randomness import HostState, OwnRandomness, mix
from nemo_datastep.feed.source import Fingerprint, Length, Marks, Shard, State, Turn
from nemo_datastep.feed.world import heartbeat, is_first_process
from nemo_datastep.step import tree

KIND = "stream"


@dataclass
class Position:
    """It is stored as a dict of these fields, so a change needs a new state version."""

    epoch: int = 0
    read: int = 0
    ended: bool = False
    length: int | None = None
    workers: int | None = None
    first_mark: int | None = None
    snapshot: State | None = None  # the loader's "state" after it had "read" so many batches, "collated" by each worker
    is_whole: bool = True  # whether that state holds all that decides the next batches
    last_epoch: State | None = None  # the last snapshot of that "epoch", and whether it "ended"
    seeded_by_batch_before: int = 0  # the epoch until which a migrated state keeps its seeds
    past_reads: past.Past = field(default_factory=list)


class Stream:
    """`rebuild` makes a new loader once a generator is used up."""

    is_sharded = is_own = True
    plans_steps = False

    def __init__(self, loader: Loader, name: str, shard: Shard, rebuild: Callable[[], Loader] | None = None) -> None:
        self.name, self._given, self._shard, self._rebuild = name, loader, shard, rebuild
        self._at, self._collate = Position(), _Collate()
        self._loader: Loader = None
        self._foreign_workers = ForeignWorkers([])
        self._iterator: Iterator[Any] | None = None
        self._failure: Exception | None = None
        self._taken = 0  # from a one-shot iterator, which cannot go back
        self._untouched_state: object = None
        self._in_place = self._was_opened = self._missed_epochs = self._has_state = False

    def load(self, positions: State, own: bool) -> None:
        self.close()
        self._at, self._failure, next_epoch = Position(), None, None
        if entry := positions.get(self.name):
            if migration.is_old(entry):
                entry, next_epoch = migration.stream(entry, self.name, KIND, self._shard)
            self._at = Position(**source.position_in(entry, self.name, KIND, self._shard))
        self._missed_epochs = bool(entry) and not self._was_opened
        if next_epoch is not None:
            self.restart(next_epoch, own)

    def restart(self, epoch: int | None, own: bool) -> None:
        at = self._at
        self._take_snapshot()
        last = at.last_epoch if at.snapshot is None else {**at.snapshot, "epoch": at.epoch, "ended": at.ended}
        if isinstance(self._given, Iterator):
            if self._rebuild is None or not (at.ended or epoch == at.epoch):
                return  # it has no start to go back to
            if self._taken:
                self._given, self._loader, self._taken = self._rebuild(), None, 0
            last = None
        elif loaders.is_plain(self._given) and self._given.num_workers:
            last = None  # workers begin each epoch from a new copy
        epoch = at.epoch + 1 if epoch is None else epoch
        self._at = Position(epoch, last_epoch=last, seeded_by_batch_before=at.seeded_by_batch_before)
        if not loaders.goes_by_epoch(*self._parts()):
            self._at.past_reads = past.extended(at.past_reads, at.epoch, at.read + at.ended, epoch)
        self._iterator = None

    def open(self) -> None:
        at, target = self._at, self._at.read
        if self._iterator is not None or at.ended:
            return
        self._build()
        workers, length = getattr(self._given, "num_workers", None), self._length()
        if target:
            source.check_unchanged(self.name, "batches an epoch", at.length, length)
            source.check_unchanged(self.name, "workers (num_workers)", at.workers, workers)
        at.length, at.workers = length, workers if type(workers) is int else None
        start = self._taken if self._in_place else self._go_back()
        if start > target:
            raise ResumeError(f"'{self.name}' is an iterator that has gone past batch {target}. Pass a new one.")
        self._iterator = self._iterate(at.epoch)
        at.read, self._in_place, self._was_opened, self._missed_epochs = start, True, True, False
        try:
            self._read_forward(target - start, "up to its position")
        except StopIteration:
            raise source.ended_early(self.name, target) from None

    def read(self, turn: Turn) -> tuple[str, object] | None:
        if turn.owner != self._shard.rank:
            return None
        if self._failure is not None:
            raise self._failure  # a generator that has raised would now look finished
        if self._at.ended:
            raise StopIteration
        try:
            batch = self._next()
        except StopIteration:
            self._at.ended, self._iterator = True, None
            raise
        except Exception as error:
            self._failure = error
            raise
        if self._at.read == 1:
            self._take_snapshot()  # an epoch may end before anyone asks for its state
        return self.name, batch

    def save(self, positions: State) -> None:
        self._take_snapshot()
        positions[self.name] = source.entry_for(KIND, dict(vars(self._at)), self._shard, own=True)

    def length(self, step: int) -> Length | None:
        return None if (length := self._length()) is None else Length(max(length - self._at.read, 0), length)

    def marks(self, reads: int) -> Marks:
        return {}

    def fingerprints(self, again: bool = False) -> dict[str, Fingerprint]:
        return {}  # It is known by the first batch of an epoch, since looking at any other would use it up.

    def close(self) -> None:
        self._loader, self._iterator, self._in_place = None, None, False

    def _length(self) -> int | None:
        if isinstance(getattr(self._given, "dataset", None), IterableDataset):
            return None  # its length is wrong as soon as several workers each end with a partial batch
        self._set_epoch(self._at.epoch)
        return loaders.length_of(self._given)

    def _set_epoch(self, epoch: int) -> None:
        loaders.set_epoch(epoch, *self._parts())

    def _parts(self) -> list[Loader]:
        return [self._given, *loaders.sampler_chain(self._given), getattr(self._given, "dataset", None)]

    def _build(self) -> None:
        if self._loader is not None:
            return
        given = self._loader = self._given
        parts = list(loaders.stateful_parts(given))
        _blend_by_dp_rank(parts, self._shard)
        self._has_state = is_stateful(given) and not _has_shuffle_buffer(parts)
        if loaders.is_plain(given):
            # The state may be on the dataset's iterator, which a generator cannot have.
            on_iterator = self._has_state and not inspect.isgeneratorfunction(given.dataset.__iter__)
            self._has_state = on_iterator or (is_stateful(given.dataset) and not _has_shuffle_buffer(parts))
            self._collate = _Collate(given.collate_fn)
            batching = {"batch_size": given.batch_size, "drop_last": given.drop_last, "collate_fn": self._collate}
            self._loader = loaders.loader_like(given, given.dataset, self._has_state, self._collate.watch, **batching)
        elif self._has_state:
            self._foreign_workers = ForeignWorkers(parts)

    def _go_back(self) -> int:
        """Bring the loader as close to the position as it can come without reading, and say where."""
        at, holder = self._at, self._given if self._loader is self._given else self._given.dataset
        has_own_state = self._has_state and is_stateful(holder) and (holder is self._given or not at.workers)
        if has_own_state and not self._was_opened:
            with self._randomness_of(at.epoch, opening=True), self._foreign_workers.watched():
                self._untouched_state = copy.deepcopy(holder.state_dict())
        if self._has_state and at.snapshot is not None and at.is_whole:
            self._load_snapshot(at.epoch, at.snapshot)
            return at.snapshot["read"]
        if self._has_state and at.last_epoch is not None:
            self._load_snapshot(at.last_epoch["epoch"], at.last_epoch)
            rest = self._iterate(at.last_epoch["epoch"])
            with self._randomness:
                for _ in rest if at.last_epoch["ended"] else ():
                    heartbeat()
        elif has_own_state and self._was_opened and not at.epoch:
            holder.load_state_dict(copy.deepcopy(self._untouched_state))
        elif isinstance(self._given, Iterator):
            return self._taken
        elif self._missed_epochs and not self._has_state and not (at.workers and self._loader is not self._given):
            self._read_past_epochs()
        return 0

    def _read_past_epochs(self) -> None:
        at = self._at
        try:
            for epoch, reads in past.reads_before(at.past_reads, at.epoch):
                self._at = Position(epoch, workers=at.workers, seeded_by_batch_before=at.seeded_by_batch_before)
                self._iterator = self._iterate(epoch)
                with suppress(StopIteration):
                    self._read_forward(reads, f"through epoch {epoch}, for lack of state_dict or set_epoch")
        finally:
            self._at, self._iterator = at, None

    def _read_forward(self, count: int, goal: str) -> None:
        hidden = count < 2 or not is_first_process()
        for _ in tqdm(range(count), f"Reading '{self.name}' {goal}", unit="batch", leave=False, disable=hidden):
            self._next()
            heartbeat()

    def _load_snapshot(self, epoch: int, snapshot: State) -> None:
        self._set_epoch(epoch)
        self._loader.load_state_dict(copy.deepcopy(snapshot["state"]))
        self._collate.resumes_at = list(snapshot["collated"])

    def _iterate(self, epoch: int) -> Iterator[Any]:
        shard, by_batch = self._shard, epoch < self._at.seeded_by_batch_before
        self._set_epoch(epoch)
        self._collate.begin(None if by_batch else mix(shard.seed, epoch, shard.rank, "collate"), self._at.workers)
        self._randomness = self._randomness_of(epoch, opening=True)
        if self._loader is not self._given:
            self._loader.generator.manual_seed(self._randomness.seed)  # the workers' seeds
        with self._randomness, self._foreign_workers.watched():
            batches = iter(self._loader)
        self._randomness.watched = True
        return batches

    def _randomness_of(self, epoch: int, *, opening: bool = False, read: int = 0) -> OwnRandomness:
        """One run of numbers for the epoch, alike on all ranks, so that a shuffle before sharding loses nothing."""
        shard = self._shard
        if epoch >= self._at.seeded_by_batch_before:
            return OwnRandomness(mix(shard.seed, epoch, "stream"), watched=False) if opening else self._randomness
        seed = mix(shard.seed, epoch, read * shard.size + shard.rank)
        return OwnRandomness(mix(seed, "open") if opening else seed, watched=not opening)

    def _next(self) -> object:
        at = self._at
        assert self._iterator is not None
        with self._randomness_of(at.epoch, read=at.read), self._foreign_workers.watched():
            batch = next(self._iterator)
        drew = self._randomness.drew
        if self._loader is not self._given:
            batch, worker, worker_drew = batch
            self._collate.counts[worker] += 1
            drew |= worker_drew and at.epoch >= at.seeded_by_batch_before
        elif isinstance(self._given, DataLoader) and self._collate.counts[0] == 0:
            self._collate.counts[0], drew = 1, False  # its first draw is its workers' seed, which it draws again
        at.is_whole &= not drew and not self._foreign_workers.drew
        if not at.read:
            source.check_same_start(self.name, at.epoch, at.first_mark, mark := _checksum(batch))
            at.first_mark = mark
        at.read += 1
        self._taken = at.read if isinstance(self._given, Iterator) else 0
        return batch

    def _take_snapshot(self) -> None:
        at, is_reading = self._at, self._iterator is not None and self._failure is None
        if self._has_state and is_reading and at.read > (at.snapshot["read"] if at.snapshot else 0):
            state = copy.deepcopy(self._loader.state_dict())
            at.snapshot = {"state": state, "read": at.read, "collated": list(self._collate.counts)}


class _Collate:
    """Gives the user's function this rank's own random numbers, and reports whether a worker's dataset drew any."""

    def __init__(self, collate: Callable[[Any], object] | None = None) -> None:
        self._collate, self.counts = collate, [0]
        self.resumes_at: list[int] = []
        self._seed: int | None = None
        self._at_start: HostState | None = None

    def begin(self, seed: int | None, workers: int | None) -> None:
        self._seed, self.counts, self.resumes_at = seed, self.resumes_at or [0] * (workers or 1), []

    def watch(self) -> None:
        self._at_start = HostState()

    def __call__(self, samples: object) -> tuple[object, int, bool]:
        assert self._collate is not None
        worker = info.id if (info := get_worker_info()) and self._at_start else 0
        if self._seed is None:
            return self._collate(samples), worker, False
        with OwnRandomness(mix(self._seed, worker, self.counts[worker])):
            batch = self._collate(samples)
        if self._at_start is None:
            return batch, 0, False
        self.counts[worker] += 1  # in the worker's copy
        return batch, worker, not self._at_start.same_as(HostState())


def _has_shuffle_buffer(parts: list[Loader]) -> bool:
    """`datasets` leaves the samples in that buffer out of its state."""
    library = sys.modules.get("datasets.iterable_dataset")
    return library is not None and any(isinstance(part, library.BufferShuffledExamplesIterable) for part in parts)


def _blend_by_dp_rank(parts: list[Loader], shard: Shard) -> None:
    """torchdata's blend goes by the rank in the world, with which TP, PP and CP peers would differ."""
    if (library := sys.modules.get("torchdata.nodes")) and dist.is_initialized():
        for blend in (part for part in parts if isinstance(part, library.MultiNodeWeightedSampler)):
            if (blend.rank, blend.world_size) == (dist.get_rank(), dist.get_world_size()):
                blend.rank, blend.world_size = shard.rank, shard.size


def _checksum(batch: object) -> int:
    # Floats are left out, since preprocessing may round them differently on another machine.
    # Stored states hold this number, so what goes into it must not change: no objects, no nested tensors.
    values = (value for value in tree.leaves(batch, objects=False).values() if isinstance(value, Tensor))
    whole = [value for value in values if not value.is_floating_point() and not value.is_nested]
    return mix(*fingerprints(whole).values())
