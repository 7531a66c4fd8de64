"""What to do with each tensor of a batch on one rank, worked out once for each batch structure."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import axes, documents, names
from nemo_datastep.step.cut import ChunkCut, Cut, TokenCut
from nemo_datastep.step.description import Description, describe, describe_texts
from nemo_datastep.step.documents import Documents
from nemo_datastep.step.field import Field
from nemo_datastep.step.keys import Keys, keys_of
from nemo_datastep.step.layout import Layout, total_multiple
from nemo_datastep.step.model_inputs import model_inputs
from nemo_datastep.step.move import Piece
from nemo_datastep.step.names import Entry, NoTensor, Signature, fix
from nemo_datastep.step.reshaping import TokenSequence, check_reshaping, fill_for, note_padding_marks
from nemo_datastep.step.tree import Leaves, Path, dotted
from nemo_datastep.topology import Rank

_READ_ON_HOST = frozenset(
    (*names.INPUTS, *names.TARGETS, *names.POSITIONS, *names.MASKS, *names.BOUNDARIES, names.DOCUMENT_NUMBERS)
)


class Work(NamedTuple):
    """The tensors that a rank gets, the paths that become `None`, the paths that are new, and each cut's layout."""

    pieces: list[Piece]
    unneeded: list[Path]
    added: list[Path]
    layouts: dict[str, Layout]
    descriptions: list[Description]


