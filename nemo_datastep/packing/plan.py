"""`plan_step`: which DP rank and microbatch each sample of a step goes to, and in which order they run."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from nemo_datastep.errors import BatchError, LayoutError
from nemo_datastep.packing import placing, swapping, timing
from nemo_datastep.packing.placing import Pool, Rows
from nemo_datastep.step.layout import length_multiple, total_multiple
from nemo_datastep.topology import Topology

HIDDEN_SIZE = 4096
OVERHEAD = 512
_SPARE_ROOM = 0.01  # of a row, since samples do not fill it to the token
_MANY = 16  # microbatches, from which on a rank can gather too many long samples between two balancings


@dataclass(frozen=True)
class StepPlan:
    """`ranks[dp][microbatch]` are indices into the lengths.

    real_token_share: of the tokens in the rows, those that are no padding.
    imbalance: the slowest rank's predicted time over the mean of all ranks'.
    """

    ranks: tuple[tuple[tuple[int, ...], ...], ...]
    real_token_share: float
    imbalance: float

    def microbatches(self, dp: int = 0) -> list[list[int]]:
        """As many on every rank. Some are empty, and then the last, only if the step has too few samples."""
        return [list(microbatch) for microbatch in self.ranks[dp]]


def plan_step(
    lengths: Sequence[int] | np.ndarray,
    topology: Topology,
    *,
    max_tokens: int,
    microbatches: int | str = "auto",
    hidden_size: int = HIDDEN_SIZE,
    overhead: float = OVERHEAD,
) -> StepPlan:
    """Plan for the time at which the slowest rank's pipeline ends. The same arguments give the same plan.

    max_tokens: the most in a row before the CP cut, with the padding that the layout needs.
    microbatches: on each rank. "fewest" that hold the samples, "auto" for the shortest step, or a number.
    hidden_size, overhead: a sample of n tokens costs n + n² / (12 * hidden_size), and a microbatch `overhead` more.
    """
    given, padded, room = _checked(lengths, topology, max_tokens)
    check_options(microbatches, hidden_size, overhead)
    planner = _Planner(padded, topology, room, 1 / (12 * hidden_size), overhead)
    if isinstance(microbatches, str):
        rows = planner.fastest() if microbatches == "auto" and topology.pp > 1 else planner.fewest()
    else:
        rows = planner.exactly(int(microbatches))
    times = planner.even_out(rows)
    _fill_empty_rows(rows)
    order = np.argsort(padded, kind="stable")
    sizes, starts = np.unique(padded[order], return_index=True)
    waiting = {
        size: iter(same.tolist()) for size, same in zip(sizes.tolist(), np.split(order, starts[1:]), strict=True)
    }
    ranks = tuple(tuple(tuple(sorted([next(waiting[size]) for size in row])) for row in own) for own in rows)
    multiple = total_multiple(topology, "zigzag")
    slots = sum(-(-sum(row) // multiple) * multiple for own in rows for row in own)
    return StepPlan(ranks, int(given.sum()) / slots, float(times.max() / times.mean()))


def check_options(microbatches: object, hidden_size: int, overhead: float) -> None:
    if not hidden_size > 0 <= overhead:
        raise ValueError(f"hidden_size must be above 0 and overhead not below, not {hidden_size} and {overhead}.")
    is_number = isinstance(microbatches, Integral) and not isinstance(microbatches, bool) and int(microbatches) > 0
    if not is_number and microbatches not in ("auto", "fewest"):
        raise ValueError(f'microbatches must be "auto", "fewest" or a whole number from 1, not {microbatches!r}.')


def _checked(
    lengths: Sequence[int] | np.ndarray, topology: Topology, max_tokens: int
) -> tuple[np.ndarray, np.ndarray, int]:
    given = np.asarray(lengths)
    if given.ndim != 1 or not len(given) or given.dtype.kind not in "iu" or given.min() < 1:
        raise BatchError(f"A step needs one or more lengths, each a whole number from 1, not {given!r}.")
    padded = given.astype(np.int64) + -given.astype(np.int64) % length_multiple(topology, "zigzag")
    room = max_tokens - max_tokens % total_multiple(topology, "zigzag")
    if padded[longest := int(padded.argmax())] > room:
        raise BatchError(
            f"Sample {longest} has {given[longest]} tokens, {padded[longest]} with this layout's padding, and a row "
            f"of max_tokens={max_tokens} holds {room}."
        )
    return given, padded, room


class _Planner:
    def __init__(self, lengths: np.ndarray, size: Topology, room: int, squared: float, overhead: float) -> None:
        self._lengths, self._size, self._room, self._squared, self._overhead = lengths, size, room, squared, overhead
        self._costs = np.sort(lengths + lengths.astype(float) ** 2 * squared)
        self._long = self._costs[-min(size.dp, len(lengths))]  # every rank has a sample that costs this
        self._rows_needed = int(lengths.sum()) / room
        self._group = size.pp if size.vp > 1 else 1  # interleaving runs whole groups

    def fewest(self) -> Rows:
        least = self._count_for(math.ceil(self._rows_needed))
        if rows := self._filled(least):
            return rows
        full = placing.first_fit(self._pool(), self._room)
        count = self._count_for(len(full))
        return (count > least and self._filled(count)) or self._spread(full, count)

    def exactly(self, count: int) -> Rows:
        if count % self._group:
            raise LayoutError(f"With vp={self._size.vp}, microbatches must be a multiple of pp, not {count}.")
        if count * self._size.dp >= self._rows_needed and (rows := self._filled(count)):
            return rows
        full = placing.first_fit(self._pool(), self._room)
        if len(full) > count * self._size.dp:
            raise BatchError(
                f"No way was found to fit the step's {len(self._lengths)} samples into {count} microbatch(es) of "
                f"{self._room} tokens on each DP rank; {self._count_for(len(full))} would do. Use "
                'microbatches="auto", or more tokens a row.'
            )
        return self._spread(full, count)

    def fastest(self) -> Rows:
        """More microbatches shorten the bubble, until the overhead outgrows it or they are smaller than a sample."""
        size, per_rank = self._size, self._costs.sum() / self._size.dp
        balanced = math.sqrt(per_rank * (size.pp - 1) / size.vp / max(self._overhead, 1))
        likely = min(balanced, 1.5 * per_rank / self._long)
        least, most = self._count_for(math.ceil(self._rows_needed)), self._count_for(len(self._lengths))
        near = {self._count_for(round(likely * factor) * size.dp) for factor in (0.7, 0.85, 1, 1.2)}
        counts = sorted({min(max(count, least), most) for count in (least + self._group * (least < _MANY), *near)})
        return self._filled(min(counts, key=lambda count: self._profile(count)[1])) or self.fewest()

    def even_out(self, rows: Rows) -> np.ndarray:
        return swapping.even_out(rows, self._room, self._squared, self._overhead, self._bounds(len(rows[0])))

    def _count_for(self, rows: int) -> int:
        return -(-rows // (self._size.dp * self._group)) * self._group

    def _pool(self) -> Pool:
        return Pool(self._lengths, self._squared)

    def _bounds(self, count: int) -> np.ndarray:
        return timing.bounds(count, self._size.pp, self._size.vp)

    def _profile(self, count: int) -> tuple[np.ndarray, float]:
        """The quickest that leaves room for the tokens and for the long samples, and its estimated time."""
        known, slots = timing.profiles(count, self._size.pp, self._size.vp), count * self._size.dp
        largest = np.maximum((self._costs.sum() / slots + self._overhead) / known.fill, self._long + self._overhead)
        fits = known.fill >= min(self._rows_needed / slots + _SPARE_ROOM, 1)
        best = int(np.where(fits, largest * known.time, np.inf).argmin())
        return known.sizes[best], float(largest[best] * known.time[best])

    def _filled(self, count: int) -> Rows | None:
        bounds, profile = self._bounds(count), self._profile(count)[0]
        rows = placing.Filling(self._pool(), self._size.dp, self._room, self._overhead, bounds, profile).run()
        if rows is None or count < _MANY:
            return rows
        return min(rows, self._spread([row for own in rows for row in own], count), key=self._time)

    def _time(self, rows: Rows) -> float:
        costs = np.array([[placing.cost_of(row, self._squared) for row in own] for own in rows]) + self._overhead
        return float((costs @ self._bounds(len(rows[0])).T).max())

    def _spread(self, full: list[list[int]], count: int) -> Rows:
        return placing.spread(full, self._squared, self._size.dp, self._profile(count)[0])


def _fill_empty_rows(rows: Rows) -> None:
    """A filler would cost more than the shortest sample that another row can spare."""
    empty = [row for place in zip(*rows, strict=True) for row in place if not row]
    spare = [(min(row), at, row) for at, row in enumerate(row for own in rows for row in own) if empty and len(row) > 1]
    heapq.heapify(spare)
    for row in empty:
        if spare:
            length, at, giver = heapq.heappop(spare)
            giver.remove(length)
            row.append(length)
            if len(giver) > 1:
                heapq.heappush(spare, (min(giver), at, giver))
    for own in rows if empty else ():
        own.sort(key=lambda row: not row)
