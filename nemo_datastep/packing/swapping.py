"""Improve a plan by swapping what the slowest rank holds for something cheaper."""

from __future__ import annotations

import itertools

import numpy as np

from nemo_datastep.packing.placing import Rows

_SWAPS, _TRIED_FROM, _TRIED_WITH = 12, 24, 256


def even_out(rows: Rows, max_tokens: int, squared: float, overhead: float, bounds: np.ndarray) -> np.ndarray:
    """Whole rows first, which need no room, and then samples. Returns the ranks' times."""
    flat = [row for own in rows for row in own]
    lengths = np.fromiter(itertools.chain(*flat), float)
    costs, each_row = lengths + lengths**2 * squared, np.arange(len(flat))
    at = each_row.repeat([len(row) for row in flat])
    places, nothing = each_row.copy(), np.zeros(len(flat))
    _swap(np.bincount(at, lengths, len(flat)), np.bincount(at, costs, len(flat)), places, max_tokens, overhead, bounds)
    # A sample of length 0 in every row makes a move one more swap.
    at = np.concatenate([places[at], each_row])
    times = _swap(
        np.concatenate([lengths, nothing]), np.concatenate([costs, nothing]), at, max_tokens, overhead, bounds
    )
    for row in flat:
        row.clear()
    for place, length in zip(at[: len(lengths)].tolist(), lengths.astype(int).tolist(), strict=True):
        flat[place].append(length)
    return times


def _swap(
    lengths: np.ndarray, costs: np.ndarray, at: np.ndarray, max_tokens: int, overhead: float, bounds: np.ndarray
) -> np.ndarray:
    """`at` is the row of each piece, counted through all ranks. It is changed for as long as that helps."""
    count, dearest_first = bounds.shape[1], np.argsort(-costs, kind="stable")
    for turn in itertools.count():
        times = (np.bincount(at, costs) + overhead).reshape(-1, count) @ bounds.T
        ends = times.max(axis=1)
        slowest, end = int(ends.argmax()), ends.max()
        if turn == _SWAPS or end < 1.0005 * ends.mean():
            break
        is_mine = at[dearest_first] // count == slowest
        mine = _some(dearest_first[is_mine], _TRIED_FROM, turn)[:, None]
        others = _some(dearest_first[~is_mine], _TRIED_WITH, turn)
        # The other rank's time is convex in what it is given, so this straight line never falls short of it.
        may_take = ((end - times)[:, :, None] / np.maximum(bounds, 1e-9)).min(axis=1).ravel()[at[others]]
        given, slack = costs[mine] - costs[others], end - ends[at[others] // count]
        saved = given * bounds[times[slowest].argmax(), at[mine] % count]
        gains = np.minimum(saved, slack - given * (slack / np.maximum(may_take, 1e-9)))
        rooms, longer = max_tokens - np.bincount(at, lengths), lengths[mine] - lengths[others]
        gains[(longer > rooms[at[others]]) | (-longer > rooms[at[mine]])] = 0
        i, k = np.unravel_index(gains.argmax(), gains.shape)
        if gains[i, k] < 1e-4 * end:
            break
        at[mine[i, 0]], at[others[k]] = at[others[k]], at[mine[i, 0]]
    return ends


def _some(dearest_first: np.ndarray, most: int, turn: int) -> np.ndarray:
    """The dearest, and an even choice of the rest that changes with each turn."""
    stride = max(2 * len(dearest_first) // most, 1)
    return np.concatenate([dearest_first[: most // 2], dearest_first[most // 2 + turn % stride :: stride]])
