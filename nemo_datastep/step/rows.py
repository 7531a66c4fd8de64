"""What a text's rows hold: where the documents are, and which slots are padding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step.documents import Documents
from nemo_datastep.step.host import on_host
from nemo_datastep.step.keys import Keys, Tensors
from nemo_datastep.step.tree import Path, dotted


@dataclass(frozen=True, eq=False)
class Rows:
    """`documents` is `None` where each row is one text, and `keep` where no mask hides a slot.

    packed: attention must keep the documents apart. Otherwise `matrix`, a mask with a row for each
        query, decides what is seen, and documents only end the targets.
    positioned: the batch brought its own positions.
    additive: its [B, S] mask is one that is added to the scores, which marks nothing.
    own_positions: those positions, if they are one number for each slot.
    """

    shape: tuple[int, int] = (0, 0)
    documents: Documents | None = None
    packed: bool = False
    keep: np.ndarray | None = None
    matrix: Tensor | None = None
    positioned: bool = False
    additive: bool = False
    own_positions: Tensor | None = None

    def real(self) -> np.ndarray:
        """[B, S]: True on tokens, False on padding."""
        real = np.ones(self.shape, dtype=bool) if self.keep is None else self.keep
        if self.documents is None or self.documents.real is self.documents.lengths:
            return real
        return real & (self.documents.left() > 0).reshape(self.shape)

    def continued(self) -> np.ndarray:
        """[B, S]: True on tokens that the next slot continues, with a token of the same document."""
        real, continued = self.real(), np.zeros(self.shape, dtype=bool)
        continued[:, :-1] = real[:, :-1] & real[:, 1:]
        if self.documents is not None:
            continued.reshape(-1)[self.documents.lengths.cumsum() - 1] = False
        return continued

    def positions(self, *, counting_padding: bool) -> np.ndarray:
        """From 0 in each row or document. A Hugging Face model that gets none counts the padding too."""
        rows, length = self.shape
        if counting_padding or self.keep is None:
            places = np.tile(np.arange(length), rows) if self.documents is None else self.documents.offsets()
            return places.reshape(self.shape)
        lengths = np.full(rows, length) if self.documents is None else self.documents.lengths
        counted = self.real().ravel()
        before = counted.cumsum() - counted
        return (before - before[lengths.cumsum() - lengths].repeat(lengths)).reshape(self.shape)

    def position_jumps(self) -> np.ndarray:
        """[B, S]: True on tokens whose own position is not one more than that of the token before them.

        A document's first token follows none. Nor do positions count that stand still until its end, as padding's do.
        """
        jumps = np.zeros(self.shape, dtype=bool)
        if self.own_positions is None:
            return jumps
        positions = np.broadcast_to(on_host(self.own_positions), self.shape).astype(np.int64)
        steps, follows = np.zeros(self.shape, dtype=np.int64), np.zeros(self.shape, dtype=bool)
        steps[:, 1:], follows[:, 1:] = np.diff(positions), self.continued()[:, :-1]
        jumps = follows & (steps != 1)
        if not jumps.any():
            return jumps
        lengths = np.full(self.shape[0], self.shape[1]) if self.documents is None else self.documents.lengths
        rises_so_far = (follows & (steps > 0)).cumsum()
        rises_by_the_end = rises_so_far[lengths.cumsum() - 1].repeat(lengths)
        rises_later = (rises_so_far < rises_by_the_end).reshape(self.shape)
        return jumps & (rises_later | (steps > 0))

    def pads_before_a_token(self) -> bool:
        """Whether causal attention alone would let a token see padding."""
        if self.keep is None:
            return False
        after_padding = self.keep.copy()
        after_padding[:, 0] = False
        after_padding[:, 1:] &= ~self.keep[:, :-1]
        if self.packed and self.documents is not None:
            after_padding.reshape(-1)[self.documents.starts] = False
        return bool(after_padding.any())


def read_rows(keys: Keys, tensors: Tensors, bounded: Documents | None = None, *, marks: bool = True) -> Rows:
    """`bounded` are the documents that the batch's boundaries give. Any other marks must agree with them."""
    shape, positioned = tensors.shape, tensors.positions is not None
    if shape is None or 0 in shape:
        return Rows(documents=bounded, packed=bounded is not None, positioned=positioned)
    mask = None if (table := tensors.per_token(tensors.mask)) is None else on_host(table)
    additive = mask is not None and bool(mask.min() < 0)
    mask = None if additive else mask
    keep = None if mask is None or mask.all() else mask != 0
    square = tensors.mask is not None and tensors.mask.ndim > 2 and tensors.mask.shape[-1] > 1
    matrix = tensors.mask if square else None
    positions = tensors.positions
    if positions is not None and positions.shape not in (shape, (1, shape[1]), shape[1:]):
        positions = None
    starts = _marked_starts(keys, tensors, shape, mask, keep) if marks else {}
    if bounded is not None:
        for path, marked in starts.items():
            _check_against(path, marked, bounded, keys, shape[1])
        return Rows(shape, bounded, True, keep, matrix, positioned, additive, positions)
    if not starts:
        return Rows(shape, None, False, keep, matrix, positioned, additive, positions)
    found = _documents(np.concatenate(list(starts.values())), shape, keep)
    has_queries = matrix is not None and matrix.shape[-2] > 1
    return Rows(shape, found, not has_queries, keep, matrix, positioned, additive, positions)


