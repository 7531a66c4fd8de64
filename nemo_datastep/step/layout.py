"""Which tokens a context-parallel rank owns. The whole cut can be read here."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nemo_datastep.topology import Topology

SPLITS = ("zigzag", "contiguous")


def length_multiple(topology: Topology, split: str) -> int:
    chunks = 2 * topology.cp if split == "zigzag" and topology.cp > 1 else topology.cp
    return math.lcm(chunks, topology.cp * topology.tp if topology.sequence_parallel else 1)


def total_multiple(topology: Topology, split: str) -> int:
    """What a whole row must be a multiple of, so that each rank's tokens also suit its matrix kernels."""
    ranks = topology.cp * topology.tp if topology.sequence_parallel else topology.cp
    return math.lcm(length_multiple(topology, split), topology.token_multiple * ranks)


def owned_chunks(split: str, cp_size: int, cp_rank: int) -> tuple[int, slice]:
    """How many equal chunks a document is cut into, and the ones that this rank takes."""
    if split == "contiguous" or cp_size == 1:
        return cp_size, slice(cp_rank, cp_rank + 1)
    # One early and one late chunk, so that causal attention costs every rank the same.
    late = 2 * cp_size - 1 - cp_rank
    return 2 * cp_size, slice(cp_rank, late + 1, late - cp_rank)


@dataclass(eq=False)
class Layout:
    """A sequence as documents laid end to end, before and after padding.

    A dense row is one document. Packed rows are joined, and `merged_rows` says how many there were.
    """

    split: str
    cp_size: int
    lengths: np.ndarray
    padded: np.ndarray
    packed: bool = False
    merged_rows: int = 1

    def __post_init__(self) -> None:
        self.is_padded = self.padded is not self.lengths and not np.array_equal(self.padded, self.lengths)

    @classmethod
    def of(cls, lengths: np.ndarray, topology: Topology, split: str, *, packed: bool = False, rows: int = 1) -> Layout:
        multiple, padded = length_multiple(topology, split), lengths
        if split == "zigzag" and np.count_nonzero(lengths % multiple):
            padded = lengths + -lengths % multiple
        # A contiguous cut ignores documents, so there only the whole must divide.
        if split != "zigzag" or topology.token_multiple > 1:
            padded = padded.copy()
            padded[-1] += -padded.sum() % total_multiple(topology, split)
        return cls(split, topology.cp, lengths, padded, packed, rows if packed else 1)

    def owned(self, cp_rank: int) -> tuple[np.ndarray, np.ndarray | None]:
        """For each of the rank's slots, the token it comes from and how far past that token it is.

        Padding comes from the last token of its document. The second array is `None` without padding.
        """
        lengths, padded = self.lengths, self.padded
        if self.split == "contiguous":
            lengths, padded = lengths.sum(keepdims=True), padded.sum(keepdims=True)
        count, mine = owned_chunks(self.split, self.cp_size, cp_rank)
        chunk_ends = np.arange(mine.start + 1, mine.stop + 1, mine.step)
        chunk_lengths = padded // count
        ends = lengths.cumsum()
        run_lengths = chunk_lengths.repeat(len(chunk_ends))
        run_ends = ((ends - lengths)[:, None] + chunk_lengths[:, None] * chunk_ends).ravel()
        # Each slot's token lies as far from it as the end of its run does from the run's last slot.
        index = (run_ends - run_lengths.cumsum()).repeat(run_lengths)
        index += np.arange(len(index))
        if not self.is_padded:
            return index, None
        source = np.minimum(index, (ends - 1).repeat(chunk_lengths * len(chunk_ends)))
        return source, index - source

    def input_order(self) -> np.ndarray:
        """Where each token of the input lies in the ranks' pieces, joined in rank order."""
        order = np.empty(self.lengths.sum(), dtype=np.int64)
        for cp_rank in range(self.cp_size):
            source, beyond = self.owned(cp_rank)
            real = np.arange(len(source)) if beyond is None else np.flatnonzero(beyond == 0)
            order[source[real]] = cp_rank * len(source) + real
        return order
