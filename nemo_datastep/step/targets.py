"""Whether a text's labels are shifted, and what each target weighs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import on_host, to_device
from nemo_datastep.step.keys import Keys, Tensors
from nemo_datastep.step.rows import Rows
from nemo_datastep.step.tree import dotted

READINGS = ("auto", "shifted", "unshifted")
JUDGED_POSITIONS = 256
CONTRADICTING_IDS = 6


@dataclass(frozen=True, eq=False)
class Targets:
    """shifted: `labels[i]` is the target at position i. Otherwise that is `labels[i + 1]`.
    weights: each position's weight, where the batch's own `loss_mask` does not give it.
    objection: why the labels must not be taken for next-token targets in this reading.
    """

    shifted: bool = True
    declared: bool = False
    weights: Tensor | None = None
    objection: str | None = None


def read_targets(keys: Keys, tensors: Tensors, rows: Rows, declared: str) -> Targets:
    is_declared = declared != "auto" and not keys.is_decoder
    shifted = declared == "shifted" if is_declared else keys.shifted
    if tensors.per_token(tensors.labels) is None or 0 in rows.shape:
        return Targets(shifted, is_declared)
    objection = None if is_declared or keys.is_decoder else _objection(keys, tensors, rows)
    return Targets(shifted, is_declared, _weights(keys, tensors, rows, shifted), objection)


def moved_left(values: Tensor, rows: Rows, fill: float) -> Tensor:
    """Each slot's next value. The last token of a row or document has none, and gets `fill`."""
    result = values.new_full(values.shape, fill)
    result[:, :-1] = values[:, 1:]
    if rows.documents is None:
        return result
    return result.masked_fill_(to_device(rows.documents.left() <= 1, values.device).view(values.shape), fill)


def shift_labels(tensors: Tensors, rows: Rows, shifted: bool) -> Tensor:
    """The labels as a Hugging Face model takes them in `shift_labels`, which knows no weights."""
    labels, weights = tensors.labels, tensors.per_token(tensors.weights)
    assert labels is not None
    if weights is not None:
        labels = labels.masked_fill(to_device(weights == 0, labels.device), IGNORE_INDEX)
    return labels.clone() if shifted else moved_left(labels, rows, IGNORE_INDEX)


def _weights(keys: Keys, tensors: Tensors, rows: Rows, shifted: bool) -> Tensor | None:
    own = tensors.per_token(tensors.weights)
    if shifted and tensors.weights is not None:
        return None
    weights = None if own is None else moved_left(own, rows, 0)
    if rows.keep is None or not keys.hugging_face:
        return weights
    # A sample alone has no padding, so padding neither predicts nor is predicted.
    counted = rows.real() if shifted else rows.continued()
    return torch.from_numpy(counted) if weights is None else weights * to_device(counted, weights.device)


def _objection(keys: Keys, tensors: Tensors, rows: Rows) -> str | None:
    assert tensors.labels is not None and keys.labels
    labels, weights = tensors.labels, tensors.per_token(tensors.weights)
    name, given = f"'{dotted(keys.labels)}'", tensors.per_token(tensors.shift_labels)
    if given is not None and keys.shift_labels:
        other = f"'{dotted(keys.shift_labels)}'"
        if keys.weights and weights is not None:
            targets = on_host(given)
            if ((targets != on_host(labels)) & (targets != IGNORE_INDEX)).any():
                return (
                    f"The batch has both {name} and {other}, so it is unclear which of them '{dotted(keys.weights)}' "
                    f'lines up with. For {name}: DataStep(labels="unshifted"). For {other}: DataStep(labels="shifted").'
                )
        if _contradicts(tensors.tokens, given, weights, rows, shifted=True):
            return (
                f"{other} equals the tokens, so the model would learn to copy its input. Leave the key out, and "
                'the step makes it. If this is meant: DataStep(labels="shifted").'
            )
        return None
    if not _contradicts(tensors.tokens, labels, weights, rows, keys.shifted):
        return None
    tokens = f"'{dotted(keys.tokens or ())}'"
    if keys.shifted:
        return (
            f"{name} equals {tokens} where it is trained on, but a batch with these keys is taken to be shifted "
            'already, so the model would learn to copy its input. To have it shifted: DataStep(labels="unshifted"). '
            'If copying is meant: DataStep(labels="shifted").'
        )
    return (
        f"{name} already holds the next token of {tokens}, but a batch with these keys is taken to be unshifted, so "
        'it would be shifted a second time. To use it as it is: DataStep(labels="shifted"). If a second shift is '
        'meant: DataStep(labels="unshifted").'
    )


def _contradicts(tokens: Tensor | None, labels: Tensor, weights: Tensor | None, rows: Rows, shifted: bool) -> bool:
    """Whether the values plainly fit the other reading. Those that fit both, or neither, do not."""
    if tokens is None or tokens.shape != labels.shape or tokens.is_floating_point() or labels.is_floating_point():
        return False
    ids, wanted = on_host(tokens).ravel(), on_host(labels).ravel()
    trained = wanted != IGNORE_INDEX
    if weights is not None:
        trained &= on_host(weights).ravel() != 0
    at = np.flatnonzero(trained & rows.continued().ravel())
    at = at[:: -(-len(at) // JUDGED_POSITIONS) or 1]
    is_own, is_next = wanted[at] == ids[at], wanted[at] == ids[at + 1]
    named, other = (is_next, is_own) if shifted else (is_own, is_next)
    # A sample's last target is not among its inputs, where padding follows that no mask shows.
    fits = other if shifted else other | ~trained[at + 1]
    return bool(fits.all()) and len(np.unique(wanted[at[other & ~named]])) >= CONTRADICTING_IDS
