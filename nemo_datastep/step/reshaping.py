"""Refuse to pad a sequence or join its rows where that could change the result."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.keys import Keys
from nemo_datastep.step.layout import Layout, total_multiple
from nemo_datastep.step.names import Entry, fix
from nemo_datastep.step.tree import dotted
from nemo_datastep.topology import Topology


@dataclass
class TokenSequence:
    """The tensors that share a length, and the one that gives it. The flags say whether padding would show."""

    reference: Entry
    extent: tuple[int, int]
    members: list[Entry]
    marks_padding: bool = False
    marks_packed_padding: bool = False

    @property
    def matrices(self) -> list[Entry]:
        return [entry for entry in self.members if entry.is_attention_matrix and entry.shape[-1] > 1]


def note_padding_marks(sequences: dict[str, TokenSequence], texts: tuple[Keys, ...], declared: bool) -> None:
    """Set each sequence's flags. One that is known only by its prefix cannot count on another's marks."""
    cut = {entry.path: entry for one in sequences.values() for entry in one.members if entry.dim is not None}
    marked = {entry.field.sequence for entry in cut.values() if entry.name == names.WEIGHTS}
    for keys in texts:
        labelled = (keys.hugging_face or declared) and (keys.labels in cut or keys.shift_labels in cut)
        masked = keys.hugging_face and keys.mask in cut and len(cut[keys.mask].shape) == 2
        if labelled or masked:
            marked.add(keys.sequence)
    has_further = any(keys.prefix for keys in texts)
    # With no targets there is nothing to weigh, and the boundaries say where the padding is.
    predicts = bool(texts) and all(keys.hugging_face and not keys.labels for keys in texts)
    for name, sequence in sequences.items():
        sequence.marks_padding = name in marked if has_further else bool(marked)
        sequence.marks_packed_padding = predicts


def check_reshaping(sequence: TokenSequence, layout: Layout, topology: Topology, may_pad: bool) -> None:
    if layout.packed and (matrices := sequence.matrices):
        raise BatchError(
            f"{matrices[0]} cannot follow packed rows that are padded or joined. The boundaries keep "
            "documents apart, so drop the mask."
        )
    if layout.merged_rows > 1:
        _check_merging(sequence, layout.merged_rows, topology)
    if layout.is_padded and (reason := _why_not_pad(sequence, layout, topology, may_pad)):
        odd = layout.lengths[layout.lengths != layout.padded][0] if layout.split == "zigzag" else None
        what = f"a document of length {odd}" if layout.packed and odd else f"length {layout.lengths.sum()}"
        raise BatchError(
            f"'{dotted(sequence.reference.path)}' has {what}, and this layout needs a multiple of "
            f"{total_multiple(topology, layout.split)}. Pad to that in the dataset; the step cannot, because {reason}."
        )


def _check_merging(sequence: TokenSequence, rows: int, topology: Topology) -> None:
    if topology.fixed_shapes:
        raise BatchError(
            f"{sequence.reference} holds {rows} packed rows, which the cut joins into one, but this "
            "pipeline's shapes are fixed in advance. Use a microbatch size of 1."
        )
    for entry in sequence.members:
        if entry.dim and entry.shape[entry.dim - 1] not in (1, rows):
            raise BatchError(
                f"{entry} cannot be joined into one packed row: its {rows} rows must be the axis just "
                "before the sequence. Reorder it, or use a microbatch size of 1."
            )


def _why_not_pad(sequence: TokenSequence, layout: Layout, topology: Topology, may_pad: bool) -> str | None:
    if not may_pad:
        return "it was built with pad=False"
    if topology.fixed_shapes:
        return "this pipeline's shapes are fixed in advance, and the next stage would wait for another"
    if layout.packed and {"text", "padding_mask"} <= {entry.name for entry in sequence.members}:
        return "BERT attends both ways, and NeMo's reading of packed rows would let it see the padding"
    if not sequence.marks_padding and not (layout.packed and sequence.marks_packed_padding):
        return "nothing would give the padding a weight of 0 (a per-token 'loss_mask' would)"
    for entry in sequence.matrices:
        if entry.field.pad is None:
            example = fix(entry.path, "seq_dim='auto', pad=True")
            return f"it does not know which value hides a token in {entry} (if True does: {example})"
    for entry in sequence.members:
        if entry.dim is not None and not can_hold(entry, fill := fill_for(entry)):
            return f"{entry} is {entry.dtype}, which cannot hold the padding value {fill}"
    return None


def fill_for(entry: Entry) -> float | None:
    """The padding value. `None` keeps counting."""
    if entry.field.pad is not None:
        return entry.field.pad
    if entry.name in names.POSITIONS:
        return None
    return IGNORE_INDEX if entry.name in names.LABELS else 0


def can_hold(entry: Entry, value: float | None) -> bool:
    dtype = entry.dtype
    if value is None or not isinstance(dtype, torch.dtype) or dtype.is_floating_point or dtype.is_complex:
        return True
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
