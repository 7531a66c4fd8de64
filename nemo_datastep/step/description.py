"""What a batch means, decided once on the whole of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import axes, documents, jagged, names, tree
from nemo_datastep.step.documents import Documents
from nemo_datastep.step.field import Field
from nemo_datastep.step.keys import Keys, keys_in, keys_of, main_keys
from nemo_datastep.step.rows import Rows, read_rows
from nemo_datastep.step.targets import Targets, read_targets
from nemo_datastep.step.tree import Leaves, dotted


@dataclass(frozen=True, eq=False)
class Description:
    """One text of a batch. Most batches have one; a preference pair has two."""

    keys: Keys
    rows: Rows
    targets: Targets


def describe(values: Leaves, fields: Mapping[str, Field], labels: str) -> list[Description]:
    """Each text of a raw batch, outermost first. `labels` is what `DataStep` calls so."""
    values, texts = flat_texts(values, fields)
    main, bounded = main_keys(texts), None
    if main.boundaries and (shape := main.pick(values).shape):
        bounded = documents.from_boundaries(values, *shape)
    return describe_texts(values, texts, labels, bounded)


def flat_texts(values: Leaves, fields: Mapping[str, Field]) -> tuple[Leaves, tuple[Keys, ...]]:
    entries = names.entries_of(names.signature(values), fields)
    texts = keys_of(entries)
    if any(entry.is_jagged for entry in entries):
        values = values | jagged.flattened(values, entries, texts)
    return values, texts


def describe_texts(
    values: Leaves, texts: Sequence[Keys], labels: str, bounded: Documents | None, cut_together: Container[Keys] = ()
) -> list[Description]:
    """Texts of the main sequence that are `cut_together` share their documents."""
    tensors = [keys.pick(values) for keys in texts]
    slots = 0 if bounded is None else int(bounded.lengths.sum())
    rows = [
        read_rows(keys, own, bounded if keys.boundaries and math.prod(own.shape or [slots]) == slots else None)
        for keys, own in zip(texts, tensors, strict=True)
    ]
    rows = _with_shared_documents(texts, rows, cut_together)
    return [
        Description(keys, own_rows, read_targets(keys, own, own_rows, labels))
        for keys, own, own_rows in zip(texts, tensors, rows, strict=True)
    ]


def size_of(batch: object) -> tuple[int, int]:
    """Samples, and token slots with padding included, over all texts."""
    values = tree.leaves(batch)
    found = [tokens for keys in keys_in(values) if (tokens := keys.pick(values).tokens) is not None and tokens.ndim]
    if found:
        sizes = [_size(tokens) for tokens in found]
        return sizes[0][0], sum(slots for _, slots in sizes)
    entries = [entry for entry in names.entries_of(names.signature(values), {}) if entry.shape]
    if (likely := axes.reference(entries)) is not None:
        return _size(values[likely.path])
    return entries[0].shape[0] if entries else 0, 0


def _size(tokens: Tensor) -> tuple[int, int]:
    if tokens.is_nested:
        return tokens.size(0), sum(len(row) for row in tokens.unbind())
    if tokens.ndim == 1:
        return (len(tokens), 0) if tokens.is_floating_point() else (1, len(tokens))
    return len(tokens), len(tokens) * tokens.shape[1] if tokens.ndim <= 3 else 0  # more axes make an image


def _with_shared_documents(texts: Sequence[Keys], rows: list[Rows], together: Container[Keys]) -> list[Rows]:
    pairs = list(zip(texts, rows, strict=True))
    packed = next(((keys, own) for keys, own in pairs if own.packed and not keys.sequence and keys in together), None)
    if packed is None or (found := packed[1].documents) is None:
        return rows
    shared = []
    for keys, own in pairs:
        if not keys.sequence and keys in together and own.shape == packed[1].shape and own.documents is not found:
            marked_otherwise = own.positioned and keys.hugging_face
            if not np.array_equal(own.documents.lengths, found.lengths) if own.documents else marked_otherwise:
                raise BatchError(
                    f"'{dotted(keys.parent)}' and '{dotted(packed[0].parent)}' are cut together, but their rows hold "
                    "other documents. Pack both into the same rows, or give both the same documents."
                )
            own = dataclasses.replace(own, documents=own.documents or found, packed=True)
        shared.append(own)
    return shared
