"""A `PackedLoader` as a source: a cursor in one order of samples, and a plan for each step."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import DataLoader

from nemo_datastep.errors import BatchError, LayoutError
from nemo_datastep.feed import migration, source
from nemo_datastep.feed.fetching import on_request
from nemo_datastep.feed.loaders import Loader, set_epoch
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.feed.source import Fingerprint, Length, Marks, PackedStep, Piece, Shard, State, Turn
from nemo_datastep.packing import samples
from nemo_datastep.packing.items import Kind
from nemo_datastep.packing.measuring import check_groups_fit, sampled_fingerprint
from nemo_datastep.packing.plan import plan_step
from nemo_datastep.step.layout import length_multiple, total_multiple

if TYPE_CHECKING:
    from nemo_datastep.packing.loader import Settings

KIND = "PackedLoader"


@dataclass
class Cursor:
    """It is stored as a dict of these fields, so a change needs a new state version."""

    epoch: int = 0
    passed: int = 0  # samples of the epoch's order
    steps: int = 0
    mark: int | None = None  # of the lengths, and of the seed that shuffles them


class Packed:
    is_sharded = is_own = False
    plans_steps = True

    def __init__(self, settings: Settings, name: str, shard: Shard) -> None:
        self.name, self._settings, self._shard = name, settings, shard
        if settings.max_tokens % (multiple := total_multiple(shard.topology, "zigzag")):
            fitting = max(settings.max_tokens // multiple, 1) * multiple
            raise LayoutError(
                f"This layout pads rows to a multiple of {multiple}, which does not divide max_tokens="
                f"{settings.max_tokens}. Use max_tokens={fitting}."
            )
        check_groups_fit(settings.sizes, settings.max_tokens, length_multiple(shard.topology, "zigzag"))
        self._order = _Order(settings, shard)
        self._mark = mix(settings.sizes.checksum(), self._order.is_shuffled and self._order.seed)
        self._at = Cursor(mark=self._mark)
        self._loader: Loader = None
        self._coming: tuple[Iterator[_Planned], Iterator[object]] | None = None
        self._expected: Turn | None = None

    def load(self, positions: State, own: bool) -> None:
        self.close()
        self._at = Cursor(mark=self._mark)
        if entry := positions.get(self.name):
            entry = {"kind": "loader"} if migration.is_old(entry) else entry
            self._at = Cursor(**source.position_in(entry, self.name, KIND, self._shard))

    def restart(self, epoch: int | None, own: bool) -> None:
        self._at, self._coming = Cursor(self._at.epoch + 1 if epoch is None else epoch, mark=self._mark), None

    def open(self) -> None:
        source.check_same_start(self.name, self._at.epoch, self._at.mark, self._mark)
        set_epoch(self._at.epoch, self._settings.dataset)

    def read(self, turn: Turn) -> tuple[str, PackedStep]:
        at = self._at
        if at.passed >= len(self._settings.sizes):
            self._coming = None
            raise StopIteration
        if turn.is_skipped:
            step, end, self._coming = PackedStep([None]), self._order.end_of(at.epoch, at.passed, turn.step), None
        else:
            if self._coming is None or turn != self._expected:
                self._coming = self._fetch_from_here(turn)
            (plans, rows), self._coming = self._coming, None  # after an error, the step is read anew
            planned = next(plans)
            batches = list(itertools.islice(rows, len(planned.requests)))
            if len(batches) < len(planned.requests):
                raise RuntimeError(f"'{self.name}' raised StopIteration while reading step {turn.step}.")
            step, end = PackedStep(batches, planned.rows, planned.metrics, planned.mark), planned.end
            self._coming, self._expected = (plans, rows), turn._replace(step=turn.step + turn.stride)
        at.passed, at.steps = end, at.steps + 1
        return self.name, step

    def save(self, positions: State) -> None:
        positions[self.name] = source.entry_for(KIND, dict(vars(self._at)), self._shard, own=False)

    def length(self, step: int) -> Length:
        left = self._order.steps_from(self._at.passed, self._at.epoch, step)
        return Length(left, self._at.steps + left, functools.partial(self._order.steps_from, 0))

    def marks(self, reads: int) -> Marks:
        return {
            (self.name, "dataset", "lengths"): self._mark,
            (self.name, "dataset", "ids"): self._settings.fingerprint["of_all"],
        }

    def fingerprints(self, again: bool = False) -> dict[str, Fingerprint]:
        settings = self._settings
        if not again:
            return {self.name: settings.fingerprint}
        return {self.name: sampled_fingerprint(settings.dataset, settings.per_sample, settings.workers["num_workers"])}

    def close(self) -> None:
        self._loader = self._coming = None

    def _fetch_from_here(self, turn: Turn) -> tuple[Iterator[_Planned], Iterator[object]]:
        settings = self._settings
        if settings.workers["num_workers"]:
            source.main_thread_only()
        if self._loader is None:
            like = DataLoader(_Rows(settings), **settings.workers)
            self._loader = on_request(like, like.dataset)
        plans, ahead = itertools.tee(_plans(self._order, settings, self._shard, self._at.epoch, self._at.passed, turn))
        self._loader.sampler.pending = (request for planned in ahead for request in planned.requests)
        return plans, iter(self._loader)


class _Order:
    """Which samples are in a step. It knows nothing of the layout."""

    def __init__(self, settings: Settings, shard: Shard) -> None:
        self._settings, self.is_shuffled = settings, settings.shuffle and not shard.keeps_order
        self.seed = shard.seed if settings.seed is None else settings.seed
        self._epoch: tuple[int, np.ndarray, np.ndarray | None] | None = None

    def of(self, epoch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The samples and, where steps go by tokens, their running total."""
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch, settings = None, self._settings
            order = np.arange(len(settings.sizes), dtype=np.min_scalar_type(len(settings.sizes)))
            if self.is_shuffled:  # NumPy promises that this generator's numbers never change
                np.random.RandomState(mix(self.seed, epoch) % 2**32).shuffle(order)
            totals = None
            if settings.counts_tokens:
                totals = settings.sizes.totals(settings.kept(settings.sizes.lengths))[order].cumsum(dtype=np.int64)
            self._epoch = epoch, order, totals
        return self._epoch[1:]

    def end_of(self, epoch: int, start: int, step: int) -> int:
        size = self._settings.step_size.at(step)
        if not self._settings.counts_tokens or (totals := self.of(epoch)[1]) is None:
            return min(start + size, len(self._settings.sizes))
        return max(int(totals.searchsorted((totals[start - 1] if start else 0) + size, "right")), start + 1)

    def steps_from(self, start: int, epoch: int, step: int) -> int:
        if not self._settings.counts_tokens:
            return self._settings.step_size.steps_for(len(self._settings.sizes) - start, step)
        first = step
        while start < len(self._settings.sizes):
            start, step = self.end_of(epoch, start, step), step + 1
        return step - first


