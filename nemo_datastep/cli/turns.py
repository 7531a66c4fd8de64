"""The trained spans of a batch's chats as text, turn by turn."""

from __future__ import annotations

import numpy as np

from nemo_datastep.cli.report import Turn, Turns
from nemo_datastep.cli.texts import Sample, Text
from nemo_datastep.cli.tokenizer import Tokenizer
from nemo_datastep.testing.faults import Audit

_TURNS_SHOWN = 12
_TOKENS_OF_CONTEXT = 16
_TOKENS_AT_EACH_END = 24  # A turn goes wrong where it begins and where it stops.


def turns_of(audit: Audit, tokenizer: Tokenizer) -> Turns | None:
    """`None` for plain text, in which nothing is only context."""
    if not tokenizer.size or audit.whole is None or not audit.descriptions:
        return None
    if (text := Text.of(0, audit.whole.values, audit.descriptions[0])) is None:
        return None
    found = Turns(0, [])
    for document, sample in enumerate(text.samples(), 1):
        for number, (start, end) in enumerate(_spans(sample), 1):
            found.count += 1
            if len(found.shown) < _TURNS_SHOWN:
                context = tokenizer.decode(sample.ids[max(start - _TOKENS_OF_CONTEXT, 0) : start])
                reply = _both_ends(sample.ids[start:end], tokenizer)
                found.shown.append(Turn(document, number, end - start, context, reply))
    return found if found.count else None


def _spans(sample: Sample) -> list[list[int]]:
    trained = sample.trained
    if trained[1:].all():
        return []
    edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
    return edges.reshape(-1, 2).tolist()


def _both_ends(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    if len(ids) <= 2 * _TOKENS_AT_EACH_END:
        return tokenizer.decode(ids)
    return f"{tokenizer.decode(ids[:_TOKENS_AT_EACH_END])} [...] {tokenizer.decode(ids[-_TOKENS_AT_EACH_END:])}"
