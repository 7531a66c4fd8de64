"""Which CP rank owns which tokens, and the text of those that are trained on."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np
import torch

from nemo_datastep.cli.report import Excerpt, Ownership, RankTokens, TextRun
from nemo_datastep.cli.texts import Text
from nemo_datastep.cli.tokenizer import Tokenizer
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import on_host
from nemo_datastep.step.targets import moved_left
from nemo_datastep.testing.faults import Audit

_CELLS = 64
_TEXT_TOKENS = 400


def _trained(audit: Audit) -> np.ndarray:
    """[B, S]: the positions at which the loss asks for a token."""
    anchor = audit.anchors[""]
    shape = anchor.rows, anchor.length
    for description in audit.descriptions[:1]:
        assert audit.whole is not None
        text, weights = Text.of(0, audit.whole.values, description), description.keys.pick(audit.whole.values).weights
        if text is not None and text.labels is not None and text.labels.shape == shape:
            labels = torch.from_numpy(text.labels)
            return (
                labels if text.shifted else moved_left(labels, description.rows, IGNORE_INDEX)
            ).numpy() != IGNORE_INDEX
        if weights is not None and weights.shape == shape:
            return on_host(weights) != 0
    return np.ones(shape, dtype=bool)


def ownership(audit: Audit) -> Ownership | None:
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
        valid, real = int(trained.sum()), int((places >= 0).sum())
        ranks.append(RankTokens(cp, valid, real - valid, places.size - real, picture))
    starts = set(((lengths.cumsum() - lengths) * cells // total).tolist())
    marked = "".join("|" if cell in starts else " " for cell in range(cells))
    return Ownership(anchor.rows, anchor.length, len(lengths) if packed else None, total, marked, ranks)


def excerpt(audit: Audit, tokenizer: Tokenizer) -> Excerpt | None:
    """The start of the first row, in runs of tokens that the loss does or does not ask the model for."""
    anchor = audit.anchors.get("")
    if not tokenizer.size or anchor is None or audit.whole is None or len(anchor.entry.shape) != 2 or anchor.dim != 1:
        return None
    if (tokens := audit.whole.values[anchor.entry.path]).is_floating_point():
        return None
    ids, trained = tokens[0].long().numpy(), _trained(audit)[0]
    # A position asks for the token that follows it, unless its labels were taken for shifted and are not.
    if not any(one.targets.objection and one.targets.shifted for one in audit.descriptions[:1]):
        trained = np.concatenate([[False], trained[:-1]])
    pairs = list(zip(ids.tolist(), trained.tolist(), strict=True))[:_TEXT_TOKENS]
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    return Excerpt(len(pairs), [TextRun(tokenizer.decode(id_ for id_, _ in run), mark) for mark, run in runs])
