"""Fill every rank's microbatches with samples."""

from __future__ import annotations

import bisect
import heapq
import math
import operator

import numpy as np

Rows = list[list[list[int]]]  # by rank and microbatch, the lengths of the samples

_OVERFILL = 0.03  # of the mean row: a sample that passes its row's goal by more is a long one
_LONG_ONES, _WORK_FOR_LONG_ONES = 24, 600_000


class Pool:
    """The samples that have no place yet, by their padded length. A sample costs `length + length² * squared`."""

    def __init__(self, lengths: np.ndarray, squared: float) -> None:
        sizes, counts = np.unique(lengths, return_counts=True)
        self.sizes: list[int] = sizes.tolist()
        self._counts: list[int] = counts.tolist()
        self.squared, self.tokens = squared, int(lengths.sum())
        self.cost = float(self.tokens + squared * (sizes.astype(float) ** 2 @ counts))

    def cost_of(self, length: int) -> float:
        return length + length * length * self.squared

    def take(self, room: int) -> int:
        """The length of the longest sample that fits, or 0."""
        if (at := bisect.bisect_right(self.sizes, room) - 1) < 0:
            return 0
        length = self.sizes[at]
        self._counts[at] -= 1
        if not self._counts[at]:
            del self.sizes[at], self._counts[at]
        self.tokens -= length
        self.cost -= length + length * length * self.squared
        return length


def cost_of(row: list[int], squared: float) -> float:
    return sum(row) + squared * sum(map(operator.mul, row, row))


def first_fit(pool: Pool, max_tokens: int) -> list[list[int]]:
    """The rows of first-fit decreasing."""
    rows: list[list[int]] = []
    while pool.sizes:
        row, room = [], max_tokens
        while length := pool.take(room):
            row.append(length)
            room -= length
        rows.append(row)
    return rows


def spread(rows: list[list[int]], squared: float, dp: int, profile: np.ndarray) -> Rows:
    """Give finished rows to the ranks, the dearest first, each to the place that the profile makes largest."""
    places = np.argsort(-profile, kind="stable").tolist()
    placed: Rows = [[[] for _ in places] for _ in range(dp)]
    ranks = [(0.0, rank, 0) for rank in range(dp)]
    for cost, row in sorted(((cost_of(row, squared), row) for row in rows), reverse=True):
        load, rank, count = heapq.heappop(ranks)
        placed[rank][places[count]] = row
        if count + 1 < len(places):
            heapq.heappush(ranks, (load + cost, rank, count + 1))
    return placed


class Filling:
    """Longest first, each sample goes to the row that lacks the most of the cost that it should have.

    What the rows should have is worked out again from time to time, so that all ranks end together.
    """

    def __init__(
        self, pool: Pool, dp: int, max_tokens: int, overhead: float, bounds: np.ndarray, profile: np.ndarray
    ) -> None:
        self._pool, self._bounds, self._profile, self._shape = pool, bounds, profile, (dp, len(profile))
        self._rows: list[list[int]] = [[] for _ in range(dp * len(profile))]
        self._rooms, self._costs = [max_tokens] * len(self._rows), [float(overhead)] * len(self._rows)
        self._mean = pool.cost / len(self._rows)
        self._goals = np.tile(np.maximum(profile * (self._mean + overhead) / profile.mean(), overhead), (dp, 1))
        # Equal rows are served place by place, to and fro over the ranks, so that no rank gets all the long samples.
        ranks, places = np.indices(self._shape)
        self._in_turn = 1e-6 * (places + np.where(places % 2, dp - 1 - ranks, ranks) / dp)
        self._careful = min(_LONG_ONES, _WORK_FOR_LONG_ONES // (dp * bounds.size))

    def run(self) -> Rows | None:
        """`None` if a sample is left that no row has room for."""
        pool, rooms, costs, count = self._pool, self._rooms, self._costs, self._shape[1]
        while pool.sizes:
            lacking = self._lacking()
            heap = list(zip((self._in_turn - lacking).ravel().tolist(), range(len(rooms)), strict=True))
            heapq.heapify(heap)
            until = min(pool.cost / 2, pool.cost - 0.001 * self._mean)
            while pool.sizes and pool.cost > until:
                if not heap:
                    return None
                lack, at = heapq.heappop(heap)
                if self._careful and pool.cost_of(pool.sizes[-1]) + lack > _OVERFILL * self._mean:
                    at, until, self._careful = self._place_for_a_long_one(), math.inf, self._careful - 1
                if length := pool.take(rooms[at]):
                    self._rows[at].append(length)
                    cost = length + length * length * pool.squared
                    rooms[at], costs[at] = rooms[at] - length, costs[at] + cost
                    heapq.heappush(heap, (lack + cost, at))
        return [self._rows[start : start + count] for start in range(0, len(rooms), count)]

    def _state(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row, as costs: what it holds, what it has room for, and what it lacks."""
        costs, pool = np.reshape(self._costs, self._shape), self._pool
        rooms = np.reshape(self._rooms, self._shape)
        rooms = np.where(rooms >= pool.sizes[0], rooms * (pool.cost / pool.tokens), 0)
        least = 0.02 * pool.cost / costs.size * self._profile  # so that a rank whose rows are full can still catch up
        return costs, rooms, np.minimum(np.maximum(self._goals - costs, least), rooms)

    def _lacking(self) -> np.ndarray:
        costs, rooms, lacking = self._state()
        scales, self._end = _scales(costs @ self._bounds.T, lacking @ self._bounds.T, lacking.sum(1), self._pool.cost)
        self._goals = costs + (lacking := np.minimum(lacking * scales[:, None], rooms))
        return lacking

    def _place_for_a_long_one(self) -> int:
        """It overfills any row. So choose the one that takes the least from what its rank could still hold."""
        length, bounds = self._pool.sizes[-1], self._bounds
        costs, _, lacking = self._state()
        times, slopes, shares = costs @ bounds.T, lacking @ bounds.T, lacking.sum(axis=1)
        after = times[:, :, None] + self._pool.cost_of(length) * bounds
        ends = np.where(np.reshape(self._rooms, self._shape) >= length, after.max(axis=1), np.inf)
        if not np.isfinite(end := max(self._end, times.max(), ends.min())):
            return 0
        scales = ((end - after) / np.maximum(slopes[:, :, None] - lacking[:, None] * bounds, 1e-9)).min(axis=1)
        before = ((end - times) / np.maximum(slopes, 1e-9)).min(axis=1) * shares
        gains = scales * (shares[:, None] - lacking) - before[:, None] - 1e-3 * ends
        return int(np.where(ends <= end, gains, -np.inf).argmax())


def _scales(times: np.ndarray, slopes: np.ndarray, shares: np.ndarray, cost: float) -> tuple[np.ndarray, float]:
    """What each rank's lack must be multiplied by for them to hold `cost` and end at one time, and that time."""
    slopes, ranks = np.maximum(slopes, 1e-9), np.arange(len(times))
    end = float((times + slopes * cost / max(shares.sum(), 1e-9)).max())
    for _ in range(5):  # Newton's method
        limits = (end - times) / slopes
        tightest = limits.argmin(axis=1)
        scales = np.maximum(limits[ranks, tightest], 0)
        if abs(excess := scales @ shares - cost) <= 1e-3 * cost:
            break
        end -= excess / max(((scales > 0) / slopes[ranks, tightest]) @ shares, 1e-9)
    return scales, end
