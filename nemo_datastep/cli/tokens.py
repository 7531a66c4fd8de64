"""Which CP rank owns which tokens, and the text of those that are trained on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from nemo_datastep.errors import CaptureError
from nemo_datastep.step import tree
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.testing.faults import Audit

_CELLS = 64
_TEXT_TOKENS = 400
Decode = Callable[[list[int]], str]


def _per_token(values: tree.Leaves, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    found = (
        v for path, v in values.items() if tree.name_of(path) == name and isinstance(v, Tensor) and v.shape == shape
    )
    return next((tensor.detach().double().numpy() for tensor in found), None)


def _trained(values: tree.Leaves, shape: tuple[int, ...]) -> np.ndarray:
    trained, labels = np.ones(shape, dtype=bool), _per_token(values, "shift_labels", shape)
    labels = _per_token(values, "labels", shape) if labels is None else labels
    if labels is not None:
        trained &= labels != IGNORE_INDEX
    if (weights := _per_token(values, "loss_mask", shape)) is not None:
        trained &= weights != 0
    return trained


def ownership(audit: Audit) -> dict[str, Any] | None:
    """Counts for the whole batch, and a picture of its packed rows or of its first dense row."""
    if "" not in audit.places or len(audit.last_stage) < len(audit.places[""]):
        return None
    anchor, layout, packed = audit.anchors[""], audit.layout, audit.documents is not None
    lengths = audit.documents.lengths if audit.documents else np.array([anchor.length])
    if layout is not None:
        lengths = layout.padded
    cells = min(_CELLS, total := int(lengths.sum()))
    ranks = []
    for cp, places in enumerate(audit.places[""]):
        trained = _trained(audit.last_stage[cp].values, places.shape) & (places >= 0)
        shown, marks = (
            a.ravel() if packed else a[0] for a in (places, np.where(places < 0, 2, np.where(trained, 0, 1)))
        )
        # Padding has a place only in a layout that the step is known to follow.
        where = shown if layout is None else dataclasses.replace(layout, lengths=lengths).owned(cp)[0]
        inside = (where >= 0) & (where < total)
        seen = np.zeros((cells, 3), dtype=bool)
        seen[where[inside] * cells // total, marks[inside]] = True
        picture = "".join("+" if cell.sum() > 1 else "#-."[cell.argmax()] if cell.any() else " " for cell in seen)
        counts = {
            "valid": int(trained.sum()),
            "masked": int((places >= 0).sum() - trained.sum()),
            "padding": int((places < 0).sum()),
        }
        ranks.append({"cp": cp, **counts, "picture": picture})
    starts = set(((lengths.cumsum() - lengths) * cells // total).tolist())
    return {
        "rows": anchor.rows,
        "length": anchor.length,
        "documents": len(lengths) if packed else None,
        "pictured_tokens": total,
        "document_starts": "".join("|" if cell in starts else " " for cell in range(cells)),
        "ranks": ranks,
    }


def decoder(name: str) -> Decode:
    if name == "bytes":
        return lambda ids: bytes(ids).decode(errors="replace")
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name).decode
    except (ImportError, OSError, ValueError) as error:
        raise CaptureError(
            f"gave batches, but --tokenizer {name} cannot be loaded with transformers: {error}"
        ) from error


def text(audit: Audit, decode: Decode) -> dict[str, Any] | None:
    """The start of the first row, in runs of tokens that the loss does or does not ask the model for."""
    anchor = audit.anchors.get("")
    if anchor is None or audit.whole is None or len(anchor.entry.shape) != 2 or anchor.entry.dtype.is_floating_point:
        return None
    values, shape = audit.whole.values, anchor.entry.shape
    ids, trained = values[anchor.entry.path][0].long().numpy(), _trained(values, shape)[0]
    labels = _per_token(values, "shift_labels", shape)
    labels = _per_token(values, "labels", shape) if labels is None else labels
    if labels is not None and (
        (is_next := trained[:-1] & (labels[0, :-1] == ids[1:])).sum() > (trained & (labels[0] == ids)).sum()
    ):
        trained = np.concatenate([[False], is_next])  # shifted labels ask for the token that follows
    runs = []
    for is_trained, run in itertools.groupby(
        zip(ids[:_TEXT_TOKENS].tolist(), trained.tolist(), strict=False), lambda pair: pair[1]
    ):
        run_ids = [token for token, _ in run]
        try:
            decoded = decode(run_ids)
        except (ValueError, OverflowError, IndexError):  # ids that this tokenizer does not have
            decoded = str(run_ids)
        runs.append({"text": decoded, "trained": is_trained})
    return {"tokens": min(len(ids), _TEXT_TOKENS), "runs": runs}