def _marked_starts(
    keys: Keys, tensors: Tensors, shape: tuple[int, int], mask: np.ndarray | None, keep: np.ndarray | None
) -> dict[Path, np.ndarray]:
    """By the key that says so: the slots, counted through all rows, at which a row's further documents start."""
    numbered = mask is not None and bool(keys.hugging_face or keys.labels) and mask.max() > 1
    if not numbered and tensors.document_numbers is None and not (keys.hugging_face and tensors.positions is not None):
        return {}
    slots = None if keep is None else np.flatnonzero(keep)
    counts = np.full(shape[0], shape[1]) if keep is None else keep.sum(axis=1)
    firsts = (counts.cumsum() - counts)[counts > 0]

    def tokens_only(table: np.ndarray) -> np.ndarray:
        flat = np.broadcast_to(table, shape).ravel()
        return flat if slots is None else flat[slots]

    changes: dict[Path | None, np.ndarray] = {}
    if (
        keys.hugging_face
        and tensors.positions is not None
        and tensors.positions.shape in (shape, (1, shape[1]), shape[1:])
    ):
        positions = tokens_only(on_host(tensors.positions))
        changes[keys.positions] = back = positions[1:] <= positions[:-1]
        if mask is not None or shape[0] > 1:  # only one flat row is sure to be packed wherever it steps back
            back &= (positions <= positions[firsts].repeat(counts[counts > 0]))[1:]
    if mask is not None and numbered:
        numbers = tokens_only(mask)
        changes[keys.mask] = numbers[1:] != numbers[:-1]
    if (table := tensors.per_token(tensors.document_numbers)) is not None:
        numbers = tokens_only(on_host(table))
        changes[keys.document_numbers] = numbers[1:] != numbers[:-1]
    starts = {}
    for path, changed in changes.items():
        changed[firsts[1:] - 1] = False
        if path and len(at := np.flatnonzero(changed) + 1):
            starts[path] = at if slots is None else slots[at]
    return starts


def _documents(marked: np.ndarray, shape: tuple[int, int], keep: np.ndarray | None) -> Documents:
    """Padding on the left is a document without tokens. Any other belongs to the document before it."""
    rows, length = shape
    row_starts = np.arange(rows) * length
    first_tokens = row_starts if keep is None else row_starts + keep.argmax(axis=1)
    starts = np.unique(np.concatenate([row_starts, first_tokens, marked]))
    lengths = np.diff(starts, append=rows * length)
    if keep is None:
        return Documents(lengths, lengths)
    ends = np.maximum.reduceat(np.arange(1, rows * length + 1) * keep.ravel(), starts)
    return Documents(lengths, np.maximum(ends - starts, 0))


def _check_against(path: Path, marked: np.ndarray, bounded: Documents, keys: Keys, length: int) -> None:
    starts = bounded.starts
    document = np.searchsorted(starts, marked, side="right") - 1
    offset = marked - starts[document]
    is_tail = bounded.has_tail & ((starts + bounded.lengths)[document] % length == 0)
    if len(inside := marked[(offset > 0) & (offset < bounded.real[document]) & ~is_tail]):
        verb = "restart" if path == keys.positions else "starts a document"
        raise BatchError(
            f"'{dotted(path)}' {verb} at token {inside[0]}, where '{dotted(keys.boundaries or ())}' has no "
            "boundary. Build both from the same documents."
        )
