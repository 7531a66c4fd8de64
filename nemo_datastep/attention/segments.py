"""Which keys each run of a rank's queries sees. It is worked out on the host, once for a microbatch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step.documents import cumulative
from nemo_datastep.step.host import to_device
from nemo_datastep.step.layout import Layout, owned_chunks

# How many keys a query sees before and after its own. -1 is all of them, so (-1, 0) is causal attention.
Window = tuple[int, int]
CAUSAL, FULL = (-1, 0), (-1, -1)

_WINDOWED_QUERIES = 512  # at least, in one segment


class Documents(NamedTuple):
    """Each document's slots before the zigzag cut, and the first and the end of its tokens among them.

    Rows that are not packed are one document each.
    """

    slots: tuple[int, ...]
    starts: tuple[int, ...]
    stops: tuple[int, ...]

    @classmethod
    def unpadded(cls, slots: tuple[int, ...]) -> Documents:
        return cls(slots, (0,) * len(slots), slots)


class Run(NamedTuple):
    """`count` segments in a row that have one shape. The first query of each has the place of its key `offset`."""

    count: int  # type: ignore[assignment]
    queries: int
    keys: int
    offset: int


@dataclass(frozen=True, eq=False)
class Segments:
    """The rank's queries are the segments' in order. `key_index` lists their keys among all ranks', unless they are."""

    window: Window
    runs: tuple[Run, ...]
    key_index: Tensor | None
    cu_queries: Tensor
    cu_keys: Tensor

    @property
    def suits_flash_attention(self) -> bool:
        """It takes a segment's last query to have the place of its last key."""
        return self.window == FULL or all(run.offset + run.queries == run.keys for run in self.runs)


@functools.lru_cache(maxsize=128)  # every layer asks, also when it is recomputed after other microbatches have run
def plan_segments(documents: Documents, window: Window, cp_size: int, cp_rank: int, device: torch.device) -> Segments:
    slots = np.array(documents.slots)
    if cp_size > 1 and (slots % (2 * cp_size)).any():
        raise BatchError(f"Under cp={cp_size}, each document's slots must be a multiple of {2 * cp_size}, not {slots}.")
    firsts = cumulative(slots).tolist()
    spans = np.array(
        [
            [first + place for place in span]
            for first, length, start, stop in zip(
                firsts, documents.slots, documents.starts, documents.stops, strict=False
            )
            for span in _spans(length, start, stop, window, cp_size, cp_rank)
        ]
    )
    queries, keys, offsets = spans[:, 1] - spans[:, 0], spans[:, 3] - spans[:, 2], spans[:, 0] - spans[:, 2]
    shapes = itertools.groupby(zip(queries.tolist(), keys.tolist(), offsets.tolist(), strict=True))
    index = np.arange(keys.sum()) + (spans[:, 2] - cumulative(keys)[:-1]).repeat(keys)
    if cp_size > 1:
        index = Layout("zigzag", cp_size, slots, slots).input_order()[index]
    with torch.inference_mode(False):  # a training step may find these in the cache
        return Segments(
            window,
            tuple(Run(len(list(alike)), *shape) for shape, alike in shapes),
            None if np.array_equal(index, np.arange(firsts[-1])) else to_device(index, device),
            *(to_device(cumulative(lengths).astype(np.int32), device) for lengths in (queries, keys)),
        )


def _spans(
    slots: int, start: int, stop: int, window: Window, cp_size: int, cp_rank: int
) -> Iterator[tuple[int, int, int, int]]:
    """The first and the end of each segment's queries and keys in one document. Padding sees only padding."""
    (before, after), (count, mine) = window, owned_chunks("zigzag", cp_size, cp_rank)
    owned = [(n * slots // count, (n + 1) * slots // count) for n in range(count)[mine]]
    stop = slots if after == 0 else stop  # no token sees the padding that follows it anyway
    step = slots if before < 0 else max(before, _WINDOWED_QUERIES)
    for (low, high), (first, end) in itertools.product(owned, ((0, start), (start, stop), (stop, slots))):
        is_padding, low, high = (first, end) != (start, stop), max(low, first), min(high, end)
        for begin in range(low, high, step or 1):
            close = min(begin + step, high)
            seen = (first if before < 0 else max(first, begin - before), end if after < 0 else min(end, close + after))
            yield begin, close, *((begin, close) if is_padding else seen)
