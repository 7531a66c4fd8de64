"""`Data`: all that the checks look at, and the form of a check."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_datastep.cli.report import Bin, Finding, Lengths
from nemo_datastep.cli.texts import Sample, Text
from nemo_datastep.cli.tokenizer import Tokenizer
from nemo_datastep.feed.checks import Checks
from nemo_datastep.step.description import Description
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.keys import Tensors

_AROUND, _BINS = 6, 8


class CannotCheck(Exception):
    """With the reason."""


@dataclass(frozen=True)
class Problem:
    """What a check found. `place` is a text, a row and a position in it."""

    message: str
    fix: str
    place: tuple[Text, int, int] | None = None
    batch: int = 0
    is_meant: bool = False
    kind: str | None = None  # if it is not the check's own


@dataclass(eq=False)
class Data:
    """`described` has every text, and `texts` those that are tables of token ids."""

    batches: Sequence[object]
    described: Sequence[tuple[Description, Tensors]]
    texts: Sequence[Text]
    tokenizer: Tokenizer
    checks: Checks
    repeats: bool = False
    runs_our_step: bool = False
    model_predicts_next: bool = False

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """Of the texts with labels, if there are any."""
        texts = [text for text in self.texts if text.labels is not None] or self.texts
        return [sample for text in texts for sample in text.samples()]

    @functools.cached_property
    def predicts_next(self) -> bool:
        fits = [sample.compare(1)[1] for sample in self.samples]
        return sum(int(own.sum()) for own in fits) > 0.9 * sum(map(len, fits))

    def with_tokens(self) -> list[Sample]:
        if not self.samples:
            raise CannotCheck("the batches have no [B, S] token ids under a known name, such as 'input_ids'")
        return self.samples

    def with_labels(self) -> list[Sample]:
        if self.with_tokens()[0].text.labels is None:
            raise CannotCheck("the batches have no 'labels' for each token")
        return self.samples

    def with_next_token_labels(self) -> list[Sample]:
        if self.with_labels() and not self.predicts_next:
            raise CannotCheck("the labels are not the next tokens")
        return self.samples

    def lengths(self) -> Lengths | None:
        if not self.samples:
            return None
        lengths = np.array([len(sample.columns) for sample in self.samples])
        width = -(-int(np.ptp(lengths) + 1) // _BINS)
        least, most = int(lengths.min()), int(lengths.max())
        counts = np.bincount((lengths - least) // width).tolist()
        bins = [Bin(least + at * width, min(least + (at + 1) * width - 1, most), n) for at, n in enumerate(counts)]
        texts = {sample.text for sample in self.samples}
        trained = [((text.labels != IGNORE_INDEX) & text.real).sum() for text in texts if text.labels is not None]
        if self.predicts_next:
            trained = [(sample.targets != IGNORE_INDEX).sum() for sample in self.samples]
        slots = sum(text.ids.size for text in texts)
        return Lengths(len(lengths), int(lengths.sum()), slots, int(sum(trained)) if trained else None, bins)

    def finding(self, kind: str, fails: bool, problem: Problem) -> Finding:
        head = problem.kind or kind, fails and not problem.is_meant, problem.message, problem.fix
        if problem.place is None:
            return Finding(*head, problem.batch)
        text, row, at = problem.place
        ids = text.ids[row]
        parts = ids[max(at - _AROUND, 0) : at], ids[at : at + 1], ids[at + 1 : at + 1 + _AROUND]
        return Finding(
            *head, text.batch, text.name, row, at, "{} »{}« {}".format(*map(self.tokenizer.decode, parts)).strip()
        )

    def quoted(self, token: int) -> str:
        return f"{token} ('{self.tokenizer.decode([token])}')" if 0 <= token < self.tokenizer.size else str(token)


Check = Callable[[Data], Problem | None]


def place(sample: Sample, at: int) -> tuple[Text, int, int]:
    return sample.text, sample.row, int(sample.columns[at])
