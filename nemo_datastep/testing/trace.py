"""Run any data step as every kind of rank, and follow the tokens through it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, ValuesView
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep import testing
from nemo_datastep.feed.randomness import OwnRandomness
from nemo_datastep.step import axes, names, tree
from nemo_datastep.step.data_step import DataStep, is_pure, unwrap
from nemo_datastep.step.description import flat_texts
from nemo_datastep.step.field import Field
from nemo_datastep.step.names import Entry
from nemo_datastep.testing.resumes import first_difference, snapshot
from nemo_datastep.topology import Rank, Topology

Step = Callable[[Iterator[Any]], object]


@dataclass
class Run:
    """One call of the step: its result by path, and the first key of the input that it changed.

    What it `returned` as [S, B] is [B, S] in `batch` and `values`.
    """

    batch: object
    values: tree.Leaves
    changed: str | None
    returned: tree.Leaves

    def with_rows_first(self, transposed: Collection[tree.Path]) -> Run:
        turned = {
            path: value.transpose(0, 1)
            for path in transposed
            if isinstance(value := self.values.get(path), Tensor) and value.ndim > 1
        }
        values = self.values | turned
        return replace(self, batch=tree.rebuild(self.batch, values, []), values=values) if turned else self


def run_as(step: Step, item: object, rank: Rank) -> Run:
    rank = replace(rank, device="cpu")
    if is_pure(step):  # it changes no input, which spares a copy of the batch for each of many ranks
        result = step(iter([item]), rank=rank)  # type: ignore[call-arg]
        return Run(result, values := leaves_of(result, fields_of(step)), None, values)
    given = copy.deepcopy(item)
    before = snapshot(unwrap(given))
    with testing.as_rank(rank), OwnRandomness(0, watched=False):
        result = step(iter([given]))
    if isinstance(result, ValuesView):  # as Megatron-LM's get_batch returns it
        result = tuple(result)
    values = leaves_of(result, fields_of(step))
    return Run(result, values, first_difference(tree.leaves(unwrap(given)), before), values)


def transposed_keys(step: Step, item: object) -> list[tree.Path]:
    """The keys that the step returns with the sequence first, where the batch had the rows first."""
    fields = fields_of(step)
    anchor = anchors_of(entries_of(leaves_of(unwrap(item), fields), fields)).get("")
    if is_pure(step) or anchor is None or anchor.dim != 1:
        return []
    numbered = probe(item, fields)
    given = [value for value in leaves_of(unwrap(numbered), fields).values() if isinstance(value, Tensor)]

    def is_given(tensor: Tensor) -> bool:
        return any(one.shape == tensor.shape and bool((one == tensor).all()) for one in given)

    return [
        path
        for path, value in run_as(step, numbered, Rank()).values.items()
        if isinstance(value, Tensor) and value.shape[:2] == (anchor.length, anchor.rows) and not is_given(value)
        if anchor.rows != anchor.length or is_given(value.transpose(0, 1))
    ]


def leaves_of(batch: object, fields: Mapping[str, Field]) -> tree.Leaves:
    """With jagged texts as one row, which is how they are cut."""
    return flat_texts(tree.leaves(batch), fields)[0]


def kinds_of_rank(topology: Topology) -> list[Rank]:
    """TP peers get the same share and DP ranks get other batches, so stage and CP rank tell all apart."""
    size = topology
    return [size.rank(pp=pp, vp=vp, cp=cp) for vp in range(size.vp) for pp in range(size.pp) for cp in range(size.cp)]


def fields_of(step: Step) -> Mapping[str, Field]:
    return step.fields if isinstance(step, DataStep) else {}


def entries_of(values: tree.Leaves, fields: Mapping[str, Field]) -> list[Entry]:
    return [entry for entry in names.entries_of(names.signature(values), fields) if entry.is_tensor]


@dataclass
class Anchor:
    """The tensor that stands for one sequence: `rows` by `length` tokens, the latter on axis `dim`."""

    entry: Entry
    rows: int
    length: int
    dim: int

    def numbers(self, tensor: Tensor) -> np.ndarray:
        """One value for each token, as [rows, length]."""
        tokens_second = tensor[None] if self.dim == 0 else tensor.movedim(self.dim, 1)
        return tokens_second[..., None].flatten(2)[..., 0].double().numpy()

    def is_per_token(self, entry: Entry) -> bool:
        if entry.field.seq_dim is None or entry.field.sequence != self.entry.field.sequence:
            return False
        if entry.name in names.POSITIONS:
            return entry.shape[-1:] == (self.length,)
        if entry.is_attention_matrix:
            return entry.shape[-2] == self.length
        lead = axes.leading_shape(self.entry)
        return entry is self.entry or entry.shape[: len(lead)] == lead


def anchors_of(entries: list[Entry]) -> dict[str, Anchor]:
    anchors = {}
    for sequence in dict.fromkeys(entry.field.sequence for entry in entries):
        if entry := axes.reference([one for one in entries if one.field.sequence == sequence]):
            rows, length = axes.extent(entry)
            anchors[sequence] = Anchor(entry, rows, length, axes.sequence_dim(entry))
    return anchors


def probe(item: object, fields: Mapping[str, Field]) -> object:
    """The batch with a different number, from 1, for each token, in every key that merely carries values."""
    raw = unwrap(item)
    given, values = tree.leaves(raw), leaves_of(raw, fields)
    entries = entries_of(values, fields)
    for anchor in anchors_of(entries).values():
        for entry in filter(anchor.is_per_token, entries):
            if entry is anchor.entry or entry.name not in (*names.POSITIONS, *names.MASKS, names.DOCUMENT_NUMBERS):
                dim = anchor.dim if entry is anchor.entry else min(anchor.dim, 1)
                shape = [1] * len(entry.shape)
                shape[0], shape[dim] = anchor.rows, anchor.length
                dtype = torch.float64 if values[entry.path].is_floating_point() else torch.int64
                numbers = torch.arange(1, 1 + anchor.rows * anchor.length, dtype=dtype)
                if entry.name in names.LABELS:  # neither the tokens nor the next ones, so that any reading fits
                    numbers += 2
                if entry.dtype == torch.bool:  # a pattern with no period, so that every wrong cut shows
                    numbers = (numbers * 0.618034 % 1) < 0.5
                values[entry.path] = numbers.view(shape).expand(entry.shape).contiguous()
    numbered = tree.rebuild(raw, values, [path for path in values if path not in given])
    return (numbered, *item[1:]) if raw is not item and isinstance(item, tuple) else numbered


def places(anchor: Anchor, whole: Tensor, piece: Tensor) -> np.ndarray:
    """For each slot of a probe's piece, the index of its token in the flattened whole; -1 for padding."""
    known, found = anchor.numbers(whole).ravel(), anchor.numbers(piece)
    order = known.argsort()
    index = order[np.searchsorted(known, found, sorter=order).clip(max=len(known) - 1)]
    return np.where(known[index] == found, index, -1)
