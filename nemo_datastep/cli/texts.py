"""The described texts of the captured batches as arrays, and the samples in them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nemo_datastep.step.description import Description
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import on_host
from nemo_datastep.step.tree import Leaves, dotted


@dataclass(frozen=True, eq=False)
class Text:
    """All arrays are [B, S], but `edges`, where documents or rows start and end, counted through all rows.

    labels: -100 where they weigh nothing. The attention mask does not count, since a transformers model's loss
        ignores it.
    shifted: `labels[i]` is the target at position i. Otherwise that is `labels[i + 1]`.
    """

    batch: int
    description: Description
    ids: np.ndarray
    real: np.ndarray
    edges: np.ndarray
    labels: np.ndarray | None
    shifted: bool
    positions: np.ndarray | None

    @classmethod
    def of(cls, batch: int, values: Leaves, description: Description) -> Text | None:
        """`None` without a table of token ids."""
        keys, rows = description.keys, description.rows
        tensors = keys.pick(values)
        if (ids := tensors.per_token(tensors.tokens)) is None or ids.is_floating_point() or not ids.numel():
            return None
        given = tensors.per_token(tensors.shift_labels)
        table = tensors.per_token(tensors.labels) if given is None else given
        labels = None if table is None or table.is_floating_point() else on_host(table.long())
        weights = tensors.per_token(tensors.weights)
        if labels is not None and weights is not None and (given is None or description.targets.shifted):
            labels = np.where(on_host(weights) == 0, IGNORE_INDEX, labels)
        if not keys.hugging_face and tensors.mask is not None and tensors.mask.dtype is torch.bool:
            rows = dataclasses.replace(rows, keep=None)  # True may as well hide a token
        lengths = np.full(len(ids), ids.shape[1]) if rows.documents is None else rows.documents.lengths
        positions = None if (table := tensors.per_token(tensors.positions)) is None else on_host(table)
        edges, shifted = np.append(0, lengths.cumsum()), given is not None or description.targets.shifted
        return cls(batch, description, on_host(ids.long()), rows.real(), edges, labels, shifted, positions)

    @property
    def name(self) -> str:
        return dotted(self.description.keys.tokens or ())

    def samples(self) -> Iterator[Sample]:
        real, width = self.real.ravel(), self.ids.shape[1]
        for start, stop in zip(self.edges[:-1].tolist(), self.edges[1:].tolist(), strict=True):
            if len(at := np.flatnonzero(real[start:stop])):
                yield Sample(self, start // width, start % width + at)


@dataclass(frozen=True, eq=False)
class Sample:
    """A document or a row, without its padding. `columns` are its tokens' places in the row."""

    text: Text
    row: int
    columns: np.ndarray

    @property
    def ids(self) -> np.ndarray:
        return self.text.ids[self.row, self.columns]

    @property
    def targets(self) -> np.ndarray:
        """What a next-token loss asks for at each position, or -100."""
        if self.text.labels is None:
            return np.full(len(self.columns), IGNORE_INDEX)
        labels = self.text.labels[self.row, self.columns]
        return labels if self.text.shifted else np.append(labels[1:], IGNORE_INDEX)

    @property
    def trained(self) -> np.ndarray:
        """True on the tokens that the position before them is asked for."""
        return np.append(False, self.targets[:-1] != IGNORE_INDEX)

    def compare(self, ahead: int) -> tuple[np.ndarray, np.ndarray]:
        """The trained positions that have a token so far ahead, and whether each one's target is that token."""
        targets = self.targets
        at = np.flatnonzero(targets != IGNORE_INDEX)
        at = at[(at + ahead >= 0) & (at + max(ahead, 1) < len(targets))]
        return at, targets[at] == self.ids[at + ahead]


class _Run(NamedTuple):
    sample: Sample
    token: int
    columns: np.ndarray
    is_last: bool


def with_unmarked_padding(texts: Sequence[Text]) -> list[Text]:
    """Padding that no mask shows: one id, repeated at samples' ends to differing lengths, and hardly elsewhere."""
    texts = [_without_single_slots_at_the_end(text) for text in texts]
    samples = [sample for text in texts for sample in text.samples()]
    runs = [run for sample in samples for run in _runs_at_the_ends(sample)]
    repeats: Counter[int] = Counter()
    for run in runs:
        if 2 < len(run.columns) < run.sample.text.ids.shape[1]:
            repeats[run.token] += len(run.columns) - 1
    if not repeats:
        return list(texts)
    ((token, count),) = repeats.most_common(1)
    runs = [run for run in runs if run.token == token]
    lengths = [len(run.columns) for run in runs if len(run.columns) > 1]
    everywhere = sum(int(((one.ids[1:] == token) & (one.ids[:-1] == token)).sum()) for one in samples)
    inside = everywhere - sum(lengths) + len(lengths)
    differ = len(lengths) < len(samples) or len(set(lengths)) > 1
    if count < max(4, 5 * inside, 0.8 * repeats.total()) or not differ:
        return list(texts)
    real = {text: text.real.copy() for text in texts}
    for sample, _, columns, is_last in runs:
        # The first of a last run may be the end token, and a single one at the start the start token.
        is_token = sample.trained[-len(columns)] if is_last else len(columns) == 1
        real[sample.text][sample.row, columns[int(is_token) :]] = False
    return [dataclasses.replace(text, real=real[text]) for text in texts]


def _without_single_slots_at_the_end(text: Text) -> Text:
    """Positions that are padded with 0 make each slot of the padding a document."""
    is_single = np.repeat(np.diff(text.edges) == 1, np.diff(text.edges)).reshape(text.ids.shape)
    padding = np.logical_and.accumulate((is_single & (text.ids == text.ids[:, -1:]))[:, ::-1], axis=1)[:, ::-1]
    return dataclasses.replace(text, real=text.real & ~(padding & (padding.sum(axis=1, keepdims=True) > 1)))


def _runs_at_the_ends(sample: Sample) -> Iterator[_Run]:
    ids = sample.ids
    changes = np.flatnonzero(ids[1:] != ids[:-1]) + 1
    yield _Run(sample, int(ids[-1]), sample.columns[changes[-1] if len(changes) else 0 :], True)
    if len(changes):
        yield _Run(sample, int(ids[0]), sample.columns[: changes[0]], False)
