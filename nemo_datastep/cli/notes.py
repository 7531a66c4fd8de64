"""What looks odd in the data, but may be meant."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nemo_datastep.cli.data import CannotCheck, Check, Data, Problem, place
from nemo_datastep.cli.texts import Sample
from nemo_datastep.step.field import IGNORE_INDEX

_OPENING = 4  # tokens that samples do not share by chance
_USERS_TURN = re.compile(
    r"(?i)[|>]user(\n|<?\|)|\[INST\]|### (instruction|human|user)|(?:^|\n|>)(user|human|question|instruction): "
)


def _shared(ids: Sequence[int], share: float = 1.0) -> int | None:
    """The id that this share of them are, if there are several."""
    token, count = Counter(map(int, ids)).most_common(1)[0] if len(ids) else (None, 0)
    return token if count >= max(2, share * len(ids)) else None


def _whole(samples: list[Sample]) -> list[Sample]:
    """Those that no length limit has cut."""
    longest = max(len(sample.columns) for sample in samples)
    return [sample for sample in samples if len(sample.columns) < longest]


def _opens_again(ids: np.ndarray) -> np.ndarray:
    """Where the sample's own first tokens, beyond a role's header, come again."""
    opening = ids[: 2 * _OPENING]
    return np.array([np.array_equal(ids[at : at + len(opening)], opening) for at in range(len(ids))])


def attention_across(data: Data) -> Problem | None:
    samples = data.with_next_token_labels()
    end, start = data.tokenizer.end, None
    if end is None:
        end, start = _shared([one.ids[-1] for one in samples]), _shared([one.ids[0] for one in samples])
    for sample in samples:
        ids, trained, text = sample.ids, sample.trained, sample.text
        starts = (ids[:-1] == end) & (ids[1:] != end) & (trained[1:] | np.append(trained[2:], False)[: len(ids) - 1])
        starts &= start is None or ids[1:] == start
        starts[-1:] = False  # one token is no document
        if starts.any() and _USERS_TURN.search(data.tokenizer.decode(ids)):  # in a chat, it ends each turn
            starts = _opens_again(ids)[1:]
        if text.positions is not None:
            starts |= np.diff(text.positions[sample.row, sample.columns].astype(np.int64)) < 0
        places = [(sample.row, at) for at in sample.columns[1:][starts].tolist()]
        if not text.description.rows.packed and text.real[sample.row, : sample.columns[0]].any():
            places.insert(0, (sample.row, int(sample.columns[0])))
        for row, at in places:
            mask = text.description.rows.matrix
            own = None if mask is None or mask.shape[-2] == 1 else mask[row % len(mask)].flatten(end_dim=-2)[at]
            if own is None or own[at - 1] == own[at]:  # in any polarity, a token sees itself
                return Problem(
                    "A document seems to start here, and attends to the one before it.",
                    "Pack with PackedLoader, or add 'cu_seqlens' with each document's start.",
                    (text, row, at),
                )
    for before, sample in itertools.pairwise(samples) if not data.runs_our_step else ():
        keys, rows = sample.text.description.keys, sample.text.description.rows
        by_positions = keys.hugging_face and rows.positioned and rows.packed and not keys.boundaries
        if by_positions and keys.mask and (before.text, before.row) == (sample.text, sample.row):
            return Problem(
                "A document starts here, but a transformers model ignores that beside an attention_mask.",
                "Leave 'attention_mask' out, or run the model with causal_lm_step.",
                place(sample, 0),
            )
    if end is None and not any(text.description.rows.packed for text in data.texts):
        raise CannotCheck("no end token is known; give --tokenizer")
    return None


def targets_across(data: Data) -> Problem | None:
    for before, sample in itertools.pairwise(data.with_next_token_labels()):
        text, at = sample.text, int(sample.columns[0])
        if before.text is text and before.row == sample.row and text.labels is not None:
            label = text.labels[sample.row, before.columns[-1] if text.shifted else at]
            if label == sample.ids[0] and not (text.shifted and _ends_like_others(data, before)):
                return Problem(
                    "A document's first token is the target of the document before it.",
                    "Give that target the label -100, or a weight of 0.",
                    (text, sample.row, at),
                )
    return None


def _ends_like_others(data: Data, sample: Sample) -> bool:
    """A shifted document's last target is its own end token, which may also start the next one."""
    return sample.targets[-1] == data.tokenizer.end and sample.ids[-1] != data.tokenizer.end


