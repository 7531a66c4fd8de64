"""Nested tensors, whose rows have lengths of their own, as one packed row."""

from __future__ import annotations

import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.keys import Keys
from nemo_datastep.step.names import Entry
from nemo_datastep.step.tree import Leaves, dotted


def joined(tensor: Tensor, positions: bool = False) -> Tensor:
    """[B, jagged, ...] as [1, T, ...]. Positions end with their sequence: [B, 3, jagged] gives [3, 1, T]."""
    if tensor.layout is torch.jagged and tensor.ndim == 2 and tensor.is_contiguous():
        return tensor.values()[None]  # taking the rows apart would wait for the device
    return torch.cat(tensor.unbind(), -1).unsqueeze(-2) if positions else torch.cat(tensor.unbind())[None]


def _lengths(tensor: Tensor, entry: Entry) -> tuple[int, ...]:
    return tuple(row.shape[-1 if entry.name in names.POSITIONS else 0] for row in tensor.unbind())


def flattened(values: Leaves, entries: list[Entry], texts: tuple[Keys, ...]) -> Leaves:
    """What to replace and add, so that jagged texts become rows with numbered documents."""
    nested = {entry.path: entry for entry in entries if entry.is_jagged and values[entry.path].ndim > 1}
    lengths = {path: _lengths(values[path], entry) for path, entry in nested.items()}
    leads = {keys: lead for keys in texts if (lead := next((path for path in keys.paths if path in nested), None))}
    known = {lengths[lead] for lead in leads.values()}
    new: Leaves = {
        path: joined(values[path], entry.name in names.POSITIONS)
        for path, entry in nested.items()
        if lengths[path] in known and entry.name not in names.MEDIA
    }
    for keys, lead in leads.items():
        for path in keys.paths:
            if path in nested and lengths[path] != lengths[lead]:
                raise BatchError(
                    f"The rows of '{dotted(path)}' have {list(lengths[path])} values, and those of "
                    f"'{dotted(lead)}' {list(lengths[lead])}. Give each token one value."
                )
        counts = torch.tensor(lengths[lead])
        row = torch.arange(len(counts)).repeat_interleave(counts)[None]
        if keys.document_numbers:
            given = new.get(keys.document_numbers)
            new[keys.document_numbers] = row.int() if given is None else given + row * (given.max() + 1)
        if keys.positions and values.get(keys.positions) is None and not keys.media:
            new[keys.positions] = torch.arange(row.numel()) - (counts.cumsum(0) - counts)[row]
    return new
