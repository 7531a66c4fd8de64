"""What is wrong in the data, and makes `inspect` fail."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nemo_datastep.cli.data import CannotCheck, Check, Data, Problem, place
from nemo_datastep.cli.texts import Sample, Text
from nemo_datastep.feed.checks import BadValue
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import on_host
from nemo_datastep.step.targets import CONTRADICTING_IDS

_WRONG_SHIFTS = {
    0: "The labels are not shifted: each target is the position's own token, so the model would learn to copy.",
    2: "The labels are shifted twice: each target is the token after the next.",
    3: "The labels are shifted three times.",
    -1: "The labels are shifted the wrong way: each target is the token before.",
}
_RIGHT_SHIFT = {
    True: 'Make labels[i] the token at i + 1, or leave them equal to the tokens and use DataStep(labels="unshifted").',
    False: 'Leave labels equal to the tokens, as the model or the step shifts them, or use DataStep(labels="shifted").',
}


def label_shift(data: Data) -> Problem | None:
    samples = data.with_labels()
    # Each sample alone too, since only one of several sources may be wrong.
    for group in (samples, *([sample] for sample in samples)):
        for ahead, message in _WRONG_SHIFTS.items():
            if found := _plainly_ahead(group, ahead):
                text = found[0].text
                targets = text.description.targets
                is_meant = targets.declared and ahead == (0 if targets.shifted else 2)
                return Problem(message, _RIGHT_SHIFT[text.shifted], place(*found), is_meant=is_meant)
    for text in data.texts:
        if objection := text.description.targets.objection:
            return Problem("Training would refuse these labels.", objection, (text, 0, 0))
    if not data.predicts_next:
        raise CannotCheck("the labels are not the next tokens")
    return None


def _plainly_ahead(samples: Sequence[Sample], ahead: int) -> tuple[Sample, int] | None:
    """By training's rule: all targets fit, and enough distinct ones are not the next token."""
    first, contradicting = None, set()
    for sample in samples:
        at, fits = sample.compare(ahead)
        if not fits.all():
            return None
        if len(at := at[sample.targets[at] != sample.ids[at + 1]]):
            first = first or (sample, int(at[0]))
            contradicting |= set(sample.targets[at].tolist())
    return first if len(contradicting) >= CONTRADICTING_IDS else None


def nothing_trained(data: Data) -> Problem | None:
    has_targets = []
    for _, tensors in data.described:
        labels = tensors.labels if tensors.shift_labels is None else tensors.shift_labels
        pairs = ((labels, IGNORE_INDEX), (tensors.weights, 0))
        if tables := [on_host(table) != nothing for table, nothing in pairs if table is not None]:
            has_targets.append(all(table.any() for table in tables))
    if not has_targets:
        raise CannotCheck("the batches have no labels under a known name")
    by_text = [(text.labels != IGNORE_INDEX).any() for text in data.texts if text.labels is not None]
    if any(by_text if len(by_text) == len(has_targets) else has_targets):
        return None
    return Problem(
        f"Nothing is trained on in any of the {len(data.batches)} batch(es): every label is -100 or weighs 0.",
        "Give the answers their labels and a weight of 1. A length limit may have cut them off.",
        place(data.samples[0], -1) if data.samples else None,
    )


def trained_padding(data: Data) -> Problem | None:
    data.with_labels()
    found = [(text, slots) for text in data.texts if (slots := _trained_padding(text)).any()]
    if not found:
        return None
    if not data.predicts_next:  # an encoder-decoder's labels may have its inputs' shape by chance
        labels = np.concatenate([text.labels[slots] for text, slots in found if text.labels is not None])
        if np.ptp(labels) or not any((slots[:, 1:] & slots[:, :-1]).any() for _, slots in found):
            return None
    text, slots = found[0]
    row, at = np.argwhere(slots)[0].tolist()
    return Problem(
        f"Padding is trained on: {sum(int(own.sum()) for _, own in found):,} padded slot(s) have a label.",
        "Give padding the label -100, or a weight of 0.",
        (text, row, at),
    )


def _trained_padding(text: Text) -> np.ndarray:
    slots = ~text.real & (text.labels is not None and text.labels != IGNORE_INDEX)
    first = text.real.argmax(axis=1)
    if text.shifted:  # the last slot of left padding is asked for a token
        slots[first > 0, first[first > 0] - 1] = False
    else:
        slots[:, 0] = False
    return slots


def same_samples(data: Data) -> Problem | None:
    samples = data.with_tokens()
    if data.repeats or not data.checks.dp_differs:
        raise CannotCheck("the script declares that its data repeats")
    if any(description.keys.media for description, _ in data.described):
        raise CannotCheck("the batches hold images or audio")
    by_name: dict[str, list[bytes]] = {}
    for text in data.texts:
        by_name.setdefault(text.name, []).extend(sample.ids.tobytes() for sample in text.samples())
    if (count := max(map(len, by_name.values()))) < 2:
        raise CannotCheck("there is only one sample")
    if any(len(set(own)) > 1 for own in by_name.values()):
        return None
    return Problem(
        f"All {count:,} samples are the same.",
        "Have the dataset use its index, seed it once, and make a new tensor for each sample. For constant "
        "synthetic data: checks=Checks(dp_differs=False).",
        place(samples[1], 0) if len(samples) > 1 else place(samples[0], 0),
    )


def bad_values(data: Data) -> Problem | None:
    for number, batch in enumerate(data.batches):
        try:
            data.checks.check_values(batch)
        except BadValue as error:
            texts = [text for text in data.texts if text.batch == number and text.ids.shape == error.shape]
            text = next((text for text in texts if error.path in text.description.keys.paths), None)
            fix = "Tokenize with the model's own tokenizer, or enlarge its vocabulary; --vocab-size names another."
            return Problem(
                str(error),
                "Mend or drop the sample." if error.switch == "finite" else fix,
                (text, error.at[0], error.at[1]) if text else None,
                number,
            )
    data.with_tokens()
    if not data.checks.token_ids:
        raise CannotCheck("the script has Checks(token_ids=False)")
    if data.checks.vocab_size is None:
        raise CannotCheck("no id is negative, but the vocabulary's size is unknown; give --vocab-size")
    return None


MISTAKES: dict[str, Check] = {
    "ids outside the vocabulary": bad_values,
    "nothing trained on": nothing_trained,
    "label shift": label_shift,
    "padding trained on": trained_padding,
    "identical samples": same_samples,
}
