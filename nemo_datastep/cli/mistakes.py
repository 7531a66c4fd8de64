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
    True: "Make labels[i] the token at i + 1. If your model or loss shifts them, say so with --labels unshifted, and "
    'in training with DataStep(labels="unshifted").',
    False: "Leave the labels equal to the tokens, since the model or the step shifts them. If your loss does not, say "
    'so with --labels shifted, and in training with DataStep(labels="shifted").',
}
_CONTRADICTING_POSITIONS = 16


def label_shift(data: Data) -> Problem | None:
    samples = data.with_labels()
    for ahead, message in _WRONG_SHIFTS.items():
        # One of several sources may be wrong. Among other labels, a sample that fits does so by chance.
        wrong = [sample for sample in samples if sample.compare(ahead)[1].all()]
        right = sum(sample.compare(1)[1].all() and not sample.compare(ahead)[1].all() for sample in samples)
        if len(wrong) + right >= 0.9 * len(samples) and (found := _plainly_not_next(wrong, ahead)):
            text = found[0].text
            targets = text.description.targets
            is_meant = targets.declared and ahead == (0 if targets.shifted else 2)
            return Problem(message, _RIGHT_SHIFT[text.shifted], place(*found), is_meant=is_meant)
    for text in data.texts:
        if objection := text.description.targets.objection:
            return Problem("Training would refuse these labels.", objection, (text, 0, 0))
    if data.predicts_next:
        return None
    misfits = (place(one, at) for one in samples for at, fits in zip(*one.compare(1), strict=True) if not fits)
    if not data.model_predicts_next or not (misfit := next(misfits, None)):
        raise CannotCheck("the labels are not the next tokens")
    fix = "Make the labels from the very ids that the model gets, pad both on one side, and hide tokens with -100."
    return Problem("The model is causal, but its labels are not the next tokens.", fix, misfit, is_meant=True)


def _plainly_not_next(samples: Sequence[Sample], ahead: int) -> tuple[Sample, int] | None:
    """The first target that is not the next token, if there are enough: by training's rule, or by their number."""
    first, contradicting = None, []
    for sample in samples:
        at = sample.compare(ahead)[0]
        if len(at := at[sample.targets[at] != sample.ids[at + 1]]):
            first = first or (sample, int(at[0]))
            contradicting += sample.targets[at].tolist()
    least_distinct = 2 if len(contradicting) >= _CONTRADICTING_POSITIONS else CONTRADICTING_IDS
    return first if len(set(contradicting)) >= least_distinct else None


def nothing_trained(data: Data) -> Problem | None:
    has_targets = []
    for _, tensors in data.described:
        labels = tensors.labels if tensors.shift_labels is None else tensors.shift_labels
        pairs = ((labels, IGNORE_INDEX), (tensors.weights, 0))
        if tables := [on_host(table) != nothing for table, nothing in pairs if table is not None]:
            has_targets.append(all(table.any() for table in tables))
    if not has_targets:
        raise CannotCheck("the batches have no labels under a known name")
    by_text = [(one.labels[:, not one.shifted :] != IGNORE_INDEX).any() for one in data.texts if one.labels is not None]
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
        "Give padding the label -100, or a weight of 0. If your loss ignores it: --allow 'padding trained on'.",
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
    fix = "Have the dataset use its index, seed it once, and make a new tensor for each sample."
    if any(len(set(own)) > 1 for own in by_name.values()):
        if len(data.batches) < 3 or len({(text.name, text.ids.tobytes()) for text in data.texts}) > len(by_name):
            return None
        return Problem(f"All {len(data.batches)} batches are the same.", fix, place(samples[-1], 0), is_meant=True)
    return Problem(
        f"All {count:,} samples are the same.",
        f"{fix} For constant synthetic data: --allow 'identical samples'.",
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
                kind="floats that are not finite" if error.switch == "finite" else None,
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
