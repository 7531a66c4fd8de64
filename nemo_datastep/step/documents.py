"""Read the boundaries of packed rows in any dialect, and write them back after padding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.host import on_host
from nemo_datastep.step.tree import Leaves, Path, dotted, name_of


@dataclass(frozen=True, eq=False)
class Documents:
    """The documents of all rows in order, empty ones left out.

    `lengths` are the slots they take, and `real` the tokens among those. `has_tail` says that the
    boundaries stopped short of a row's end; what was left counts as one more document.
    """

    lengths: np.ndarray
    real: np.ndarray
    has_tail: bool = False

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def offsets(self) -> np.ndarray:
        """How far each slot lies from the start of its document."""
        return np.arange(self.lengths.sum()) - self.starts.repeat(self.lengths)

    def left(self) -> np.ndarray:
        """For each slot, how many real tokens its document has from there on: 1 on the last, less on padding."""
        return self.real.repeat(self.lengths) - self.offsets()


def cumulative(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def boundary_keys(values: Leaves) -> dict[Path, Tensor]:
    return {p: v for p, v in values.items() if isinstance(v, Tensor) and name_of(p) in names.BOUNDARIES}


def from_boundaries(values: Leaves, rows: int, length: int) -> Documents:
    """Check every boundary key against the others and against `rows` rows of `length` tokens."""
    keys = boundary_keys(values)
    padded = {p: v for p, v in keys.items() if name_of(p) in names.PADDED_BOUNDARIES}
    slot_keys = padded or {p: v for p, v in keys.items() if name_of(p) in names.PLAIN_BOUNDARIES} or keys
    real_keys = {p: v for p, v in keys.items() if p not in slot_keys}
    key = next(iter(slot_keys))
    slots = _agreed_lengths(slot_keys)
    real = slots
    if real_keys:
        slots, real = _same_width(slots, _agreed_lengths(real_keys))
        if real.shape != slots.shape or (real > slots).any():
            raise BatchError(
                f"'{dotted(next(iter(real_keys)))}' disagrees with '{dotted(key)}': it must list the same "
                "documents, none of them longer than with its padding."
            )
    tails = _tails(key, slots, rows, length)
    _check_summaries(values, keys, real)
    if tails is not None:
        slots, real = np.hstack([slots, tails]), np.hstack([real, tails])
    if np.count_nonzero(slots) < slots.size:
        slots, real = slots[slots > 0], real[slots > 0]
    return Documents(slots.ravel(), real.ravel(), tails is not None)


def _row_lengths(path: Path, tensor: Tensor) -> np.ndarray:
    """[rows, documents], with zeros where the dialect fills a row with -1 or repeats its end."""
    shape = tensor.shape
    if len(shape) not in (1, 2) or shape[-1] < 2 or not shape[0] or tensor.dtype.is_floating_point:
        raise BatchError(
            f"'{dotted(path)}' is {tensor.dtype} {list(tensor.shape)}. Boundaries are integers shaped [K] or "
            "[B, K] that start at 0, such as [0, 8, 12]."
        )
    bounds = on_host(tensor).astype(np.int64).reshape(-1, shape[-1])
    lengths = bounds[:, 1:] - bounds[:, :-1]
    # On arrays this small, count_nonzero costs a quarter of any().
    if np.count_nonzero(bounds[:, 0]):
        raise BatchError(f"'{dotted(path)}' must start at 0, not {bounds[bounds[:, 0] != 0][0, 0]}.")
    if not np.count_nonzero(lengths < 0):
        return lengths
    lengths[np.logical_and.accumulate(bounds[:, :0:-1] == -1, axis=1)[:, ::-1]] = 0
    if np.count_nonzero(lengths < 0):
        row, at = np.argwhere(lengths < 0)[0]
        raise BatchError(
            f"'{dotted(path)}' decreases from {bounds[row, at]} to {bounds[row, at + 1]} in row {row}. "
            "Boundaries are running totals of the documents' lengths, such as [0, 8, 12]."
        )
    return lengths


def _same_width(*tables: np.ndarray) -> list[np.ndarray]:
    width = max(table.shape[1] for table in tables)
    return [np.hstack([t, np.zeros((len(t), width - t.shape[1]), dtype=np.int64)]) for t in tables]


def _agreed_lengths(keys: dict[Path, Tensor]) -> np.ndarray:
    (first, lengths), *others = [(path, _row_lengths(path, tensor)) for path, tensor in keys.items()]
    for path, other in others:
        lengths, other = _same_width(lengths, other)
        if not np.array_equal(lengths, other):
            raise BatchError(f"'{dotted(path)}' disagrees with '{dotted(first)}': give both the same boundaries.")
    return lengths


def _tails(key: Path, slots: np.ndarray, rows: int, length: int) -> np.ndarray | None:
    """What the boundaries leave of each row, or `None` if they leave nothing."""
    ends = slots.sum(axis=1, keepdims=True)
    if len(slots) == 1 and ends[0, 0] == rows * length:  # one list that runs through all rows
        return None
    if len(slots) != rows:
        raise BatchError(
            f"'{dotted(key)}' has {len(slots)} row(s) of boundaries for {rows} row(s) of {length} tokens. "
            f"Give one row of boundaries for each, or a single list that ends at {rows * length}."
        )
    if ends.max() > length:
        raise BatchError(f"'{dotted(key)}' reaches {ends.max()}, past the end of a row of {length} tokens.")
    return length - ends if ends.min() < length else None


def _check_summaries(values: Leaves, keys: dict[Path, Tensor], real: np.ndarray) -> None:
    for path, value in values.items():
        name = name_of(path)
        if value is None or name not in names.SUMMARIES:
            continue
        stated = on_host(value) if isinstance(value, Tensor) else np.asarray(value)
        if name in names.MAXIMA:
            if stated.max(initial=0) < (longest := real.max()):
                raise BatchError(f"'{dotted(path)}' is {stated.tolist()}, but a document has {longest} tokens.")
        elif (bounds := keys.get((*path[:-1], name.removesuffix("_argmin")))) is not None:
            counts = (np.atleast_2d(on_host(bounds)) >= 0).sum(axis=1)
            if not np.array_equal(stated.ravel(), counts):
                raise BatchError(
                    f"'{dotted(path)}' is {stated.ravel().tolist()}, but the boundaries end at index {counts.tolist()}."
                )


def rewritten(values: Leaves, beside: Iterable[Path], padded: np.ndarray, real: np.ndarray) -> Leaves:
    """The boundary keys of one row of `padded` documents, in the dialect of `values`.

    A batch without boundaries gets Hugging Face's keys, in each container at `beside`.
    """
    with_padding, without = cumulative(padded), cumulative(real)
    longest, differ = int(padded.max()), not np.array_equal(padded, real)
    keys = boundary_keys(values)
    new: Leaves = {}
    if not keys:
        template = torch.empty(0, dtype=torch.int32)
        for parent in beside:
            keys |= {(*parent, "cu_seq_lens_q"): template, (*parent, "cu_seq_lens_k"): template}
            new |= {(*parent, "max_length_q"): longest, (*parent, "max_length_k"): longest}
    present = {name_of(path) for path, value in values.items() if value is not None}
    has_padded_keys = not present.isdisjoint(names.PADDED_BOUNDARIES)
    for path, old in keys.items():
        name, parent = name_of(path), path[:-1]
        filled = bool(old.numel()) and (f"{name}_argmin" in present or on_host(old).min() < 0)
        if name not in names.PLAIN_BOUNDARIES:
            new[path] = _shaped_like(old, with_padding if name in names.PADDED_BOUNDARIES else without, filled)
        elif has_padded_keys:
            new[path] = _shaped_like(old, without, filled)
        elif filled or name.startswith("cu_seq_lens") or names.UNPADDED_BOUNDARIES in present:
            # NeMo and Hugging Face hand this key to attention as it is, so it counts the padding.
            new[path] = _shaped_like(old, with_padding, filled)
            if differ:
                new[(*parent, names.UNPADDED_BOUNDARIES)] = _shaped_like(old, without, filled)
                if f"{name}_argmin" in present:
                    new[(*parent, "cu_seqlens_unpadded_argmin")] = torch.tensor([[len(without)]])
        else:
            new[path] = _shaped_like(old, without, filled)
            if differ:
                new[(*parent, f"{name}_padded")] = _shaped_like(old, with_padding, filled)
    for path, old in values.items():
        if old is not None and name_of(path) in names.SUMMARIES:
            new[path] = _summary_like(old, longest if name_of(path) in names.MAXIMA else len(with_padding))
    return new


def _shaped_like(old: Tensor, bounds: np.ndarray, filled: bool) -> Tensor:
    row = torch.from_numpy(np.append(bounds, -1) if filled else bounds)
    return row.to(torch.promote_types(old.dtype, torch.int32), copy=True).view(*[1] * (old.ndim - 1), -1)


def _summary_like(old: Any, value: int) -> Any:
    return torch.full([1] * old.ndim, value, dtype=old.dtype) if isinstance(old, Tensor) else value