class Plan:
    """Every check and decision that names and shapes allow. `work` finishes those that need values."""

    def __init__(
        self, fields: Mapping[str, Field], split: str | None, pad: bool, labels: str, leaves: Signature, rank: Rank
    ) -> None:
        self._fields, self._split, self._may_pad, self._labels, self._rank = fields, split or "", pad, labels, rank
        self._reshapes = bool(split) and total_multiple(rank.topology, self._split) > 1
        self._cuts, declared = bool(split) and rank.topology.cp > 1, labels != "auto"
        self._leaves = names.entries_of(leaves, fields)
        self.entries, self.texts = [entry for entry in self._leaves if entry.is_tensor], keys_of(self._leaves)
        self._by_path: dict[Path | None, Entry] = {entry.path: entry for entry in self.entries}
        self._routed = self._route(self.entries)
        self._sequences: dict[str, TokenSequence] = {}
        self._cut_texts: set[Keys] = set()
        jagged = any(entry.is_jagged for keys in self.texts for entry in self._entries_at(*keys.paths))
        self.flattens = jagged and (self._reshapes or declared)
        bounded = any(entry.name in names.BOUNDARIES and not entry.prefix for entry in self.entries)
        self._has_boundaries = bounded and (bool(split) or declared) and not jagged
        if self._reshapes and not self.flattens:
            self._find_axes()
        marked = (self._reshapes or self._has_boundaries) and any(map(self._may_mark_documents, self.texts))
        self._describes = declared or marked
        self._work: Work | None = None
        if not self._has_boundaries and not self._describes:
            layouts = self._layouts(None)
            # Padding needs index arrays as long as the sequence, which a cache should not hold.
            if not any(layout.is_padded for layout in layouts.values()):
                self._work = self._assign(self._routed, layouts, [], [])
        self.is_static = self._work is not None

    def work(self, values: Leaves, described: bool = False) -> Work:
        """The work for this batch. Keys that the step adds or changes are written into `values`.

        Unless `described` asks for it, a batch is described only where the work depends on it.
        """
        if not described or self._describes:
            return self._work or self._decide(values)
        descriptions = []
        with suppress(BatchError):  # the step itself has no use for the answer, and whoever has will ask again
            descriptions = describe(values, self._fields, self._labels)
        return (self._work or self._decide(values))._replace(descriptions=descriptions)

    def by_text(self, layouts: dict[str, Layout]) -> dict[Keys, Layout]:
        return {keys: layouts[keys.sequence] for keys in self._cut_texts if keys.sequence in layouts}

    def _entries_at(self, *paths: Path | None) -> list[Entry]:
        return [self._by_path[path] for path in paths if path in self._by_path]

    def _may_mark_documents(self, keys: Keys) -> bool:
        return keys.hugging_face or any(len(e.shape) == 2 for e in self._entries_at(keys.mask, keys.document_numbers))

    def _find_axes(self) -> None:
        by_sequence: dict[str, list[Entry]] = {}
        for entry in self.entries:
            by_sequence.setdefault(entry.field.sequence, []).append(entry)
        references = {name: axes.reference(members) for name, members in by_sequence.items()}
        for entry in self._leaves if self._reshapes else ():
            if isinstance(entry.dtype, NoTensor):
                axes.check_other_value(entry, entry.dtype, references.get(entry.field.sequence))
            elif entry.prefix and entry.name in names.BOUNDARIES:
                raise _packed_further_sequence(entry.path)
        for name, reference in references.items():
            if reference is not None:
                axes.find_sequence_dims(by_sequence[name], reference)
                self._sequences[name] = TokenSequence(reference, axes.extent(reference), by_sequence[name])
        if not self._sequences or (self._has_boundaries and "" not in self._sequences):
            seen = ", ".join(map(str, self.entries)) or "no tensor at all"
            raise BatchError(
                f"The batch has no sequence to cut: found {seen}. Name the [B, S] tensor 'tokens', or "
                f"declare it: {fix(('name',), 'seq_dim=1')}. If the model cuts for itself: DataStep(split=None)."
            )
        self._cut_texts = {
            keys for keys in self.texts if any(e.dim == 1 for e in self._entries_at(keys.tokens, keys.labels))
        }
        note_padding_marks(self._sequences, self.texts, self._labels != "auto")

    def _decide(self, values: Leaves) -> Work:
        found, descriptions = self._boundaries(values), []
        if self._describes:
            descriptions = describe_texts(values, self.texts, self._labels, found, cut_together=self._cut_texts)
            found = found or self._marked_documents(descriptions)
        keeps_tail = found is not None and self._tail_would_be_lost(found)
        if keeps_tail and not self._sequences:
            self._find_axes()
        layouts = self._layouts(found) if self._reshapes or keeps_tail else {}
        if not self._cuts and not keeps_tail and not any(layout.is_padded for layout in layouts.values()):
            layouts = {}
        inputs: dict[Entry, Tensor] = {}
        for description in descriptions:
            cut = self._cuts and description.keys in self._cut_texts
            inputs |= model_inputs(description, values, self._by_path, self._fields, cut)
        for name, layout in layouts.items():
            if layout.is_padded or layout.merged_rows > 1:
                check_reshaping(self._sequences[name], layout, self._rank.topology, self._may_pad)
        new = self._reshaped(values, found, layouts)
        if not new and not inputs:
            return self._assign(self._routed, layouts, [], descriptions)
        entries = self._by_path | {entry.path: entry for entry in inputs}
        for path, value in new.items():
            if isinstance(value, Tensor):
                entry = entries.get(path) or Entry.of(path, (), value.dtype, self._fields)
                entries[path] = dataclasses.replace(entry, shape=tuple(value.shape), dtype=value.dtype)
        new = {entry.path: tensor for entry, tensor in inputs.items()} | new
        added = [path for path in new if path not in values]
        values |= new
        return self._assign(self._route(entries.values()), layouts, added, descriptions)

    def _boundaries(self, values: Leaves) -> Documents | None:
        if not self._has_boundaries:
            return None
        if self._sequences:
            return documents.from_boundaries(values, *self._sequences[""].extent)
        if (reference := axes.reference(self.entries)) is None or len(reference.shape) < 2:
            return None
        return documents.from_boundaries(values, *axes.extent(reference))

    def _marked_documents(self, descriptions: list[Description]) -> Documents | None:
        packed = [one for one in descriptions if one.rows.packed and one.keys in self._cut_texts]
        for keys in (one.keys for one in packed):
            if keys.prefix or keys.sequence:
                raise _packed_further_sequence(keys.tokens or keys.parent)
        return packed[0].rows.documents if packed else None

    def _tail_would_be_lost(self, found: Documents) -> bool:
        # A stage with no per-token tensor learns the row's length from the boundaries alone.
        piped = self._rank.topology.pp > 1 and bool(self._split)
        return found.has_tail and piped and not any(entry.name in names.POSITIONS for entry in self.entries)

    def _layouts(self, found: Documents | None) -> dict[str, Layout]:
        layouts = {}
        for name, sequence in self._sequences.items():
            rows, length = sequence.extent
            packed = found is not None and not name
            lengths = found.lengths if found and packed else np.array([length])
            layouts[name] = Layout.of(lengths, self._rank.topology, self._split, packed=packed, rows=rows)
        return layouts

    def _reshaped(self, values: Leaves, found: Documents | None, layouts: dict[str, Layout]) -> Leaves:
        """Boundaries and square masks that are true to the padding."""
        new: Leaves = {}
        main = layouts.get("")
        if found and main and (main.is_padded or main.merged_rows > 1 or found.has_tail or not self._has_boundaries):
            beside = [keys.parent for keys in self.texts if keys in self._cut_texts and not keys.sequence]
            new |= documents.rewritten(values, beside, main.padded, found.real)
        for name, layout in layouts.items():
            for entry in self._sequences[name].matrices if layout.is_padded else ():
                padding = int(layout.padded.sum() - layout.lengths.sum())
                new[entry.path] = F.pad(values[entry.path], (0, padding), value=entry.field.pad)
        return new

    def _route(self, entries: Collection[Entry]) -> tuple[list[Entry], list[Path]]:
        """The entries that this rank needs, and the paths of the others."""
        needed, unneeded = [], []
        for entry in entries:
            if entry.field.needed_on(self._rank):
                needed.append(entry)
            else:
                unneeded.append(entry.path)
        return needed, unneeded

    def _assign(
        self,
        routed: tuple[list[Entry], list[Path]],
        layouts: dict[str, Layout],
        added: list[Path],
        descriptions: list[Description],
    ) -> Work:
        cp_size, cp_rank = self._rank.topology.cp, self._rank.cp
        owned = {s: lay.owned(cp_rank) for s, lay in layouts.items() if lay.packed or lay.is_padded}
        (needed, unneeded), pieces = routed, []
        for entry in needed:
            cut: Cut | None = None
            sequence = entry.field.sequence
            if entry.dim is not None and sequence in owned:
                rows = layouts[sequence].merged_rows
                cut = TokenCut(entry.shape, entry.dim, owned[sequence], fill_for(entry), rows)
            elif entry.dim is not None and self._cuts:
                cut = ChunkCut(entry.shape, entry.dim, self._split, cp_size, cp_rank)
            read_later = entry.name in _READ_ON_HOST and len(entry.shape) <= 2
            pieces.append(Piece(entry.path, cut, entry.field.host, read_later))
        return Work(pieces, unneeded, added, layouts, descriptions)


def _packed_further_sequence(path: Path) -> BatchError:
    return BatchError(
        f"'{dotted(path)}' belongs to a further sequence that is packed, and only the main one can be cut by "
        "documents. Pad its rows instead, or pack all sequences into 'input_ids'."
    )
