"""What to do with each tensor of a batch on one rank, worked out once for each batch structure."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import describe, documents, huggingface
from nemo_datastep.step import field as names
from nemo_datastep.step.cut import ChunkCut, Cut, TokenCut
from nemo_datastep.step.describe import Entry, Signature, fix
from nemo_datastep.step.documents import Documents
from nemo_datastep.step.field import Field
from nemo_datastep.step.layout import Layout, length_multiple
from nemo_datastep.step.move import Piece
from nemo_datastep.step.tree import Leaves, Path, dotted, name_of
from nemo_datastep.topology import Rank


class Work(NamedTuple):
    """The tensors that a rank gets, the paths that become `None`, and the paths that are new."""

    pieces: list[Piece]
    unneeded: list[Path]
    added: list[Path]
    layout: Layout | None


class Plan:
    """Every check and decision that names and shapes allow. `work` finishes those that need values."""

    def __init__(
        self, fields: Mapping[str, Field], split: str | None, pad: bool, signature: Signature, rank: Rank
    ) -> None:
        self._fields, self._split, self._may_pad, self._rank = fields, split or "", pad, rank
        self._multiple = length_multiple(rank.topology, split) if split else 1
        self._entries = [Entry.of(*leaf, fields) for leaf in signature if leaf[1] is not None]
        self._by_path = {entry.path: entry for entry in self._entries}
        self._has_boundaries = bool(split) and any(e.name in names.BOUNDARIES for e in self._entries)
        self._models: dict[str, Entry] = {}
        if self._multiple > 1:
            for path, shape, kind in signature:
                if shape is None:
                    describe.check_other_value(path, kind, fields)
            self._describe()
        self._hf_parents = [e.path[:-1] for e in self._entries if self._is_hf_labels(e)]
        self._matrices = [e for e in self._entries if e.is_attention_matrix and e.shape[-1] > 1]
        self._routed = self._route(self._entries)
        self._work: Work | None = None
        if not self._has_boundaries and not self._hf_parents:
            layouts = self._layouts(None)
            # Padding needs index arrays as long as the sequence, which a cache should not hold.
            if not any(layout.is_padded for layout in layouts.values()):
                self._work = self._assign(self._routed, layouts, [])

    def work(self, values: Leaves) -> Work:
        """The work for this batch. Keys that the cut adds or changes are written into `values`."""
        if self._work is not None:
            return self._work
        found = self._documents(values)
        keeps_tail = found is not None and self._tail_would_be_lost(found)
        if keeps_tail and not self._models:
            self._describe()
        layouts = self._layouts(found) if self._multiple > 1 or keeps_tail else {}
        if self._rank.topology.cp == 1 and not keeps_tail and not any(one.is_padded for one in layouts.values()):
            return self._assign(self._routed, {}, [])
        for sequence, layout in layouts.items():
            if layout.is_padded or layout.merged_rows > 1:
                self._check_reshaping(sequence, layout)
        new = self._new_values(values, found, layouts)
        if not new:
            return self._assign(self._routed, layouts, [])
        added = [path for path in new if path not in values]
        values |= new
        entries = self._by_path | {p: self._new_entry(p, v) for p, v in new.items() if isinstance(v, Tensor)}
        return self._assign(self._route(entries.values()), layouts, added)

    def _new_values(self, values: Leaves, found: Documents | None, layouts: dict[str, Layout]) -> Leaves:
        """What must be added or replaced before the cut: shifted labels, positions, boundaries, masks."""
        new = self._hf_keys(values, found) if self._rank.topology.cp > 1 else {}
        if found is not None:
            layout = layouts[""]
            if layout.is_padded or layout.merged_rows > 1 or found.has_tail or not self._has_boundaries:
                new |= documents.rewritten(values, self._models[""].path[:-1], layout.padded, found.real)
        for entry in self._matrices:
            if (layout := layouts[entry.field.sequence]).is_padded:
                padding = int(layout.padded.sum() - layout.lengths.sum())
                new[entry.path] = F.pad(values[entry.path], (0, padding), value=entry.field.pad)
        return new

    def _describe(self) -> None:
        for sequence in dict.fromkeys(entry.field.sequence for entry in self._entries):
            members = [entry for entry in self._entries if entry.field.sequence == sequence]
            if (model := describe.reference(members)) is not None:
                describe.find_sequence_dims(members, model)
                self._models[sequence] = model
        if not self._models or (self._has_boundaries and "" not in self._models):
            seen = ", ".join(map(str, self._entries)) or "no tensor at all"
            raise BatchError(
                f"The batch has no sequence to cut: found {seen}. Name the [B, S] tensor 'tokens', or "
                f"declare it: {fix(('name',), 'seq_dim=1')}. If the model cuts for itself: DataStep(split=None)."
            )

    def _is_hf_labels(self, entry: Entry) -> bool:
        parent = entry.path[:-1]
        beside_ids = (*parent, "input_ids") in self._by_path and (*parent, "loss_mask") not in self._by_path
        return entry.path[-1:] == ("labels",) and entry.dim == 1 and len(entry.shape) == 2 and beside_ids

    def _documents(self, values: Leaves) -> Documents | None:
        hf_positions = [
            values[entry.path]
            for parent in self._hf_parents
            if (entry := self._by_path.get((*parent, "position_ids")))
            and entry.shape[:-1] == (1,)
            and (*parent, "attention_mask") not in self._by_path
        ]
        found: Documents | None
        if self._has_boundaries:
            model = self._models.get("") or describe.reference(self._entries)
            if model is None or (not self._models and len(model.shape) < 2):
                return None
            found = documents.from_boundaries(values, *model.extent)
        else:
            found = next(filter(None, map(documents.from_positions, hf_positions)), None)
        if found is not None and (self._has_boundaries or len(hf_positions) > 1):
            for position_ids in hf_positions:
                huggingface.check_restarts(position_ids, found)
        return found

    def _tail_would_be_lost(self, found: Documents) -> bool:
        # A stage with no per-token tensor learns the row's length from the boundaries alone.
        piped = self._rank.topology.pp > 1
        return found.has_tail and piped and not any(entry.name in names.POSITIONS for entry in self._entries)

    def _layouts(self, found: Documents | None) -> dict[str, Layout]:
        layouts = {}
        for sequence, model in self._models.items():
            rows, length = model.extent
            packed = found is not None and not sequence
            lengths = found.lengths if found and packed else np.array([length])
            layouts[sequence] = Layout.of(lengths, self._rank.topology, self._split, packed=packed, rows=rows)
        return layouts

    def _check_reshaping(self, sequence: str, layout: Layout) -> None:
        members = [entry for entry in self._entries if entry.field.sequence == sequence]
        matrices = [entry for entry in members if entry in self._matrices]
        if layout.packed and matrices:
            raise BatchError(
                f"{matrices[0]} cannot follow packed rows that are padded or joined. The boundaries keep "
                "documents apart, so drop the mask."
            )
        if layout.merged_rows > 1:
            self._check_merging(members, layout.merged_rows)
        if layout.is_padded and (reason := self._why_not_pad(members, matrices)):
            odd = layout.lengths[layout.lengths != layout.padded][0] if self._split == "zigzag" else None
            what = f"a document of length {odd}" if layout.packed and odd else f"length {layout.lengths.sum()}"
            raise BatchError(
                f"'{dotted(self._models[sequence].path)}' has {what}, and this layout needs a multiple of "
                f"{self._multiple}. Pad to that in the dataset; the step cannot, because {reason}."
            )

    def _check_merging(self, members: list[Entry], rows: int) -> None:
        if self._rank.topology.fixed_shapes:
            raise BatchError(
                f"{self._models['']} holds {rows} packed rows, which the cut joins into one, but this "
                "pipeline's shapes are fixed in advance. Use a microbatch size of 1."
            )
        for entry in members:
            if entry.dim and entry.shape[entry.dim - 1] not in (1, rows):
                raise BatchError(
                    f"{entry} cannot be joined into one packed row: its {rows} rows must be the axis just "
                    "before the sequence. Reorder it, or use a microbatch size of 1."
                )

    def _why_not_pad(self, members: list[Entry], matrices: list[Entry]) -> str | None:
        if not self._may_pad:
            return "it was built with pad=False"
        if self._rank.topology.fixed_shapes:
            return "this pipeline's shapes are fixed in advance, and the next stage would wait for another"
        if self._has_boundaries and {"text", "padding_mask"} <= {entry.name for entry in members}:
            return "BERT attends both ways, and NeMo's reading of packed rows would let it see the padding"
        weighted = any(entry.name == "loss_mask" and entry.dim is not None for entry in self._entries)
        labelled = any(
            e.name in names.LABELS and e.dim is not None and (*e.path[:-1], "input_ids") in self._by_path
            for e in self._entries
        )
        if not weighted and not labelled:
            return "nothing would mark the padding as weightless (a per-token 'loss_mask' would)"
        for entry in matrices:
            if entry.field.pad is None:
                example = fix(entry.path, "seq_dim='auto', pad=True")
                return f"it does not know which value hides a token in {entry} (if True does: {example})"
        for entry in members:
            if entry.dim is not None and not _can_hold(entry.dtype, fill := _fill(entry)):
                return f"{entry} is {entry.dtype}, which cannot hold the padding value {fill}"
        return None

    def _hf_keys(self, values: Leaves, found: Documents | None) -> Leaves:
        new: Leaves = {}
        for parent in self._hf_parents:
            labels = self._by_path[(*parent, "labels")]
            own = None if labels.field.sequence else found
            if not _can_hold(labels.dtype, names.IGNORE_INDEX):
                raise BatchError(f"{labels} is {labels.dtype}, which cannot hold -100. Use torch.int64.")
            if (*parent, "shift_labels") not in self._by_path:
                new[(*parent, "shift_labels")] = huggingface.shifted(values[labels.path], own)
            if (*parent, "position_ids") not in self._by_path:
                new[(*parent, "position_ids")] = huggingface.positions(labels.shape, own)
        return new

    def _new_entry(self, path: Path, tensor: Tensor) -> Entry:
        entry = Entry.of(path, tensor.shape, tensor.dtype, self._fields)
        if name_of(path) in ("shift_labels", "position_ids"):
            labels = self._by_path[(*path[:-1], "labels")].field
            on = labels.on if entry.name == "shift_labels" else entry.field.on
            entry.field, entry.dim = Field(on=on, seq_dim=1, sequence=labels.sequence), 1
        elif entry.is_attention_matrix:
            entry.dim = self._by_path[path].dim
        return entry

    def _route(self, entries: Collection[Entry]) -> tuple[list[Entry], list[Path]]:
        """The entries that this rank needs, and the paths of the others."""
        needed = [entry for entry in entries if entry.field.needed_on(self._rank)]
        return needed, [entry.path for entry in entries if not entry.field.needed_on(self._rank)]

    def _assign(self, routed: tuple[list[Entry], list[Path]], layouts: dict[str, Layout], added: list[Path]) -> Work:
        cp_size, cp_rank = self._rank.topology.cp, self._rank.cp
        owned = {s: lay.owned(cp_rank) for s, lay in layouts.items() if lay.packed or lay.is_padded}
        (needed, unneeded), pieces = routed, []
        for entry in needed:
            cut: Cut | None = None
            sequence = entry.field.sequence
            if entry.dim is not None and sequence in owned:
                rows = layouts[sequence].merged_rows
                cut = TokenCut(entry.shape, entry.dim, owned[sequence], _fill(entry), rows)
            elif entry.dim is not None and cp_size > 1:
                cut = ChunkCut(entry.shape, entry.dim, self._split, cp_size, cp_rank)
            read_later = entry.name in names.BOUNDARIES or entry.name == "position_ids"
            pieces.append(Piece(entry.path, cut, entry.field.host, read_later))
        return Work(pieces, unneeded, added, layouts.get(""))


def _fill(entry: Entry) -> float | None:
    if entry.field.pad is not None:
        return entry.field.pad
    if entry.name in names.POSITIONS:
        return None
    return names.IGNORE_INDEX if entry.name in names.LABELS else 0


def _can_hold(dtype: torch.dtype, value: float | None) -> bool:
    if value is None or dtype.is_floating_point or dtype.is_complex:
        return True
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
