"""Take what a model predicted for packed rows apart again, sample by sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.source import Piece


class _PerToken(NamedTuple):
    values: Tensor


def by_document(output: object, pieces: Sequence[Piece]) -> list[object]:
    lengths = [piece.stop - piece.start for piece in pieces]
    if isinstance(output, Mapping):
        columns = {key: by_document(value, pieces) for key, value in output.items()}
        return [{key: column[at] for key, column in columns.items()} for at in range(len(pieces))]
    if isinstance(output, tuple):
        return list(zip(*(by_document(value, pieces) for value in output), strict=True))
    if isinstance(output, Tensor) and output.shape[:2] == (1, sum(lengths)):
        return [_PerToken(values.clone()) for values in output[0].split(lengths)]
    if isinstance(output, (Tensor, list)) and getattr(output, "ndim", 1) > 0 and len(output) == len(pieces):
        return list(output)
    if output is None:
        return [None] * len(pieces)
    found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
    raise BatchError(
        f"predict_step returned {found} for a packed row of {len(pieces)} documents. Return [1, {sum(lengths)}, ...] "
        f"with a value for each token, [{len(pieces)}, ...] with one for each document, or a dict or tuple of those."
    )


def by_sample(documents: list[tuple[Piece, object]]) -> list[object]:
    """In input order, with a list for an item of several samples.

    A sample that was split gets its tokens' values joined, and its first part's others.
    """
    parts: dict[int, dict[int | None, list[object]]] = {}
    for piece, output in sorted(documents, key=lambda one: (one[0].sample, one[0].member or 0, one[0].start)):
        parts.setdefault(piece.sample, {}).setdefault(piece.member, []).append(output)
    return [_joined(item[None]) if None in item else list(map(_joined, item.values())) for item in parts.values()]


def _joined(parts: Sequence[object]) -> object:
    if isinstance(first := parts[0], _PerToken):
        return torch.cat([part.values for part in parts if isinstance(part, _PerToken)])
    if type(first) is dict:
        return {key: _joined([part[key] for part in parts if isinstance(part, dict)]) for key in first}
    if type(first) is tuple:
        return tuple(map(_joined, zip(*parts, strict=True)))
    return first
