"""Find a form of the chat in which the template leaves nothing out, or say what it does leave out.

Each turn is written with marks in place of its texts, and the marks are looked for. That depends only on which roles
and fields the turn has, so it is done once for all turns of one shape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.habits import mark
from nemo_datastep.transformers.chats.messages import (
    FURTHER_KEYS,
    Chat,
    Message,
    function_of,
    reasoning_of,
    with_arguments,
    with_reasoning,
)
from nemo_datastep.transformers.chats.rendering import Dialect, NoContent
from nemo_datastep.transformers.chats.turns import Turn, TurnWriter

_DATA_OPTIONS = ("tools", "documents")
_FIXES = {
    "reasoning": "Put it into the content as <think>...</think>, or remove it.",
    "tool's name": "Give the call the 'id' that this template expects.",
    "content": "Use a role and a place that the template writes, or another template.",
    "'tool_calls'": "Use a template that writes them, in that number and beside that content.",
}
_OTHER_FIX = "Use a template that writes them, or give tools as the option 'tools' and calls as 'tool_calls'."


@dataclass(frozen=True)
class _Loss:
    """`back` counts the messages from the turn back to the one whose `field` is left out."""

    back: int
    field: str


@dataclass(frozen=True)
class _Refusal:
    """`losses` is infinite where the template could not write the chat at all."""

    losses: float
    reason: str


class Dialects:
    """It serves one template with one set of options."""

    def __init__(self) -> None:
        self._losses: dict[Hashable, list[_Loss]] = {}
        self._written_options: set[str] = set()

    def writer_for(self, chat: Chat, writer: TurnWriter) -> TurnWriter:
        self._check_options_are_written(writer)
        refusals = []
        for dialect in _candidates(chat, writer.render.dialect.content_as_parts):
            candidate = writer if dialect == writer.render.dialect else writer.with_render(dialect=dialect)
            refusal = self._refusal(chat, candidate)
            if refusal is None:
                return candidate
            refusals.append(refusal)
        nearest_to_right = min(refusals, key=lambda refusal: refusal.losses)
        raise BatchError(nearest_to_right.reason)

    def _refusal(self, chat: Chat, writer: TurnWriter) -> _Refusal | None:
        """Each turn answers for itself, and for the messages since the turn before."""
        for previous, turn in itertools.pairwise([-1, *chat.trained]):
            messages = chat.messages[: turn + 1] if previous < 0 else chat.excerpt(previous, turn)
            try:
                losses = self._known_losses(messages, turn - previous, writer)
            except BatchError as error:  # That may be for a value, such as an id, so it is not remembered.
                return _Refusal(math.inf, f"Message {turn}: {error}")
            if losses:
                at, field = turn - losses[0].back, losses[0].field
                what = f"the {field} of message {at}, of the role '{chat.messages[at]['role']}'"
                return _Refusal(len(losses), f"The chat template leaves out {what}. {_FIXES.get(field, _OTHER_FIX)}")
        return None

    def _known_losses(self, messages: list[Message], new: int, writer: TurnWriter) -> list[_Loss]:
        has_options = tuple(bool(writer.render.variables.get(name)) for name in _DATA_OPTIONS)
        shape = writer.render.dialect, has_options, new, *map(_shape, messages)
        if shape not in self._losses:
            self._losses[shape] = _losses(messages, new, writer)
        return self._losses[shape]

    def _check_options_are_written(self, writer: TurnWriter) -> None:
        for name in _DATA_OPTIONS:
            if not writer.render.variables.get(name) or name in self._written_options:
                continue
            without = replace(writer.render, variables={**writer.render.variables, name: None})
            question = [{"role": "user", "content": mark("asked")}]
            if writer.render(question, generation_prompt=True) == without(question, generation_prompt=True):
                raise BatchError(f"The chat template leaves out the '{name}'. Use one that writes them, or drop them.")
            self._written_options.add(name)


def _candidates(chat: Chat, as_parts: bool) -> list[Dialect]:
    if not any("tool_calls" in message for message in chat.messages):
        return [Dialect(as_parts)]
    no_contents: tuple[NoContent, ...] = ("as given", "empty", "none")
    forms = itertools.product((False, True), (False, True), no_contents)
    return [Dialect(as_parts, nests, as_json, no_content) for nests, as_json, no_content in forms]


def _shape(message: Message) -> Hashable:
    has_text = bool(message.get("content", "").strip())
    if len(message) == 2 and has_text:
        return message["role"]
    # Some templates write a call's id, and its name only as far as that holds it.
    calls = tuple(tuple(call) if isinstance(call, dict) else None for call in message.get("tool_calls", ()))
    return message["role"], has_text, calls, *((key, bool(value)) for key, value in message.items())


def _losses(messages: list[Message], new: int, writer: TurnWriter) -> list[_Loss]:
    """Among the last `new` messages, of which the very last is the turn."""
    with_marks = [_marked(message, number) for number, message in enumerate(messages)]
    marked = [message for message, _ in with_marks]
    turn = writer.write(marked)
    last = len(marked) - 1
    losses = []
    for at in range(len(marked) - new, len(marked)):
        message, marks = with_marks[at]
        is_the_turn = at == last
        fields = _fields_missing_from(turn.reply if is_the_turn else turn.prompt, marks)
        if not is_the_turn and message["role"] == "assistant":
            # The reasoning of an earlier turn is the template's to drop.
            fields = [field for field in fields if field != "reasoning"]
        fields += _keys_without_effect(marked, at, turn, writer)
        losses += [_Loss(last - at, field) for field in fields]
    for call in marked[last].get("tool_calls", ()):
        function = function_of(call)
        if function and function["name"] not in turn.reply:
            losses.append(_Loss(0, "tool's name"))
    return losses


def _fields_missing_from(text: str, marks: dict[str, str]) -> list[str]:
    missing = []
    for own_mark, field in marks.items():
        # A template that expects a string of JSON prints a dict as Python does.
        is_misprinted = str(_marked_arguments(own_mark)) in text
        if own_mark not in text or is_misprinted:
            missing.append(field)
    return missing


def _keys_without_effect(messages: list[Message], at: int, turn: Turn, writer: TurnWriter) -> list[str]:
    """The further keys of one message without which the turn is written just the same."""
    message = messages[at]
    unread = []
    for key in filter(message.get, FURTHER_KEYS):
        without = {name: value for name, value in message.items() if name != key}
        if writer.write([*messages[:at], without, *messages[at + 1 :]]) == turn:
            unread.append(f"'{key}'")
    return unread


def _marked(message: Message, number: int) -> tuple[Message, dict[str, str]]:
    """The message with marks in place of its texts, and the field that each mark stands for."""
    fields: dict[str, str] = {}

    def new_mark(field: str) -> str:
        own = mark(f"{number}n{len(fields)}")
        fields[own] = field
        return own

    def marked_call(call: Message) -> object:
        own = new_mark("'tool_calls'")
        return own if function_of(call) is None else with_arguments(call, _marked_arguments(own))

    if "tool_calls" in message:
        message = message | {"tool_calls": [marked_call(call) for call in message["tool_calls"]]}
    if message.get("content", "").strip():
        message = message | {"content": new_mark("content")}
    if reasoning_of(message):
        message = with_reasoning(message, new_mark("reasoning"))
    return message, fields


def _marked_arguments(own_mark: str) -> dict[str, str]:
    return {"argument": own_mark}
