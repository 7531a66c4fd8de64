"""Check a user's sample, and lay several end to end as one row."""

from __future__ import annotations

import array
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.packing.items import Kind, checksum_of_item, checksum_of_tokens, members_of
from nemo_datastep.step import names
from nemo_datastep.step.field import IGNORE_INDEX

Row = dict[str, object]
_FILLER_TOKENS = 2
_MAXIMA = "max_length_q", "max_length_k"


@dataclass(frozen=True)
class Sample:
    """`per_token` has the tokens under the key `ids`, and their `labels`."""

    index: int
    ids: str
    per_token: dict[str, Tensor]
    per_sample: dict[str, object]

    def __len__(self) -> int:
        return len(self.per_token[self.ids])

    def part(self, start: int, stop: int) -> Sample:
        return Sample(self.index, self.ids, {k: v[start:stop] for k, v in self.per_token.items()}, self.per_sample)

    def checksum(self) -> int:
        """Of its ids, its labels and which of them count. Stored states hold it, so it must not change."""
        labels, weights = self.per_token.get("labels"), self.per_token.get(names.WEIGHTS)
        whole_labels = None if labels is None or labels.is_floating_point() else labels.cpu().numpy()
        crc = checksum_of_tokens(self.per_token[self.ids].cpu().numpy(), whole_labels)
        return crc if weights is None else zlib.crc32((weights != 0).cpu().numpy().tobytes(), crc)

    def has_target(self) -> bool:
        """Whether any token is trained on, in the reading that its names stand for."""
        labels, weights = self.per_token.get("labels"), self.per_token.get(names.WEIGHTS)
        if labels is None or labels.ndim > 1:  # These are no next tokens, so only the user's loss knows.
            return True
        counts = labels != IGNORE_INDEX
        if weights is not None:
            return weights.ndim > 1 or bool((counts & (weights != 0)).any())
        is_unshifted = self.ids in names.HUGGING_FACE_INPUTS  # Then the first label is no token's target.
        return bool(counts[1:].any() if is_unshifted else counts.any())

    def check_keys(self, other: Sample) -> None:
        if self._keys() != other._keys():
            raise BatchError(
                f"Sample {self.index} has the keys {self._keys()}, and sample {other.index} has {other._keys()}, with "
                "the shape of each token's value. Give all the same."
            )

    def _keys(self) -> dict[str, object]:
        shapes = {key: list(values.shape[1:]) for key, values in self.per_token.items()}
        return shapes | dict.fromkeys(self.per_sample, "for the whole sample")


@dataclass(frozen=True)
class Item:
    kind: Kind
    samples: list[Sample]

    def checksum(self) -> int:
        return checksum_of_item(self.kind, [sample.checksum() for sample in self.samples])


def checked_item(given: object, index: int, per_sample: Collection[str]) -> Item:
    kind, members = members_of(given)
    return Item(kind, [_checked(member, index, per_sample) for member in members])


def _checked(given: object, index: int, per_sample: Collection[str]) -> Sample:
    """A list, array or tensor of numbers has one for each token, unless its key is in `per_sample`."""
    ids = next((name for name in reversed(names.GPT_INPUTS) if isinstance(given, Mapping) and name in given), None)
    if ids is None or not isinstance(given, Mapping):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"the type {type(given).__name__}"
        raise BatchError(f"Sample {index} has {found}. A sample is a dict with one of {list(names.GPT_INPUTS)}.")
    per_token, whole = {}, {}
    for key, value in given.items():
        if key in names.BOUNDARIES:
            raise BatchError(f"Sample {index} has '{key}', so it is packed already. Give each document as a sample.")
        numbers = None if key in per_sample or key in names.MEDIA else _as_numbers(value, key, index)
        if key in names.GPT_INPUTS and key != ids and (numbers is not None or isinstance(value, Number)):
            raise BatchError(f"Sample {index} has both '{ids}' and '{key}', which are names for token ids. Drop one.")
        if numbers is not None:
            per_token[key] = numbers
        elif value is not None or key not in names.CONVENTIONS:
            whole[key] = value
    tokens = per_token.get(ids)
    if tokens is None or tokens.ndim != 1 or not len(tokens) or tokens.is_floating_point():
        found = repr(given[ids])[:60] if tokens is None else f"{tokens.dtype} {list(tokens.shape)}"
        raise BatchError(f"'{ids}' of sample {index} is {found}. It must be a flat list of one or more token ids.")
    for key, values in per_token.items():
        if len(values) != len(tokens):
            raise BatchError(
                f"Sample {index} has {len(tokens)} '{ids}' and {len(values)} '{key}'. If '{key}' is not meant to have "
                f"a value for each token: PackedLoader(per_sample=['{key}'])."
            )
    if (mask := per_token.pop("attention_mask", None)) is not None and (mask.ndim > 1 or not mask.all()):
        raise BatchError(f"Sample {index} is padded, or has a square 'attention_mask'. Give its tokens alone.")
    per_token[ids] = tokens.long()
    if "labels" in per_token and not per_token["labels"].is_floating_point():
        per_token["labels"] = per_token["labels"].long()
    elif "labels" not in per_token and "labels" not in whole:
        per_token["labels"] = _next_tokens(per_token, ids, index)
    return Sample(index, ids, per_token, whole)


