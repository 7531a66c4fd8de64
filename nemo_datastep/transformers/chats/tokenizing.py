"""`chat_samples` and `tokenize_chat`."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_datastep.errors import BatchError
from nemo_datastep.packing.items import ChatSamples
from nemo_datastep.step import names
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.transformers.chats import habits, rendering
from nemo_datastep.transformers.chats.dialects import Dialects
from nemo_datastep.transformers.chats.messages import Chat, checked_chat
from nemo_datastep.transformers.chats.passages import Passage, passages_of
from nemo_datastep.transformers.chats.turns import TurnWriter
from nemo_datastep.transformers.chats.vocabulary import Vocabulary, escaped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Sample = dict[str, list[int]]

GENERATION_CONFIG = "generation_config.json"
# Options of `apply_chat_template` that would make the text or the ids other than generation's.
_REFUSED_OPTIONS = (
    "messages",
    "add_generation_prompt",
    "continue_final_message",
    "truncation",
    "max_length",
    "padding",
)
_MOST_OPTIONS_KEPT = 64  # Each line of a file may have options of its own.


def chat_samples(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, object]], **template_options: object
) -> ChatSamples[Sample]:
    """The samples that train each of the assistant's turns on exactly what the model sees when it generates that turn.

    Most chats give one. A template that rewrites earlier turns, as by dropping their reasoning, gives more.

    Args:
        tokenizer: a fast one with a chat template, which needs no generation markers.
        messages: dicts with "role" and "content". A turn with "weight": 0 or "train": false is only context.
        template_options: such as `tools` or `enable_thinking`, as for `apply_chat_template`.

    Returns:
        Dicts of `input_ids` and unshifted `labels`, which are -100 but on the replies and the token that stops each.

    Raises:
        BatchError: for a malformed chat, and if the template would leave out something that it holds.

    Example:
        loader = PackedLoader([chat_samples(tokenizer, chat) for chat in chats], max_tokens=4096, samples_per_step=8)
    """
    return chat_tokenizer(tokenizer).samples(messages, template_options)


def tokenize_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, object]], **template_options: object
) -> Sample:
    """The one sample of a chat. It takes what `chat_samples` takes, and refuses a chat that needs several."""
    samples = chat_samples(tokenizer, messages, **template_options)
    if len(samples) > 1:
        raise BatchError(
            f"The chat template shows the turns different histories, so this chat needs {len(samples)} samples. Use "
            "chat_samples(tokenizer, messages), whose result PackedLoader takes as one item."
        )
    return samples[0]


def chat_tokenizer(tokenizer: PreTrainedTokenizerBase) -> ChatTokenizer:
    """What was learned of a tokenizer is kept for as long as its tokens stay the same."""
    if not tokenizer.is_fast:
        raise BatchError(f"The tokenizer of {tokenizer.name_or_path} is no fast one.")
    added = tuple((token.content, token.special) for token in tokenizer.added_tokens_decoder.values())
    return _kept_chat_tokenizer(tokenizer, added, repr(tokenizer.special_tokens_map))


@functools.lru_cache(maxsize=4)
def _kept_chat_tokenizer(tokenizer: PreTrainedTokenizerBase, *_: object) -> ChatTokenizer:
    return ChatTokenizer(tokenizer)


@dataclass(frozen=True)
class _Learned:
    writer: TurnWriter
    dialects: Dialects


class ChatTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self._learned: dict[tuple[str, str], _Learned] = {}

    def samples(self, messages: object, options: Mapping[str, Any]) -> ChatSamples[Sample]:
        chat = checked_chat(messages)
        settings = dict(options)
        data = {"tools": as_schemas(settings.pop("tools", None)), "documents": settings.pop("documents", None)}
        learned = self._learn(settings, data["tools"])

        writer, known = learned.writer, learned.writer.habits
        if any(data.values()):
            variables = {**writer.render.variables, **escaped(data, known.control_tags)}
            writer = writer.with_render(variables=variables)
        chat = Chat(escaped(chat.messages, known.control_tags), chat.trained)

        passages = passages_of(chat, learned.dialects.writer_for(chat, writer))
        return ChatSamples(sample for passage in passages for sample in self._tokenized(passage))

    def _learn(self, settings: dict[str, Any], tools: object) -> _Learned:
        given_template = settings.pop("chat_template", None)
        if not self.tokenizer.chat_template and not given_template:
            raise BatchError(f"The tokenizer of {self.tokenizer.name_or_path} has no chat template.")
        source = self.tokenizer.get_chat_template(given_template, tools)
        key = source, repr(settings)
        if key not in self._learned:
            if refused := [name for name in _REFUSED_OPTIONS if settings.get(name)]:
                raise BatchError(f"The option '{refused[0]}' would change what generation sees. Leave it out.")
            template = rendering.compiled(source)
            variables = {
                **template.globals,
                **self.tokenizer.special_tokens_map,
                "tools": None,
                "documents": None,
                "strftime_now": rendering.FIXED_DATE.strftime,
                **settings,
            }
            render = habits.in_a_form_that_it_writes(rendering.Renderer(template, variables))
            known = habits.learn(render, self.vocabulary, self._end_tags)
            if len(self._learned) >= _MOST_OPTIONS_KEPT:
                self._learned.clear()
            self._learned[key] = _Learned(TurnWriter(render, known, self.vocabulary), Dialects())
        return self._learned[key]

    @functools.cached_property
    def _end_tags(self) -> set[str]:
        end_ids = {self.tokenizer.eos_token_id, *_end_ids_of_the_model(self.tokenizer.name_or_path)}
        return {tag for tag, id_ in self.vocabulary.tags.items() if id_ in end_ids}

    def _tokenized(self, passage: Passage) -> Iterator[Sample]:
        text = passage.text
        encoding = self.vocabulary.encode(text)
        ids = encoding.ids
        trained: list[tuple[int, int]] = []  # stretches of `ids` that no sample has got yet
        for start, end in passage.replies:
            first = self.vocabulary.length_of_prompt(encoding, ids, text, start)
            last = encoding.char_to_token(end - 1)
            if first is not None and last is not None:
                trained.append((first, last + 1))
                continue
            # The reply's beginning has merged with the prompt's end, which generation cannot do. So it gets tokens of
            # its own, and no later turn can go on from those.
            prompt = self.vocabulary.ids(text[:start])
            own_ids = prompt + self.vocabulary.continuation(text[start:end])
            if trained and own_ids[: trained[-1][1]] != ids[: trained[-1][1]]:
                yield labelled(ids[: trained[-1][1]], trained)
                trained = []
            yield labelled(own_ids, [*trained, (len(prompt), len(own_ids))])
            trained = []
        if trained:
            yield labelled(ids, trained)


def labelled(ids: list[int], trained: list[tuple[int, int]]) -> Sample:
    labels = [IGNORE_INDEX] * len(ids)
    for start, end in trained:
        labels[start:end] = ids[start:end]
    return {names.HUGGING_FACE_IDS: ids, "labels": labels}


def as_schemas(tools: Any) -> list[object] | None:
    """As in `apply_chat_template`, a tool is its JSON schema or a Python function."""
    if not tools:
        return None
    from transformers.utils import get_json_schema

    if not isinstance(tools, (list, tuple)) or not all(isinstance(tool, dict) or callable(tool) for tool in tools):
        raise BatchError("'tools' must be a list of JSON schemas.")
    return [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools]


def _end_ids_of_the_model(name_or_folder: str) -> list[int]:
    """From a generation config that lies beside the tokenizer. Nothing is downloaded."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name_or_folder, GENERATION_CONFIG, local_files_only=True)
        given = json.loads(Path(path or "").read_bytes()).get("eos_token_id")
    except (OSError, ValueError, AttributeError):  # There is none that generation could read either.
        return []
    return given if isinstance(given, list) else [given]
