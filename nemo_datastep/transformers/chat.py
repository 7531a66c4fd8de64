"""A chat as `input_ids` and `labels`, by the tokenizer's own template."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.field import IGNORE_INDEX

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = Mapping[str, object]
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "observation")
_MARK = "\ue000content\ue000"  # from Unicode's private use area


def tokenize_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], **template_options: object
) -> dict[str, list[int]]:
    """The labels are unshifted, and -100 but on the assistant's turns and the token that ends each.

    The template needs no generation markers. `template_options`, such as `tools`, go to `apply_chat_template`.
    """
    from jinja2 import TemplateError

    turns = _trained_turns(messages)
    if not tokenizer.chat_template or not tokenizer.is_fast:
        raise BatchError(f"The tokenizer of {tokenizer.name_or_path} has no chat template, or is no fast one.")
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **template_options)
    try:
        text = render(list(messages))
        places = [_locate(render, list(messages), turn, text) for turn in turns]
    except TemplateError as error:
        raise BatchError(f"The chat template cannot write this chat: {error}") from error
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, spans = encoded[names.HUGGING_FACE_IDS], encoded["offset_mapping"]
    special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special} | {tokenizer.eos_token_id}
    labels = [IGNORE_INDEX] * len(ids)
    for start, end, closing in places:
        inside = [at for at, (first, last) in enumerate(spans) if last > start and first < end]
        if closing is None:  # it is inside
            inside = inside[: max((n + 1 for n, at in enumerate(inside) if ids[at] in special), default=len(inside))]
        else:
            after = [at for at, (_, last) in enumerate(spans) if last > end and text[end:last].strip()][:1]
            if (
                after
                and ids[after[0]] in special
                and closing.lstrip().startswith(text[end : spans[after[0]][1]].strip())
            ):
                inside = list(range((inside or after)[0], after[0] + 1))
        for at in inside:
            labels[at] = ids[at]
    if special.isdisjoint(labels):
        raise BatchError(
            "The chat template ends no assistant's turn with a special token, so a model would never stop."
        )
    return {names.HUGGING_FACE_IDS: ids, "labels": labels}


def _trained_turns(messages: Sequence[Message]) -> list[int]:
    is_list = isinstance(messages, (list, tuple))
    if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise BatchError("A chat is a list of messages, each a dict with 'role' and 'content'.")
    for at, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise BatchError(f"Message {at} has the role {message['role']!r}. Use one of {_ROLES}.")
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise BatchError(f"Message {at} has no 'content' that is a string.")
        if message.get("weight") not in (None, 0, 1):
            raise BatchError(f"Message {at} has a 'weight' other than 0 or 1.")
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0]
    if not turns:
        raise BatchError("The chat has no message with the role 'assistant' to train on.")
    return turns


def _locate(render: Callable[..., str], messages: list[Message], turn: int, text: str) -> tuple[int, int, str | None]:
    """Where a turn's own words start and end in `text`, and what closes it when it is the last, if that is apart."""
    before, message, start, end, closing = messages[:turn], messages[turn], None, None, None
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    if message.get("tool_calls"):
        so_far = render([*before, message])
        if so_far == render([*before, {**plain, "content": message.get("content") or ""}]):
            raise BatchError(f"The chat template leaves out the 'tool_calls' of message {turn}.")
        end = len(so_far) if text.startswith(so_far) else None
    marked = [*before, {**plain, "content": _MARK}]
    if len(around := render(marked + messages[turn + 1 :] * (end is None)).split(_MARK)) == 2:
        start = len(around[0]) if text.startswith(around[0]) else None
        if end is None and text.endswith(around[1]):
            end, closing = len(text) - len(around[1]), render(marked).rpartition(_MARK)[2]
    if turn:  # what the model is prompted with is surer, where the template has such a prompt
        prompt = render(before, add_generation_prompt=True)
        start = len(prompt) if text.startswith(prompt) and prompt != render(before) else start
    if start is None or end is None or end < start:
        raise BatchError(
            f"The assistant's turn {turn} cannot be located in what the chat template writes, so its labels would be a "
            "guess. Use another template, or give 'input_ids' and 'labels'."
        )
    return start, end, closing
