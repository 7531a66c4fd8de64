"""The items of a `PackedLoader`'s dataset: a sample, a group of samples, or the samples of one chat."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

import numpy as np

T = TypeVar("T", covariant=True)


class ChatSamples(tuple[T, ...]):
    """The samples of one chat. `PackedLoader` keeps them in one step and counts them as one, in whatever rows."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"ChatSamples({list(self)!r})"


class Kind(IntEnum):
    """Caches and fingerprints hold these numbers."""

    SAMPLE = 0
    GROUP = 1  # Its samples stay in one row, adjacent and in order.
    CHAT = 2


def members_of(item: object) -> tuple[Kind, Sequence[object]]:
    """Whatever is no list of samples counts as a sample here, and is checked as one later."""
    if not isinstance(item, (list, tuple)) or not item or not isinstance(item[0], (Mapping, ChatSamples)):
        return Kind.SAMPLE, [item]
    if not isinstance(item, ChatSamples):
        return Kind.GROUP, [one[0] if isinstance(one, ChatSamples) and len(one) == 1 else one for one in item]
    return Kind.CHAT if len(item) > 1 else Kind.SAMPLE, item


@dataclass(frozen=True, eq=False)
class Sizes:
    """The number of tokens in every sample, item after item.

    kinds, starts: each item's `Kind`, and where its samples start in `lengths`. `starts` has the end of the last one
        too. Both are `None` where all items are samples, since a dataset may have billions.
    """

    lengths: np.ndarray
    kinds: np.ndarray | None = None
    starts: np.ndarray | None = None

    @classmethod
    def of(cls, lengths: object, counts: object, kinds: object) -> Sizes:
        """`counts` has the number of samples in each item."""
        of_samples, of_items = np.array(lengths, dtype=np.int32), np.array(kinds, dtype=np.int8)
        if not of_items.any():
            return cls(of_samples)
        return cls(of_samples, of_items, np.append(0, np.cumsum(np.asarray(counts), dtype=np.int64)))

    def __len__(self) -> int:
        return len(self.lengths if self.kinds is None else self.kinds)

    def kind(self, item: int) -> Kind:
        return Kind.SAMPLE if self.kinds is None else Kind(int(self.kinds[item]))

    def of_item(self, item: int) -> list[int]:
        if self.starts is None:
            return [int(self.lengths[item])]
        return self.lengths[self.starts[item] : self.starts[item + 1]].tolist()

    def totals(self, of_samples: np.ndarray) -> np.ndarray:
        """For each item, the sum of a number that each sample has."""
        return of_samples if self.starts is None else np.add.reduceat(of_samples, self.starts[:-1], dtype=np.int64)

    def items_of(self, samples: np.ndarray) -> np.ndarray:
        """From places in `lengths`."""
        return samples if self.starts is None else self.starts.searchsorted(samples, "right") - 1

    def checksum(self) -> int:
        """Stored states hold it, so it must not change."""
        crc = 0
        for numbers in (self.lengths, self.kinds, self.starts):
            crc = crc if numbers is None else zlib.crc32(numbers.data, crc)
        return crc


class Premeasured(ABC):
    """A dataset that knows what `PackedLoader` would otherwise read all of it for."""

    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def checksums(self) -> np.ndarray:
        """For each item, as `checksum_of_item` gives it."""


# Stored states hold these checksums, so they must not change.


def checksum_of_tokens(ids: np.ndarray, labels: np.ndarray | None) -> int:
    crc = zlib.crc32(ids.astype(np.int64, copy=False).tobytes())
    return crc if labels is None else zlib.crc32(labels.astype(np.int64, copy=False).tobytes(), crc)


def checksum_of_item(kind: Kind, of_samples: Sequence[int]) -> int:
    return of_samples[0] if kind is Kind.SAMPLE else checksum_of_all([kind, *of_samples])


def checksum_of_all(checksums: Sequence[int] | np.ndarray) -> int:
    return zlib.crc32(np.array(checksums, dtype="<u4").data)
