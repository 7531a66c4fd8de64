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
    copies: the labels plainly equal the tokens.
    """

    shifted: bool = True
    declared: bool = False
    weights: Tensor | None = None
    objection: str | None = None
    copies: bool = False


def read_targets(keys: Keys, tensors: Tensors, rows: Rows, declared: str) -> Targets:
    is_declared = declared != "auto" and not keys.is_decoder
    shifted = declared == "shifted" if is_declared else keys.shifted
    if tensors.per_token(tensors.labels) is None or 0 in rows.shape:
        return Targets(shifted, is_declared)
    weights = _weights(keys, tensors, rows, shifted)
    if is_declared or keys.is_decoder:
        return Targets(shifted, is_declared, weights)
    plainly = _plain_reading(tensors, tensors.labels, rows)
    return Targets(shifted, False, weights, _objection(keys, tensors, rows, plainly), plainly == "unshifted")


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
    # Under Megatron's names, True in a mask may as well hide a token.
    if rows.keep is None or tensors.mask is None or (not keys.hugging_face and tensors.mask.dtype is torch.bool):
        return weights
    # A sample alone has no padding, so padding neither predicts nor is predicted.
    counted = rows.real() if shifted else rows.continued()
    return torch.from_numpy(counted) if weights is None else weights * to_device(counted, weights.device)


def _objection(keys: Keys, tensors: Tensors, rows: Rows, plainly: str | None) -> str | None:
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
        if _plain_reading(tensors, given, rows) == "unshifted":
            return (
                f"{other} equals the tokens, so the model would learn to copy its input. Leave the key out, and "
                'the step makes it. If this is meant: DataStep(labels="shifted").'
            )
        return None
    if plainly != ("unshifted" if keys.shifted else "shifted"):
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


def _plain_reading(tensors: Tensors, labels: Tensor | None, rows: Rows) -> str | None:
    """The one reading that the values plainly fit. `None` if they fit both, or neither."""
    tokens, weights = tensors.tokens, tensors.per_token(tensors.weights)
    if tokens is None or labels is None or tokens.shape != labels.shape:
        return None
    if tokens.is_floating_point() or labels.is_floating_point():
        return None
    ids, wanted = on_host(tokens).ravel(), on_host(labels).ravel()
    trained = wanted != IGNORE_INDEX
    if weights is not None:
        trained &= on_host(weights).ravel() != 0
    at = np.flatnonzero(trained & rows.continued().ravel())
    at = at[:: -(-len(at) // JUDGED_POSITIONS) or 1]
    is_own, is_next = wanted[at] == ids[at], wanted[at] == ids[at + 1]
    # A sample's last target is not among its inputs, where padding follows that no mask shows.
    for reading, fits, shows in (("unshifted", is_own, is_own), ("shifted", is_next | ~trained[at + 1], is_next)):
        if fits.all() and len(set(wanted[at[shows & (is_own != is_next)]].tolist())) >= CONTRADICTING_IDS:
            return reading
    return None
