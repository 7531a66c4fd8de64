"""`check_step`: compare what a step gives each rank with what it gives one plain process."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names, tree
from nemo_datastep.step.data_step import DataStep, unwrap
from nemo_datastep.step.description import Description, describe
from nemo_datastep.step.documents import Documents
from nemo_datastep.step.field import IGNORE_INDEX, Field
from nemo_datastep.step.layout import Layout
from nemo_datastep.step.names import Entry
from nemo_datastep.step.share import Share
from nemo_datastep.step.targets import shift_labels
from nemo_datastep.testing import trace
from nemo_datastep.testing.resumes import same
from nemo_datastep.testing.trace import Anchor, Run, Step
from nemo_datastep.topology import Rank, Topology

_OWN_SPLIT: Any = object()


@dataclass(frozen=True)
class Fault:
    """`kind` is one of: raises, changed input, missing, lost, doubled, layout, misaligned, cut metadata."""

    kind: str
    key: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {f'{self.key!r} ' if self.key else ''}{self.detail}"


class StepFaults(AssertionError):
    def __init__(self, faults: list[Fault]) -> None:
        super().__init__("\n".join(["The data step is wrong:", *(f"  {fault}" for fault in faults)]))
        self.faults = faults


def check_step(step: Step, batch: object, topology: Topology, *, split: str | None = _OWN_SPLIT) -> None:
    """Run `step` on `batch` as every kind of rank, and raise an `AssertionError` that lists its `.faults`.

    `split` is the layout that the model expects: a `DataStep`'s own, and otherwise "zigzag".
    """
    if faults := Audit(step, batch, topology, split).faults:
        raise StepFaults(faults)


class Audit:
    """A step's faults on one batch, and what was seen on the way: each rank's tensors and tokens."""

    def __init__(
        self, step: Step, item: object, topology: Topology, split: str | None = _OWN_SPLIT, whole_only: bool = False
    ) -> None:
        self._step, self._topology, self._fields = step, topology, trace.fields_of(step)
        self._split = (step.split if isinstance(step, DataStep) else "zigzag") if split is _OWN_SPLIT else split
        self._labels = step.labels if isinstance(step, DataStep) else "auto"
        self._found: dict[tuple[str, str], Fault] = {}
        self.tensors: dict[Rank, list[Entry]] = {}
        self.last_stage: dict[int, Run] = {}
        self.places: dict[str, list[np.ndarray]] = {}  # by sequence and CP rank, as `trace.places` gives them
        self.anchors: dict[str, Anchor] = {}
        self.layout: Layout | None = None  # of the main sequence, if the step follows it
        self.documents: Documents | None = None
        self.descriptions: list[Description] = []  # of the plain process's result
        self._transposed: list[tree.Path] = []
        with suppress(Exception):  # a step that fails is reported by the runs below
            self._transposed = trace.transposed_keys(step, item)
        self.whole = self._run(item, Rank())
        if self.whole is not None:
            self.descriptions = self._describe(self.whole.values)
            if not whole_only:
                self._audit(item, self.whole)

    @property
    def faults(self) -> list[Fault]:
        return list(self._found.values())

    def _report(self, kind: str, path: tree.Path | str, detail: str) -> None:
        key = path if isinstance(path, str) else tree.dotted(path)
        self._found.setdefault((kind, key), Fault(kind, key, detail))  # the first rank stands for the rest

    def _run(self, item: object, rank: Rank) -> Run | None:
        try:
            run = trace.run_as(self._step, item, rank)
        except Exception as error:
            self._report("raises", "", f"{type(error).__name__} on rank {rank}: {error}")
            return None
        if run.changed:
            self._report("changed input", run.changed, f"differs after the call on rank {rank}.")
        return run.with_rows_first(self._transposed)

    def _audit(self, item: object, whole: Run) -> None:
        entries = trace.entries_of(whole.values, self._fields)
        self._check_dropped(trace.entries_of(tree.leaves(unwrap(item)), self._fields), entries, whole)
        variants = [(item, whole)]
        try:
            self.documents = Share(whole.batch).part.documents
            if self._split is not None:
                self.anchors, numbered = trace.anchors_of(entries), trace.probe(item, self._fields)
                if (numbered_whole := self._run(numbered, Rank())) is not None:
                    variants.append((numbered, numbered_whole))
                    self._check_transposed(numbered, numbered_whole)
                    self._follow_tokens(numbered, numbered_whole)
        except BatchError as error:
            self._report("raises", "", str(error))
        for number, (given, expected) in enumerate(variants):
            values = self._with_model_inputs(expected.values)
            for rank in trace.kinds_of_rank(self._topology):
                if (run := self._run(given, rank)) is None:
                    continue
                self._compare(values, run, rank)
                if number == 0:
                    self.tensors[rank] = trace.entries_of(run.returned, self._fields)
                    self.last_stage |= {rank.cp: run} if rank.is_last else {}
        if len(self.tensors) == self._topology.stages * self._topology.cp:
            self._check_routing(entries)
            self._check_label_shift(whole.values)
            if self._topology.tp > 1:
                self._check_tp_peers(item)

    def _describe(self, values: tree.Leaves) -> list[Description]:
        try:
            return describe(values, self._fields, self._labels)
        except BatchError:  # boundaries that only the model can read
            return []

    def _check_dropped(self, given: list[Entry], returned: list[Entry], whole: Run) -> None:
        if given and not returned:
            kind = type(whole.batch).__name__
            self._report("missing", "", f"The step returns a {kind} in which no tensor is found. Return a dict.")
        kept = {entry.path for entry in returned}
        renames = not kept <= {entry.path for entry in given}  # then an absent key may live on under another name
        for entry in given:
            matters = entry.field is names.UNKNOWN or entry.name in names.TOKENS + names.TARGETS + names.BOUNDARIES
            if matters and entry.path not in kept and (not renames or whole.values.get(entry.path, 0) is None):
                self._report("missing", entry.path, "is dropped on every rank.")

    def _check_transposed(self, numbered: object, whole: Run) -> None:
        given = tree.leaves(unwrap(numbered))
        for path in self._transposed:
            before, after = given.get(path), whole.values[path]
            if not isinstance(before, Tensor) or before.shape != after.shape or torch.equal(before, after.to(before)):
                continue
            if torch.equal(before.flatten(), whole.returned[path].flatten().to(before)):
                self._report("misaligned", path, "is reshaped to [S, B], which mixes the rows. Transpose it.")

    def _check_tp_peers(self, item: object) -> None:
        for rank, entries in self.tensors.items():
            if not rank.cp and (run := self._run(item, peer := replace(rank, tp=1))):
                for entry in entries:
                    if run.values.get(entry.path) is None:
                        self._report("missing", entry.path, f"is needed on rank {peer}, which does not get it.")

    def _check_routing(self, entries: list[Entry]) -> None:
        has = {rank: {entry.path for entry in own} for rank, own in self.tensors.items()}
        for entry in entries:
            field, declared = entry.field, entry.declared
            # Only the embedding reads plain positions and images; where else they go is the step's business.
            if not declared and (entry.name in names.MEDIA or (entry.name in names.POSITIONS and len(entry.shape) < 3)):
                field = Field(on=("first", "mtp"))
            lacking = [rank for rank in has if field.needed_on(rank) and entry.path not in has[rank]]
            if lacking and (field is not names.UNKNOWN or len(lacking) == len(has)):
                self._report("missing", entry.path, f"is needed on rank {lacking[0]}, which does not get it.")

    def _check_label_shift(self, whole: tree.Leaves) -> None:
        for description in self.descriptions:
            keys, piece = description.keys, self.last_stage[0].values
            tensors, own = keys.pick(whole), keys.pick(piece)
            labels, tokens = tensors.per_token(tensors.labels), tensors.per_token(tensors.tokens)
            if description.targets.shifted or labels is None or tokens is None or own.labels is None:
                continue
            unshifted = ((labels == tokens) | (labels == IGNORE_INDEX)).all()
            is_cut = self._topology.cp > 1 and own.labels.shape != labels.shape
            if unshifted and is_cut and own.shift_labels is None and keys.shift_labels:
                self._report("missing", keys.shift_labels, "is needed: the model would shift 'labels' after the cut.")

    def _follow_tokens(self, numbered: object, whole: Run) -> None:
        for sequence, anchor in self.anchors.items():
            path = anchor.entry.path
            stage = next(
                (r for r in trace.kinds_of_rank(self._topology) if anchor.entry.field.needed_on(r)),
                Rank(self._topology),
            )
            runs = [
                self._run(numbered, self._topology.rank(pp=stage.pp, vp=stage.vp, cp=cp))
                for cp in range(self._topology.cp)
            ]
            pieces = [run.values[path] for run in runs if run and isinstance(run.values.get(path), Tensor)]
            if len(pieces) < len(runs) or any(piece.ndim != len(anchor.entry.shape) for piece in pieces):
                continue  # reported as raised, missing or misaligned
            self.places[sequence] = places = [trace.places(anchor, whole.values[path], piece) for piece in pieces]
            counts = np.bincount(
                np.concatenate([own[own >= 0] for own in places]), minlength=anchor.rows * anchor.length
            )
            for kind, wrong, how in (("lost", counts == 0, "no CP rank"), ("doubled", counts > 1, "several CP ranks")):
                if wrong.any():
                    row, token = divmod(int(wrong.argmax()), anchor.length)
                    self._report(
                        kind,
                        path,
                        f"has {wrong.sum()} token(s) that reach {how}; the first is token {token} of row {row}.",
                    )
            if (counts == 1).all() and runs[0] and self._topology.cp > 1:
                self._check_layout(sequence, anchor, runs[0])

    def _check_layout(self, sequence: str, anchor: Anchor, run: Run) -> None:
        places, packed = self.places[sequence], self.documents if not sequence else None
        slots = sum(own.size if packed else own.shape[1] for own in places)
        lengths, padded = np.array([anchor.length]), np.array([slots])
        if packed:
            own = _documents_or_none(run)
            lengths = packed.lengths
            padded = own.lengths if own and len(own.lengths) == len(lengths) else lengths
        layout = Layout(str(self._split), self._topology.cp, lengths, padded, bool(packed))
        for cp, found in enumerate(places):
            source, beyond = layout.owned(cp)
            expected = source if beyond is None else np.where(beyond == 0, source, -1)
            if not np.array_equal(found.ravel() if packed else found[0], expected):
                inside = " inside each document" if packed and self._split == "zigzag" else ""
                self._report("layout", anchor.entry.path, f"is not cut {self._split}{inside} on CP rank {cp}.")
                return
        self.layout = layout if not sequence else self.layout

    def _with_model_inputs(self, values: tree.Leaves) -> tree.Leaves:
        """A step may add these under CP alone, so the plain process's result has nothing to compare them with."""
        added: tree.Leaves = {}
        for description in self._describe(values):
            keys, rows, tensors = description.keys, description.rows, description.keys.pick(values)
            if keys.hugging_face and keys.shift_labels and (labels := tensors.per_token(tensors.labels)) is not None:
                wide = tensors._replace(labels=labels.long())
                added[keys.shift_labels] = shift_labels(wide, rows, description.targets.shifted)
                if keys.positions:
                    added[keys.positions] = torch.from_numpy(rows.positions(counting_padding=True))
        return added | {path: value for path, value in values.items() if value is not None}

    def _compare(self, expected: tree.Leaves, run: Run, rank: Rank) -> None:
        for entry in trace.entries_of(expected, self._fields):
            whole, piece = expected[entry.path], run.values.get(entry.path)
            if not isinstance(piece, Tensor):
                continue
            shapes = f"{list(whole.shape)} became {list(piece.shape)} on rank {rank}"
            per_token = any(anchor.is_per_token(entry) for anchor in self.anchors.values())
            if self.documents and entry.name in names.BOUNDARIES + names.SUMMARIES:
                own = (
                    None
                    if same(whole, piece) or entry.name not in names.BOUNDARIES
                    else _documents_or_none(run) or False
                )
                if own is False or (own and not np.array_equal(own.real, self.documents.real)):
                    self._report("cut metadata", entry.path, f"{shapes}, and no longer gives the documents.")
            elif per_token and self.places and not self._follows_tokens(whole, piece, rank):
                self._report("misaligned", entry.path, f"{shapes}, and its values are not those of the rank's tokens.")
            elif not per_token and whole.shape != piece.shape and not self._follows_tokens(whole, piece, rank):
                self._report("cut metadata", entry.path, f"{shapes}, but it is not per token.")
            elif entry.field.seq_dim is None and not same(whole, piece):
                self._report("cut metadata", entry.path, f"{shapes}, but it must stay as it is.")
            elif (
                per_token
                and entry.name == names.WEIGHTS
                and self.places
                and piece.double().sum() > _real_sum(piece, self.places, entry, rank)
            ):
                self._report("misaligned", entry.path, f"gives weight to padding on rank {rank}.")

    def _follows_tokens(self, whole: Tensor, piece: Tensor, rank: Rank) -> bool:
        """Whether some axis of `piece` holds exactly the values of the rank's own tokens."""
        for sequence, places in self.places.items():
            anchor, own = self.anchors[sequence], places[rank.cp]
            joined, real = len(own) < anchor.rows, torch.from_numpy(own[0] >= 0)
            index = torch.from_numpy(own[0])[real]
            for dim in (dim for dim, size in enumerate(whole.shape) if size == anchor.length):
                source = whole
                if joined:
                    source, dim = (whole[None], 1) if dim == 0 else (whole, dim)
                    if source.shape[dim - 1] not in (1, anchor.rows):
                        continue
                    rows = (*source.shape[: dim - 1], anchor.rows, *source.shape[dim:])
                    source = source.expand(rows).flatten(dim - 1, dim).unsqueeze(dim - 1)
                if piece.ndim != source.ndim or piece.shape[dim] != len(real):
                    continue
                found = piece.index_select(dim, real.nonzero().ravel())
                if dim < found.ndim - 1 and source.shape[-1] == anchor.length:
                    found = found[..., : anchor.length]  # a mask's keys grow with padding
                if same(found, source.index_select(dim, index % source.shape[dim])):
                    return True
        return False


def _documents_or_none(run: Run) -> Documents | None:
    try:
        return Share(run.batch).part.documents
    except BatchError:
        return None


def _real_sum(weights: Tensor, places: dict[str, list[np.ndarray]], entry: Entry, rank: Rank) -> Tensor:
    own = places.get(entry.field.sequence)
    if own is None or own[rank.cp].shape != weights.shape:
        return weights.double().sum()
    return weights.double().masked_fill(torch.from_numpy(own[rank.cp] < 0), 0).sum()