def doubled_start(data: Data) -> Problem | None:
    samples = [sample for sample in data.with_tokens() if len(sample.columns) > 2]
    start = _shared([sample.ids[0] for sample in samples])
    starts = {start, data.tokenizer.start} - {None}
    if not starts:
        raise CannotCheck("no start token is known")
    for sample in samples:
        if sample.ids[0] == sample.ids[1] != sample.ids[2] and sample.ids[0] in starts:
            return Problem(
                f"The start token {data.quoted(sample.ids[0])} is doubled.",
                "Tokenize with add_special_tokens=False where a template has written it already.",
                place(sample, 1),
            )
    return None


def untrained_end(data: Data) -> Problem | None:
    samples = data.with_next_token_labels()
    targets = {sample: sample.targets[sample.targets != IGNORE_INDEX] for sample in samples}
    trained, whole = set(np.concatenate(list(targets.values())).tolist()), _whole(samples) or samples
    if data.tokenizer.stops:
        is_trained, end = not trained.isdisjoint(data.tokenizer.stops), data.tokenizer.end
    elif (end := _shared([sample.ids[-1] for sample in whole], 0.75)) is not None and end in trained:
        is_trained = True
    elif end is not None and not any(end in sample.ids[1:-1] for sample in samples):
        is_trained = False
    elif len(_whole(samples)) > 1:
        last = [targets[sample][-1] for sample in whole if len(targets[sample])]
        is_trained = _shared(last, 0.5) is not None
    else:
        raise CannotCheck("no end token is known; give --tokenizer")
    if is_trained:
        return None
    return Problem(
        f"{'An end token' if end is None else f'The end token {data.quoted(end)}'} is never trained on, so the model "
        "would not learn to stop.",
        "End each sample with it. If it also pads, mask the padding by its place and not by its id.",
        place(whole[0], -1),
    )


def trained_prompts(data: Data) -> Problem | None:
    samples = data.with_next_token_labels()
    openings = Counter(sample.ids[:_OPENING].tobytes() for sample in samples)
    for sample in samples:
        ids, trained = sample.ids, sample.trained
        is_template = len(ids) > _OPENING and openings[ids[:_OPENING].tobytes()] > max(1, len(samples) / 2)
        if is_template and trained[1:_OPENING].all():
            return _prompt(
                "Most samples open with the same tokens, as prompts do, and these are trained on.", sample, 1
            )
        for start, stop in np.flatnonzero(np.diff(trained, append=False)).reshape(-1, 2) + 1:
            start -= start == 1  # the first token never is a target
            if data.tokenizer.size and _USERS_TURN.search(data.tokenizer.decode(ids[start:stop])):
                return _prompt("A prompt is trained on: the text from here on holds a user's turn.", sample, start)
    early = [one for one in samples if one.trained[1:2].any() and not one.trained[-3:].any()]
    if len(early) > len(samples) / 2:
        return _prompt("Most samples are trained on at their start and not at their end.", early[0], 1)
    if all(sample.trained[1:].all() for sample in samples):
        raise CannotCheck("every token is trained on, and no prompt was recognized")
    return None


def _prompt(message: str, sample: Sample, at: int) -> Problem:
    fix = "To train on answers alone, give prompts the label -100 or a weight of 0, as chat_samples does."
    return Problem(message, fix, place(sample, at))


def mostly_padding(data: Data) -> Problem | None:
    texts = list(dict.fromkeys(sample.text for sample in data.with_tokens()))
    share = sum(int((~text.real).sum()) for text in texts) / sum(text.real.size for text in texts)
    if share <= 0.5:
        return None
    text = next(text for text in texts if not text.real.all())
    row, at = np.argwhere(~text.real)[0].tolist()
    fix = "Pack with PackedLoader, or pad only to the longest sample of a batch."
    return Problem(f"The batches are mostly padding: {share:.0%} of their slots.", fix, (text, row, at))


NOTES: dict[str, Check] = {
    "attention across documents": attention_across,
    "targets across documents": targets_across,
    "doubled start token": doubled_start,
    "end token not trained on": untrained_end,
    "prompts trained on": trained_prompts,
    "mostly padding": mostly_padding,
}
