"""Copy a rank's share out of one tensor.

Host tensors go through NumPy, whose calls cost a fraction of torch's. The same indexing serves both.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.step.layout import owned_chunks


def _as_array(tensor: Tensor) -> np.ndarray | None:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # on a device, in a graph, or of a dtype that NumPy lacks
        return None


class ChunkCut:
    """Whole chunks of a dense, unpadded tensor: one strided copy."""

    def __init__(self, shape: tuple[int, ...], dim: int, split: str, cp_size: int, cp_rank: int) -> None:
        count, mine = owned_chunks(split, cp_size, cp_rank)
        before, after = shape[:dim], shape[dim + 1 :]
        self.shape = (*before, shape[dim] // cp_size, *after)
        self.dim = dim
        self.runs = math.prod(before) * (count // cp_size)
        self._chunked = (*before, count, shape[dim] // count, *after)
        self._mine = (*[slice(None)] * dim, mine)

    def view(self, source: Any) -> Any:
        """The chunks without a copy, on two axes: which chunk, and where in it."""
        return source.reshape(self._chunked)[self._mine]

    def copy(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            try:  # with no further call, since this is most of the step's time
                return torch.from_numpy(tensor.numpy().reshape(self._chunked)[self._mine].copy().reshape(self.shape))
            except (TypeError, RuntimeError):
                return self.view(tensor).clone(memory_format=torch.contiguous_format).view(self.shape)
        array = _as_array(tensor)
        chunks = self.view(tensor if array is None else array)
        (out if array is None else out.numpy()).reshape(chunks.shape)[...] = chunks
        return out


class TokenCut:
    """Single tokens, as `Layout.owned` lists them: for packed rows and for padding.

    `fill=None` keeps counting up into the padding. With `merged_rows`, the axis before `dim` holds
    rows (or one row for all), which are joined first.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dim: int,
        owned: tuple[np.ndarray, np.ndarray | None],
        fill: float | None,
        merged_rows: int = 1,
    ) -> None:
        self._rows = self._joined = None
        if merged_rows > 1:
            before, after = shape[: max(dim - 1, 0)], shape[dim + 1 :]
            self._rows = (*before, merged_rows, shape[dim], *after)
            shape = self._joined = (*before, 1, merged_rows * shape[dim], *after)
            dim = len(before) + 1
        self._source, self._beyond = owned
        self._dim, self._fill = dim, fill
        self.shape = (*shape[:dim], len(self._source), *shape[dim + 1 :])

    def copy(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        if self._rows and self._joined:
            tensor = tensor.expand(self._rows).reshape(self._joined)
        array = _as_array(tensor)

        def alike(values: np.ndarray) -> Any:
            if array is None:
                return torch.from_numpy(values).to(tensor.device, non_blocking=True)
            return values

        piece: Any
        if array is None:
            piece = tensor.index_select(self._dim, alike(self._source))
        else:
            piece = array.take(self._source, self._dim)
        if self._beyond is not None:
            slots = np.flatnonzero(self._beyond != 0)  # NumPy finds booleans far faster than integers
            padding = (*[slice(None)] * self._dim, alike(slots))
            if self._fill is None:
                counts = self._beyond[slots].reshape(-1, *[1] * (len(self.shape) - self._dim - 1))
                total = piece[padding] + alike(counts)
                piece[padding] = total if array is not None else total.to(piece.dtype)
            else:
                piece[padding] = self._fill if array is not None else piece.new_full((), self._fill)
        piece = piece if array is None else torch.from_numpy(piece)
        return piece if out is None else out.copy_(piece)


Cut = ChunkCut | TokenCut