@dataclass(frozen=True)
class _Request:
    seed: int
    pieces: list[Piece]
    is_filler: bool = False


@dataclass(frozen=True)
class _Planned:
    end: int
    rows: list[list[Piece]]
    requests: list[_Request]
    metrics: dict[str, float]
    mark: int


def _plans(order: _Order, settings: Settings, shard: Shard, epoch: int, start: int, turn: Turn) -> Iterator[_Planned]:
    most, step, seed = settings.max_tokens, turn.step, mix(order.seed, epoch, "samples")
    multiple = length_multiple(shard.topology, "zigzag")
    count = (
        turn.accumulates if turn.accumulates > 1 and isinstance(settings.microbatches, str) else settings.microbatches
    )
    if turn.accumulates not in (1, count):
        raise ValueError(f"PackedLoader has microbatches={count} and the Trainer accumulates {turn.accumulates}.")
    while start < len(settings.sizes):
        end = order.end_of(epoch, start, step)
        indices = order.of(epoch)[0][start:end]
        units = [unit for index in indices.tolist() for unit in _units(index, settings)]
        lengths = [_length_of(unit, multiple) for unit in units]
        plan = plan_step(lengths, shard.topology, max_tokens=most, microbatches=count, **settings.cost)
        own_rows = [row for row in plan.ranks[shard.rank] if row or turn.is_filled]
        rows = [[piece for at in row for piece in units[at]] for row in own_rows]
        # The planner has taken the padding inside a group for tokens.
        real_share = sum(piece.stop - piece.start for unit in units for piece in unit) / sum(lengths)
        metrics = {"real_token_share": plan.real_token_share * real_share, "predicted_imbalance": plan.imbalance}
        mark = zlib.crc32(repr((lengths, plan.ranks)).encode())
        yield _Planned(end, rows, [_Request(seed, row or units[0][:1], not row) for row in rows], metrics, mark)
        start, step = end, step + turn.stride


def _units(index: int, settings: Settings) -> list[list[Piece]]:
    """An item as what the planner places: each unit is one piece, or all those of a group."""
    kind, most = settings.sizes.kind(index), settings.max_tokens
    pieces = []
    for member, length in enumerate(settings.sizes.of_item(index)):
        for start in range(0, 1 if settings.truncates else length, most):
            pieces.append(Piece(index, start, min(start + most, length), None if kind is Kind.SAMPLE else member))
    return [pieces] if kind is Kind.GROUP else [[piece] for piece in pieces]


def _length_of(unit: list[Piece], multiple: int) -> int:
    """The planner pads a unit as one sample, so the padding between those of a group is added here."""
    *earlier, last = (piece.stop - piece.start for piece in unit)
    return sum(length + -length % multiple for length in earlier) + last


class _Rows(torch.utils.data.Dataset[samples.Row]):
    def __init__(self, settings: Settings) -> None:
        self.dataset, self._sizes, self._per_sample = settings.dataset, settings.sizes, settings.per_sample

    def __getitem__(self, request: _Request) -> samples.Row:
        indices = dict.fromkeys(piece.sample for piece in request.pieces)
        items = {index: self._item(index, request.seed) for index in indices}
        documents = [
            items[piece.sample].samples[piece.member or 0].part(piece.start, piece.stop) for piece in request.pieces
        ]
        return samples.filler_like(documents[0]) if request.is_filler else samples.joined(documents)

    def _item(self, index: int, seed: int) -> samples.Item:
        with OwnRandomness(mix(seed, index)):
            item = samples.checked_item(self.dataset[index], index, self._per_sample)
        if item.kind is Kind.GROUP and self._sizes.kind(index) is not Kind.GROUP:
            raise BatchError(f"Item {index} is a group, and was not planned as one. In `lengths`, give it a list.")
        found, planned = [len(sample) for sample in item.samples], self._sizes.of_item(index)
        if found != planned:
            raise BatchError(
                f"Sample {index} has {' + '.join(map(str, found))} tokens, and its length was given or found as "
                f"{' + '.join(map(str, planned))}. A sample's length must be the same at every read."
            )
        return item
