"""A tokenizer's tags, and encoding text in which some of them must stay text."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nemo_datastep.errors import BatchError

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerBase

# Unicode keeps this code point for a program's own use. Put inside a tag, it stops the tokenizer from seeing the tag.
_SEPARATOR = "\ufdd0"
# No vocabulary merges this character, of the private use area, with what follows it.
_ANCHOR = "\ue000"
_NEAR = 64  # characters before a reply, in which its prompt's last tag nearly always lies


class Vocabulary:
    """Tags are the tokenizer's added tokens, such as `<|im_end|>` and `<think>`. Some of them are special."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        added = tokenizer.added_tokens_decoder
        self.tags = {token.content: id_ for id_, token in added.items() if token.content.strip()}
        self.special = {token.content for token in added.values() if token.special and token.content.strip()}
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._any_tag = pattern_of(self.tags)
        self._ids_of_a_prompts_end = functools.lru_cache(maxsize=64)(self.ids)

    def tags_in(self, text: str) -> list[str]:
        return self._any_tag.findall(text)

    def encode(self, text: str, add_special_tokens: bool = False) -> Encoding:
        backend = self._backend_for_escapes if _has_escapes(text) else self._backend
        # transformers leaves the settings of its last call in the backend, and sets them anew for its next.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        try:
            return backend.encode(text, add_special_tokens=add_special_tokens)
        except TypeError:  # That is all that it says of a lone surrogate.
            raise BatchError("A text holds half of a character, such as \\ud83d from an emoji that was cut.") from None

    def ids(self, text: str) -> list[int]:
        return self.encode(text).ids

    def continuation(self, text: str) -> list[int]:
        """Its ids after a prompt. Encoded alone, it would get a space in front from many tokenizers."""
        encoding = self.encode(_ANCHOR + text)
        return [id_ for id_, (_, end) in zip(encoding.ids, encoding.offsets, strict=True) if end > len(_ANCHOR)]

    def length_of_prompt(self, encoding: Encoding, ids: list[int], text: str, end: int) -> int | None:
        """How many of the `ids` of `text` are those of `text[:end]`, or `None` if that alone would get other ones.

        A tokenizer cuts at tags before all else, so only what follows the prompt's last tag can differ.
        """
        nearby = list(self._any_tag.finditer(text, max(end - _NEAR, 0), end))
        found = nearby or list(self._any_tag.finditer(text, 0, end))
        start = found[-1].start() if found else 0
        first = encoding.char_to_token(start) if found else 0
        alone = self._ids_of_a_prompts_end(text[start:end])
        if first is None or ids[first : first + len(alone)] != alone:
            return None
        return first + len(alone)

    @functools.cached_property
    def _backend_for_escapes(self) -> Tokenizer:
        """A copy that drops the separators, once it has looked for tags."""
        from tokenizers import Tokenizer

        settings = json.loads(self._backend.to_str())
        # A template that writes JSON may have spelled the separator out.
        dropping = {"type": "Replace", "pattern": {"Regex": rf"{_SEPARATOR}|\\ufdd0"}, "content": ""}
        steps = [dropping] if settings["normalizer"] is None else [dropping, settings["normalizer"]]
        settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in settings["added_tokens"]:
            token["normalized"] = False
        return Tokenizer.from_str(json.dumps(settings))


def pattern_of(tags: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tags, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escaped(value: Any, tags: re.Pattern[str]) -> Any:
    """A copy of the JSON value in whose strings those tags will be encoded as plain text."""
    if isinstance(value, str):
        return tags.sub(_with_separator, value)
    if isinstance(value, dict):
        return {key: escaped(member, tags) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        return [escaped(member, tags) for member in value]
    return value


def _with_separator(tag: re.Match[str]) -> str:
    return tag[0][0] + _SEPARATOR + tag[0][1:]


def _has_escapes(text: str) -> bool:
    return _SEPARATOR in text or "\\ufdd0" in text
