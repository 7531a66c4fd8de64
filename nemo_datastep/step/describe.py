"""Decide from names and shapes alone which axis of each tensor is the sequence, or say why not."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import field as names
from nemo_datastep.step.field import CONVENTIONS, UNKNOWN, Field
from nemo_datastep.step.tree import Leaves, Path, dotted, name_of

# Per leaf: its path, then a tensor's shape and dtype, or None and what kind of value it is.
Signature = tuple[tuple[Path, Any, Any], ...]


def signature(values: Leaves) -> Signature:
    """All that the step's decisions depend on, short of the values themselves."""
    return tuple(
        [
            (path, value.shape, value.dtype) if isinstance(value, Tensor) else (path, None, _kind(value))
            for path, value in values.items()
        ]
    )


def _kind(value: Any) -> str:
    if value is None:
        return "None"
    listed = isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if listed and len(value) and isinstance(value[0], (Number, list, np.ndarray)):
        return "numbers"
    return "BlockMask" if any(base.__name__ == "BlockMask" for base in type(value).__mro__) else ""


@dataclass
class Entry:
    """One tensor of a batch. `dim` is its sequence axis, or `None` if it stays whole."""

    path: Path
    name: str
    field: Field
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int | None = None

    @classmethod
    def of(cls, path: Path, shape: Any, dtype: torch.dtype, fields: Mapping[str, Field]) -> Entry:
        return cls(path, name_of(path), field_for(path, fields), tuple(shape), dtype)

    @property
    def is_attention_matrix(self) -> bool:
        """Whether the last axis lists the keys, which stay whole under CP but grow with padding."""
        return self.name in names.MASKS and len(self.shape) > 2 and self.field.seq_dim is not None

    @functools.cached_property
    def extent(self) -> tuple[int, ...]:
        """Rows and length, for the tensor that gives a sequence its size."""
        return (1, *leading_shape(self))[-2:]

    def __str__(self) -> str:
        return f"'{dotted(self.path)}' {list(self.shape)}"


def field_for(path: Path, fields: Mapping[str, Field]) -> Field:
    name = name_of(path)
    for key in (dotted(path), name, *reversed(path[:-1])):
        if key in fields:
            return fields[key]
    return CONVENTIONS.get(name) or next((CONVENTIONS[outer] for outer in path if outer in names.MEDIA), UNKNOWN)


def fix(path: Path, arguments: str) -> str:
    return f'DataStep(fields={{"{dotted(path)}": Field({arguments})}})'


def reference(entries: list[Entry]) -> Entry | None:
    """The tensor that gives B and S: tokens, else a declared sequence, else the first likely one."""
    candidates = [entry for entry in entries if entry.field.seq_dim is not None]
    tokens = [entry for entry in candidates if entry.name in names.TOKENS]
    declared = [e for e in candidates if e.field.seq_dim != "auto" and e.name not in names.POSITIONS]
    likely = [entry for entry in candidates if len(entry.shape) in (2, 3)]
    # [3, B, S] positions would be read as three rows, so they come last.
    likely.sort(key=lambda entry: entry.name in names.POSITIONS and len(entry.shape) == 3)
    return next(iter(tokens + declared + likely), None)


def sequence_dim(model: Entry) -> int:
    return 1 if model.field.seq_dim == "auto" else _declared_dim(model)


def leading_shape(entry: Entry) -> tuple[int, ...]:
    """What a per-token tensor's shape starts with: (B, S), or (S,) where the tokens come first."""
    dim = sequence_dim(entry)
    if dim == 0:
        return entry.shape[:1]
    return entry.shape[dim - 1 if entry.name in names.POSITIONS else 0], entry.shape[dim]


def find_sequence_dims(entries: list[Entry], model: Entry) -> None:
    """Set `dim` on the entries that share `model`'s sequence."""
    lead = leading_shape(model)
    if 0 in model.shape:
        raise BatchError(f"{model} is empty. Drop empty batches in the loader.")
    for entry in entries:
        if entry.field.seq_dim == "auto":
            entry.dim = _guess_dim(entry, model, lead)
        elif entry.field.seq_dim is not None:
            entry.dim = _declared_dim(entry)
            wrong_rows = entry.name in names.TOKENS and entry.dim == 1 and entry.shape[0] != lead[0]
            if entry.shape[entry.dim] != lead[-1] or wrong_rows:
                raise _length_mismatch(entry, model)
    _check_weights(entries, model)
    # default_collate turns each sample's list of S numbers into S tensors of B.
    columns = [e.path for e in entries if e.field is UNKNOWN and e.name and e.shape == lead[:-1]]
    for parent, count in Counter(path[:-1] for path in columns if isinstance(path[-1], int)).items():
        if count == lead[-1]:
            raise _not_a_tensor(parent)


