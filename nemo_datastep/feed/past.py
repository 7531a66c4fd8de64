"""How far a loader without state was read in past epochs.

One that shuffles in place, or draws from a generator of its own, builds on them. So a resume must read them again.
"""

from __future__ import annotations

from collections.abc import Iterator

Past = list[list[int]]  # [first epoch, epoch after the last, reads in each]; it stays small while epochs are alike


def extended(past: Past, epoch: int, reads: int, next_epoch: int) -> Past:
    if next_epoch <= epoch:  # an evaluation begins at 0 every time
        return []
    if reads and past and past[-1][1:] == [epoch, reads]:
        return [*past[:-1], [past[-1][0], epoch + 1, reads]]
    return [*past, [epoch, epoch + 1 if reads else next_epoch, reads]]  # data that begins anew may do so in any epoch


def reads_before(past: Past, epoch: int) -> Iterator[tuple[int, int]]:
    """Each earlier epoch that was read, and how far. One without a record is only begun, when most loaders shuffle."""
    for earlier in range(epoch):
        if reads := next((reads for start, stop, reads in past if start <= earlier < stop), 1):
            yield earlier, reads
