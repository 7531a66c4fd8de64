"""Check a user's sample, and lay several end to end as one row."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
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

    def check_keys(self, other: Sample) -> None:
        own, others = ([(sorted(one.per_token), sorted(one.per_sample))] for one in (self, other))
        if own != others:
            raise BatchError(
                f"Sample {self.index} has the keys {own[0]} (for each token, for the whole), and sample {other.index} "
                f"has {others[0]}. Give all the same keys."
            )


def checked(given: object, index: int, per_sample: Collection[str]) -> Sample:
    """A list, array or tensor of numbers has one for each token, unless its key is in `per_sample`."""
    ids = next((name for name in names.GPT_INPUTS if isinstance(given, Mapping) and name in given), None)
    if ids is None or not isinstance(given, Mapping):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"the type {type(given).__name__}"
        raise BatchError(f"Sample {index} has {found}. A sample is a dict with one of {list(names.GPT_INPUTS)}.")
    per_token, whole = {}, {}
    for key, value in given.items():
        if key in names.BOUNDARIES:
            raise BatchError(f"Sample {index} has '{key}', so it is packed already. Give each document as a sample.")
        numbers = None if key in per_sample or key in names.MEDIA else _as_numbers(value, f"'{key}' of sample {index}")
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


def _as_numbers(value: object, what: str) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.ndim else None
    first = value
    while isinstance(first, (list, tuple, range, np.ndarray)) and getattr(first, "ndim", 1) > 0 and len(first):
        first = first[0]
    if first is value or not isinstance(first, (Number, np.bool_, Tensor)):
        return None
    try:
        numbers = np.array(value)
        wide = numbers.dtype.kind == "u" and numbers.itemsize > 1  # torch can do little with these
        tensor = torch.from_numpy(numbers.astype(np.int64) if wide else numbers)
    except (TypeError, ValueError) as error:
        raise BatchError(f"{what} is no list of numbers of one shape.") from error
    return tensor.float() if tensor.dtype is torch.float64 and not isinstance(value, np.ndarray) else tensor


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
    row: Row = {key: values[None] for key, values in per_token.items()}
    row |= {key: _stacked([one.per_sample[key] for one in documents]) for key in first.per_sample}
    if first.ids not in names.HUGGING_FACE_INPUTS:
        return row | {"cu_seqlens": bounds.int()[None], "max_seqlen": torch.tensor([longest], dtype=torch.int32)}
    if (labels := per_token.get("labels")) is not None and names.WEIGHTS not in per_token:
        # A model that shifts the whole row would make a document's first token the target of the one before.
        labels[starts[labels[starts] == per_token[first.ids][starts]]] = IGNORE_INDEX
    return row | {"cu_seq_lens_q": bounds.int(), "cu_seq_lens_k": bounds.int()} | dict.fromkeys(_MAXIMA, longest)


def filler_like(sample: Sample) -> Row:
    """A row with the same keys, no sample and no target."""
    per_token = {key: v.new_zeros(_FILLER_TOKENS, *v.shape[1:]) for key, v in sample.per_token.items()}
    if "labels" in per_token:
        per_token["labels"].fill_(IGNORE_INDEX)
    per_token.pop("position_ids", None)
    nothing = {key: _stacked([value])[:0] for key, value in sample.per_sample.items()}
    return joined([Sample(sample.index, sample.ids, per_token, {})]) | nothing


def _stacked(values: list[object]) -> Tensor | list[object]:
    are_numbers = all(isinstance(v, (Number, np.bool_)) or getattr(v, "ndim", None) == 0 for v in values)
    are_text = any(isinstance(value, (str, bytes)) for value in values)
    return (
        torch.tensor([getattr(v, "item", lambda v=v: v)() for v in values]) if are_numbers and not are_text else values
    )