def _declared_dim(entry: Entry) -> int:
    dim, ndim = int(entry.field.seq_dim or 0), len(entry.shape)
    if -ndim <= dim < ndim:
        return dim % ndim
    if entry.path and isinstance(entry.path[-1], int) and entry.name:
        raise _not_a_tensor(entry.path[:-1])
    raise BatchError(
        f"{entry} has no axis {dim} to cut. Collate it as [B, S], or say which axis is the sequence: "
        f"{fix(entry.path, 'seq_dim=0')}, with seq_dim=None for none."
    )


def _guess_dim(entry: Entry, model: Entry, lead: tuple[int, ...]) -> int | None:
    shape, length = entry.shape, lead[-1]
    if entry.name in names.MASKS and len(shape) >= 2:
        if shape[-1] == length and len(shape) == 2:
            return 1
        if shape[-1] == length and shape[-2] in (length, 1):
            return len(shape) - 2 if shape[-2] == length else None
        if all(size == 1 for size in shape[1:]):  # a placeholder
            return None
        raise _length_mismatch(entry, model)
    if shape[: len(lead)] == lead:
        return len(lead) - 1
    if entry.name in names.TARGETS + names.MASKS:
        if isinstance(entry.path[-1], int) and shape:
            raise _not_a_tensor(entry.path[:-1])
        if shape[:1] == lead[:1]:  # one value, or a few, for each row
            return None
    if length not in shape:
        return None
    dim = shape.index(length)
    raise BatchError(
        f"{entry} has an axis of the sequence's length {length}, but does not start with {list(lead)} as "
        f"{model} does, so it is unclear whether to cut it. To cut it: {fix(entry.path, f'seq_dim={dim}')}. "
        f"To keep it whole: {fix(entry.path, 'seq_dim=None')}."
    )


def _check_weights(entries: list[Entry], model: Entry) -> None:
    cut_labels = {e.path[:-1] for e in entries if e.name in names.LABELS and e.dim is not None}
    for entry in entries:
        whole = entry.dim is None and entry.field.seq_dim == "auto" and any(n > 1 for n in entry.shape[1:])
        if entry.name == "loss_mask" and whole and entry.path[:-1] in cut_labels:
            raise _length_mismatch(entry, model)


def check_other_value(path: Path, kind: str, fields: Mapping[str, Field]) -> None:
    """Refuse what should be cut and is no tensor, since passing it on whole would be silently wrong."""
    if kind == "BlockMask":
        raise BatchError(
            f"'{dotted(path)}' is a BlockMask over the whole sequence, which does not fit a cut batch. Build "
            "it after the cut in post_dataloading_process, as examples/flex_attention_step.py does."
        )
    field, nested = field_for(path, fields), bool(path) and isinstance(path[-1], int)
    one_per_row = field.seq_dim == "auto" and not nested
    cut = field is not UNKNOWN and field.seq_dim is not None and not one_per_row
    if kind == "numbers" and (cut or name_of(path) in names.BOUNDARIES):
        raise _not_a_tensor(path[:-1] if nested else path)


def _not_a_tensor(path: Path) -> BatchError:
    return BatchError(
        f"'{dotted(path)}' is a list, perhaps a ragged one, and only a tensor can be cut. Pad or pack its "
        "rows into one [B, S] tensor in the collate function (a tokenizer: padding=True, return_tensors='pt')."
    )


def _length_mismatch(entry: Entry, model: Entry) -> BatchError:
    own = fix(entry.path, "seq_dim=1, sequence='other'")
    return BatchError(
        f"{entry} does not match {model}: per-token tensors must have the same rows and length. "
        f"If it is a sequence of its own: {own}. To keep it whole: {fix(entry.path, 'seq_dim=None')}."
    )
