"""Which CP rank owns which tokens, and the text of those that are trained on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nemo_datastep.errors import CaptureError
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import on_host
from nemo_datastep.step.targets import moved_left
from nemo_datastep.testing.faults import Audit

_CELLS = 64
_TEXT_TOKENS = 400
Decode = Callable[[list[int]], str]


def _trained(audit: Audit) -> np.ndarray:
    """[B, S]: the positions at which the loss asks for a token."""
    anchor = audit.anchors[""]
    trained = np.ones((anchor.rows, anchor.length), dtype=bool)
    if audit.whole is not None and audit.descriptions:
        description = audit.descriptions[0]
        tensors, targets = description.keys.pick(audit.whole.values), description.targets
        labels = tensors.per_token(tensors.shift_labels)
        if labels is None and (labels := tensors.per_token(tensors.labels)) is not None and not targets.shifted:
            labels = moved_left(labels.long(), description.rows, IGNORE_INDEX)
        weights = tensors.weights if targets.weights is None else targets.weights
        for table, nothing in ((labels, IGNORE_INDEX), (weights, 0)):
            if table is not None and table.shape == trained.shape:
                trained &= on_host(table) != nothing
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
    ranks, asks = [], _trained(audit).ravel()
    for cp, places in enumerate(audit.places[""]):
        trained = asks[places] & (places >= 0)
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
    if anchor is None or audit.whole is None or len(anchor.entry.shape) != 2 or anchor.dim != 1:
        return None
    if (tokens := audit.whole.values[anchor.entry.path]).is_floating_point():
        return None
    ids, trained = tokens[0].long().numpy(), _trained(audit)[0]
    # A position asks for the token that follows it, unless its labels were taken for shifted and are not.
    if not any(one.targets.objection and one.targets.shifted for one in audit.descriptions[:1]):
        trained = np.concatenate([[False], trained[:-1]])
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
