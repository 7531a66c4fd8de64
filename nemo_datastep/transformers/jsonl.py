"""Samples from a file of JSON lines."""

from __future__ import annotations

import functools
import json
import math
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
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_IDS = names.HUGGING_FACE_IDS
_FORMS = f'{{"messages": [...]}}, {{"text": "..."}} or {{"{_IDS}": [...], "labels": [...]}}'


def read_samples(
    path: str | os.PathLike[str], model: str | os.PathLike[str], max_tokens: int | None = None
) -> list[dict[str, np.ndarray]]:
    """One sample with unshifted labels for each line that is not blank. A bad line is an error with its number.

    `model` is a name or a folder. Its tokenizer is loaded only if a line needs it. A text gets an end token.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    tokenizer, samples = functools.cache(functools.partial(_load_tokenizer, model)), []
    for number, raw in enumerate(Path(path).read_bytes().splitlines(), 1):
        where = f"{path}, line {number}"
        try:
            if (line := raw.decode("utf-8-sig")).strip():
                samples.append(_checked(_tokenized(json.loads(line), tokenizer), config, max_tokens))
        except UnicodeError as error:
            raise BatchError(f"{where}, is not UTF-8 text ({error}). Save the file as that.") from error
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.colno}"
            raise BatchError(f"{where}, is no JSON: {problem}. The file needs one whole object a line.") from error
        except (ValueError, TypeError) as error:
            raise BatchError(f"{where}: {error}") from error
    if not samples:
        raise BatchError(f"{path} has no samples. A line is {_FORMS}.")
    if all((sample["labels"][1:] == IGNORE_INDEX).all() for sample in samples):
        raise BatchError(f"{path} has nothing to train on: no label after a sample's first is a token.")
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
    given = {key: value for key, value in line.items() if value is not None} if isinstance(line, dict) else {}
    match given:
        case {names.HUGGING_FACE_IDS: list(ids)}:
            for key, values in given.items():
                if "mask" in key and not all(value == 1 for value in values):
                    raise BatchError(f"'{key}' hides tokens. Leave padding out, and give prompts the label -100.")
            return {_IDS: ids, "labels": given.get("labels", ids)}
        case {"messages": messages}:
            return tokenize_chat(tokenizer(), messages, **{key: given[key] for key in ("tools",) if given.get(key)})
        case {"text": str(text)} if text:
            ids, end = tokenizer()(text)[_IDS], tokenizer().eos_token_id
            return dict.fromkeys((_IDS, "labels"), ids if end is None or ids[-1:] == [end] else [*ids, end])
    raise BatchError(f"A line must be {_FORMS}.")


def _checked(sample: dict[str, list[int]], config: PretrainedConfig, max_tokens: int | None) -> dict[str, np.ndarray]:
    vocab_size = config.vocab_size
    for key, values in sample.items():
        if not isinstance(values, list) or not values or len(values) != len(sample[_IDS]):
            raise BatchError(f"'{_IDS}' and 'labels' must be lists of one length, and not empty.")
        for value in values:
            if type(value) is not int or not (0 <= value < vocab_size or (key, value) == ("labels", IGNORE_INDEX)):
                raise BatchError(f"'{key}' holds {value!r}, which is no token id of a vocabulary of {vocab_size}.")
    if max_tokens is not None and len(sample[_IDS]) > max_tokens:
        raise BatchError(f"It has {len(sample[_IDS])} tokens, more than the {max_tokens} of a row.")
    rotates = any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta"))
    if not rotates and len(sample[_IDS]) > (positions := getattr(config, "max_position_embeddings", math.inf)):
        raise BatchError(f"It has {len(sample[_IDS])} tokens, and the model only {positions} positions.")
    return {key: np.array(values, dtype=np.int32) for key, values in sample.items()}