def _as_numbers(value: object, key: str, index: int) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.ndim else None
    first = value
    while _is_list(first) and len(first):
        first = next((item for item in first if item is not None), None)
    is_for_tokens = key in (*names.TARGETS, *names.POSITIONS, *names.MASKS)
    if not _is_list(value) or not (is_for_tokens or isinstance(first, (Number, np.bool_, Tensor))):
        return None
    try:
        numbers = np.array(value)
        wide = numbers.dtype.kind == "u" and numbers.itemsize > 1  # torch can do little with these
        tensor = torch.from_numpy(numbers.astype(np.int64) if wide else numbers)
    except (TypeError, ValueError) as error:
        raise BatchError(
            f"'{key}' of sample {index} is no list of numbers of one shape. If it is meant for the whole sample: "
            f"PackedLoader(per_sample=['{key}'])."
        ) from error
    return tensor.float() if tensor.dtype is torch.float64 and not isinstance(value, np.ndarray) else tensor


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, (list, tuple, range, array.array)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _next_tokens(per_token: dict[str, Tensor], ids: str, index: int) -> Tensor:
    """Labels in the reading that the sample's names stand for."""
    tokens, weights = per_token[ids], per_token.pop(names.WEIGHTS, None)
    is_unshifted = ids in names.HUGGING_FACE_INPUTS
    if weights is None:
        return tokens if is_unshifted else torch.cat([tokens[1:], tokens.new_full([1], IGNORE_INDEX)])
    if not is_unshifted or not ((weights == 0) | (weights == 1)).all():
        raise BatchError(f"Sample {index} has a '{names.WEIGHTS}' and no 'labels' for it to weigh. Add them.")
    return tokens.masked_fill(weights == 0, IGNORE_INDEX)


def joined(documents: Sequence[Sample]) -> Row:
    """One row, [1, T], with boundaries in the dialect of the samples' names."""
    first, lengths = documents[0], torch.tensor([len(document) for document in documents])
    for document in documents:
        document.check_keys(first)
    per_token = {key: torch.cat([one.per_token[key] for one in documents]) for key in first.per_token}
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    starts, longest = bounds[:-1], int(lengths.max())
    per_token.setdefault("position_ids", torch.arange(int(bounds[-1])) - starts.repeat_interleave(lengths))
    if first.ids not in names.HUGGING_FACE_INPUTS and names.WEIGHTS not in per_token and "labels" in per_token:
        # Under Megatron's names, only a `loss_mask` lets the data step pad the documents for CP.
        labels = per_token["labels"]
        per_token[names.WEIGHTS] = (labels != IGNORE_INDEX).reshape(len(labels), -1).any(dim=1).float()
    row: Row = {key: values[None] for key, values in per_token.items()}
    row |= {key: _stacked([one.per_sample[key] for one in documents]) for key in first.per_sample}
    if first.ids not in names.HUGGING_FACE_INPUTS:
        return row | {"cu_seqlens": bounds.int()[None], "max_seqlen": torch.tensor([longest], dtype=torch.int32)}
    if "labels" in per_token and names.WEIGHTS not in per_token:
        labels = per_token["labels"]
        # A model that shifts the whole row would make a document's first token the target of the one before.
        labels[starts[torch.tensor([_starts_with_its_token(one) for one in documents])]] = IGNORE_INDEX
    return row | {"cu_seq_lens_q": bounds.int(), "cu_seq_lens_k": bounds.int()} | dict.fromkeys(_MAXIMA, longest)


def _starts_with_its_token(document: Sample) -> bool:
    """And is not shifted, with a first token that happens to come twice."""
    labels, tokens = document.per_token["labels"], document.per_token[document.ids]
    if labels.ndim > 1 or labels[0] != tokens[0]:
        return False
    is_ignored = labels == IGNORE_INDEX
    return bool(((labels == tokens) | is_ignored).all() or not ((labels[:-1] == tokens[1:]) | is_ignored[:-1]).all())


def filler_like(sample: Sample) -> Row:
    """A row with the same keys, no sample and no target."""
    per_token = {key: v.new_zeros(_FILLER_TOKENS, *v.shape[1:]) for key, v in sample.per_token.items()}
    for name in per_token.keys() & names.LABELS:
        per_token[name].fill_(IGNORE_INDEX)
    per_token.pop("position_ids", None)
    nothing = {key: _stacked([value])[:0] for key, value in sample.per_sample.items()}
    return joined([Sample(sample.index, sample.ids, per_token, {})]) | nothing


def _stacked(values: list[object]) -> Tensor | list[object]:
    if all(isinstance(value, (Number, np.bool_)) or getattr(value, "ndim", None) == 0 for value in values):
        with suppress(TypeError):  # numbers that no tensor holds
            return torch.from_numpy(np.array(values))
    return values
