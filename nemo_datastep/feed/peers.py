"""Small agreements between all ranks, made on the host so that they never wait for a GPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from nemo_datastep import errors

_SHARED_ERRORS = (errors.BatchError, errors.DataExhausted, errors.LayoutError, errors.ResumeError)


class Peers:
    """All ranks of the world, over `group`, which must be gloo. Every rank must make the same calls."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self._alone = group is None or group.size() == 1

    def largest(self, *numbers: int) -> list[int]:
        if self._alone:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def gather(self, value: Any) -> list[Any]:
        if self._alone:
            return [value]
        values = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values

    def gather_on_first(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        if self._alone:
            return [value]
        values = [None] * self._group.size() if self._group.rank() == 0 else None
        dist.gather_object(value, values, 0, self._group)
        return values or []

    def agree(self, error: Exception | None, *numbers: int) -> list[int]:
        """The largest of each number. If any rank has an error, every rank raises instead."""
        failed, *largest = self.largest(error is not None, *numbers)
        if not failed:
            return largest
        kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
        text = str(error) if kind is not RuntimeError else f"{type(error).__name__}: {error}"
        reports = self.gather(None if error is None else (kind, text))
        if error is None:
            rank, (kind, text) = next((rank, report) for rank, report in enumerate(reports) if report)
            error = kind(f"Rank {rank} failed: {text}")
        raise on_every_rank(error)


def on_every_rank(error: Exception) -> Exception:
    """Mark an error that all ranks raise together, so that none of them has to be stopped."""
    vars(error)["raised_on_every_rank"] = True
    return error
