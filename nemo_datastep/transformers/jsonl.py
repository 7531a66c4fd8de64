"""Samples from a file of JSON lines."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.transformers.chat import tokenize_chat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_IDS = names.HUGGING_FACE_IDS
_FORMS = f'{{"messages": [...]}}, {{"text": "..."}} or {{"{_IDS}": [...], "labels": [...]}}'


def read_samples(
    path: str | os.PathLike[str], model: str | os.PathLike[str], max_tokens: int | None = None
) -> list[dict[str, np.ndarray]]:
    """One sample with unshifted labels for each line that is not blank. A bad line is an error with its number.

    `model` is a name or a folder. Its tokenizer is loaded only if a line needs it. A text gets an end token.
    """
    from jinja2 import TemplateError
    from transformers import AutoConfig

    vocab_size = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config().vocab_size
    tokenizer, samples = functools.cache(functools.partial(_load_tokenizer, model)), []
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise BatchError(f"{path} is not UTF-8 text ({error}). Save it as that.") from error
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                samples.append(_checked(_tokenized(json.loads(line), tokenizer), vocab_size, max_tokens))
        except json.JSONDecodeError as error:
            raise BatchError(f"{path}, line {number}, is no JSON: {error.msg} at column {error.colno}.") from error
        except (ValueError, TypeError, TemplateError) as error:
            raise BatchError(f"{path}, line {number}: {error}") from error
    if not samples:
        raise BatchError(f"{path} has no samples. A line is {_FORMS}.")
    return samples


def _load_tokenizer(model: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise BatchError(f"It needs a tokenizer, and that of {model} cannot be loaded: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # for some models, transformers makes an empty one
        raise BatchError(f"It needs a tokenizer, and {model} has none.")
    return tokenizer


def _tokenized(line: object, tokenizer: Callable[[], PreTrainedTokenizerBase]) -> dict[str, list[int]]:
    match line:
        case {names.HUGGING_FACE_IDS: list(ids)} if isinstance(line, dict):
            if set(line.get("attention_mask") or [1]) != {1}:
                raise BatchError("The sample is padded. Give its tokens alone.")
            return {_IDS: ids, "labels": line.get("labels", ids)}
        case {"messages": messages} if isinstance(line, dict):
            return tokenize_chat(tokenizer(), messages, **{key: line[key] for key in ("tools",) if line.get(key)})
        case {"text": str(text)} if text:
            ids, end = tokenizer()(text)[_IDS], tokenizer().eos_token_id
            return dict.fromkeys((_IDS, "labels"), ids if end is None or ids[-1:] == [end] else [*ids, end])
    raise BatchError(f"A line must be {_FORMS}.")


def _checked(sample: dict[str, list[int]], vocab_size: int, max_tokens: int | None) -> dict[str, np.ndarray]:
    for key, values in sample.items():
        if not isinstance(values, list) or not values or len(values) != len(sample[_IDS]):
            raise BatchError(f"'{_IDS}' and 'labels' must be lists of one length, and not empty.")
        for value in values:
            if type(value) is not int or not (0 <= value < vocab_size or (key, value) == ("labels", IGNORE_INDEX)):
                raise BatchError(f"'{key}' holds {value!r}, which is no token id of a vocabulary of {vocab_size}.")
    if max_tokens is not None and len(sample[_IDS]) > max_tokens:
        raise BatchError(f"It has {len(sample[_IDS])} tokens, more than the {max_tokens} of a row.")
    return {key: np.array(values, dtype=np.int32) for key, values in sample.items()}
