"""How long a rank takes for its microbatches, as a set of linear bounds, and the sizes that make that short.

A microbatch takes 1/PP of its cost on each stage: a third forward, two thirds backward. Under 1F1B a long chain
of work runs along the first stage, goes down with the forward pass of some microbatch a, along the last stage, up with
the backward pass of some b >= a, and along the first stage to the end. Each pair (a, b) is one bound.
Chains that go down and up several times are left out: they are longer only where sizes jump about.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

_PLACES = 16  # at most so many are tried for a and b


@functools.lru_cache(maxsize=256)
def bounds(count: int, pp: int, vp: int) -> np.ndarray:
    """[bounds, count]. A rank's time is the largest entry of this times its microbatches' costs."""
    if pp == 1:
        return np.ones((1, count))
    ends = np.geomspace(1, count / 2, _PLACES // 2).astype(int) if count > _PLACES else np.arange(1, count + 1)
    places, at = np.unique([ends - 1, count - ends]), np.arange(count)
    if vp > 1:  # interleaving shortens the bubble, and any large microbatch causes one
        return (1 + (pp - 1) / vp * (at == places[:, None])) / pp
    a, b = (places[pair][:, None] for pair in np.triu_indices(len(places)))
    down = (pp - 1) / 3 * (at == a) - 2 / 3 * ((a - pp < at) & (at < a))
    up = 2 * (pp - 1) / 3 * (at == b) - 1 / 3 * ((b < at) & (at < b + pp))
    return (1 + down + up) / pp


class Profiles(NamedTuple):
    """Relative sizes of a rank's microbatches, with 1 as the largest: each row's `fill` is its mean."""

    sizes: np.ndarray
    fill: np.ndarray
    time: np.ndarray


@functools.lru_cache(maxsize=256)
def profiles(count: int, pp: int, vp: int) -> Profiles:
    """Small microbatches at both ends shorten the bubble, as long as none grows faster than its neighbours hide."""
    sizes = np.ones((1, count))
    if pp > 1 and vp == 1:
        first, last = np.linspace(0.15, 1, 12)[:, None, None], np.linspace(0.4, 1, 13)[None, :, None]
        rising = np.minimum(first * _growth(count, pp, 2.0), last * _growth(count, pp, 0.5)[::-1])
        sizes = np.minimum(rising, 1).reshape(-1, count)
        sizes /= sizes.max(axis=1, keepdims=True)
    return Profiles(sizes, sizes.mean(axis=1), (sizes @ bounds(count, pp, vp).T).max(axis=1))


def _growth(count: int, pp: int, hidden: float) -> np.ndarray:
    """Each is as large as the first, and `hidden` times the mean of the PP - 1 before it."""
    sizes = [1.0]
    while len(sizes) < count:
        sizes.append(min(1 + hidden * sum(sizes[1 - pp :]) / (pp - 1), 1e3))
    return np.array(sizes)
