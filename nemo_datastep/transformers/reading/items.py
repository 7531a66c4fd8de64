"""Tokenize a line, and check its samples."""

from __future__ import annotations

import array
import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nemo_datastep.errors import BatchError
from nemo_datastep.packing.items import Kind
from nemo_datastep.step import names
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.transformers.chats.messages import length_in_common
from nemo_datastep.transformers.chats.tokenizing import GENERATION_CONFIG, ChatTokenizer, Sample, labelled
from nemo_datastep.transformers.reading import forms
from nemo_datastep.transformers.reading.cache import Item

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_IDS = names.HUGGING_FACE_IDS


class LineTokenizer:
    """The model's tokenizer is loaded only once a line needs it."""

    def __init__(self, model: str | os.PathLike[str], vocab_size: int, template_options: Mapping[str, object]) -> None:
        self._model = model
        self._vocab_size = vocab_size
        self._template_options = template_options

    def item_of(self, line: object) -> Item:
        form = forms.form_of(line)
        if isinstance(form, forms.PairLine):
            kind, samples = Kind.GROUP, self._pair(form)
        elif isinstance(form, forms.IdsLine):
            kind, samples = Kind.SAMPLE, [_given_ids(form)]
        else:
            samples = self._samples(form)
            kind = Kind.CHAT if len(samples) > 1 else Kind.SAMPLE
        for sample in samples:
            self._check_in_vocabulary(_IDS, sample[_IDS])
        if isinstance(form, forms.IdsLine):  # All other labels are copies of ids.
            self._check_in_vocabulary("labels", set(samples[0]["labels"]) - {IGNORE_INDEX})
        ids = [_as_array(sample[_IDS]) for sample in samples]
        labels = [_as_array(sample["labels"]) for sample in samples]
        has_target = any(label != IGNORE_INDEX for label in reversed(samples[0]["labels"][1:]))
        return Item(kind, ids, labels, has_target)

    def _pair(self, form: forms.PairLine) -> list[Sample]:
        sides = [self._side(form.chosen, "chosen"), self._side(form.rejected, "rejected")]
        if isinstance(form.chosen, forms.ChatLine) or form.chosen.prompt:
            return sides
        # Two texts without a prompt, which is then what both begin with.
        shared = length_in_common(*(side[_IDS][:-1] for side in sides))
        return [labelled(side[_IDS], [(shared, len(side[_IDS]))]) for side in sides]

    def _check_options_are_read(self, options: Mapping[str, object]) -> None:
        """Those of a line that hold text. A switch that the template lacks loses nothing."""
        template = self._template_options.get("chat_template") or self._chats.tokenizer.chat_template
        for name, value in options.items():
            if value and not isinstance(value, (bool, int)) and template and name not in str(template):
                raise BatchError(f"The chat template leaves out the '{name}'. Use one that reads it, or drop it.")

    def _side(self, form: forms.ChatLine | forms.TextLine, name: str) -> Sample:
        try:
            samples = self._samples(form)
        except BatchError as error:
            raise BatchError(f"In '{name}': {error}") from error
        if len(samples) > 1:
            raise BatchError(
                f"'{name}' needs {len(samples)} samples under this chat template, and a side of a pair must be one. "
                "Move its earlier turns into the 'prompt'."
            )
        return samples[0]

    def _samples(self, form: forms.ChatLine | forms.TextLine) -> list[Sample]:
        if isinstance(form, forms.ChatLine):
            self._check_options_are_read(form.options)
            return list(self._chats.samples(form.messages, {**self._template_options, **form.options}))
        return [self._text_sample(form)]

    def _text_sample(self, form: forms.TextLine) -> Sample:
        """It has the tokenizer's start token and an end token once, whether the text brings them or not."""
        vocabulary, tokenizer = self._chats.vocabulary, self._chats.tokenizer
        start, end = self._around_a_text
        start_text = "".join(tokenizer.convert_ids_to_tokens(start))
        text = form.text
        while tokenizer.eos_token and text.rstrip().endswith(tokenizer.eos_token):
            text = text.rstrip().removesuffix(tokenizer.eos_token)
        if not form.prompt:
            ids = start + vocabulary.ids(text.removeprefix(start_text)) + end
            return {_IDS: ids, "labels": ids}
        prompt = form.prompt.removeprefix(start_text)
        prompt_ids = vocabulary.ids(prompt)
        together = vocabulary.ids(prompt + text)
        if together[: len(prompt_ids)] == prompt_ids:
            reply = together[len(prompt_ids) :]
        else:  # The reply's beginning has merged with the prompt's end, which generation cannot do.
            reply = vocabulary.continuation(text)
        context = start + prompt_ids
        ids = context + reply + end
        return labelled(ids, [(len(context), len(ids))])

    @functools.cached_property
    def _around_a_text(self) -> tuple[list[int], list[int]]:
        tokenizer = self._chats.tokenizer
        # Not tokenizer("a"), whose thread pool may hang in a forked worker.
        probe = self._chats.vocabulary.encode("a", add_special_tokens=True)
        is_added = probe.special_tokens_mask
        first, after_last = is_added.index(0), len(is_added) - is_added[::-1].index(0)
        start, end = probe.ids[:first], probe.ids[after_last:]
        has_end = tokenizer.eos_token_id is None or end[-1:] == [tokenizer.eos_token_id]
        return start, end if has_end else [*end, tokenizer.eos_token_id]

    @functools.cached_property
    def _chats(self) -> ChatTokenizer:
        return ChatTokenizer(_load_tokenizer(self._model))

    def _check_in_vocabulary(self, key: str, values: Collection[int]) -> None:
        for value in (min(values), max(values)) if values else ():
            if not 0 <= value < self._vocab_size:
                raise BatchError(f"'{key}' holds {value}, which is no token id of a vocabulary of {self._vocab_size}.")


def _as_array(values: list[int]) -> np.ndarray:
    return np.frombuffer(array.array("i", values), dtype=np.int32)


def _given_ids(form: forms.IdsLine) -> Sample:
    ids, labels = form.ids, form.labels
    if not isinstance(ids, list) or not isinstance(labels, list) or not ids or len(ids) != len(labels):
        raise BatchError(f"'{_IDS}' and 'labels' must be lists of one length, and not empty.")
    for key, values in ((_IDS, ids), ("labels", labels)):
        if others := [value for value in values if type(value) is not int]:
            raise BatchError(f"'{key}' holds {others[0]!r}, which is no token id.")
    return {_IDS: ids, "labels": labels}


def _load_tokenizer(model: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if not Path(model).is_dir():  # It tells where turns stop.
            cached_file(
                str(model),
                GENERATION_CONFIG,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
    except (OSError, ValueError, TypeError) as error:
        raise BatchError(f"It needs a tokenizer, and that of {model} cannot be loaded: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # For some models, transformers makes an empty one.
        raise BatchError(f"It needs a tokenizer, and {model} has none.")
    return tokenizer
