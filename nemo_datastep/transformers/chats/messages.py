"""Check a chat, and bring its messages into the form that most templates read."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "observation", "environment")
# Templates differ in which of these they read, so a message gets its reasoning under all of them.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TRAINING_SWITCHES = ("weight", "train", "training", "loss", names.WEIGHTS)
_UNSUPPORTED_KEYS = ("train_detail", "mask", "masked", "audio", "refusal")
# Some templates read these, and write what they hold.
FURTHER_KEYS = ("function_calls", "functions", "tools", "tool_plan", "tool_responses")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Chat:
    """`trained` are the numbers of the assistant's messages that are trained on."""

    messages: list[Message]
    trained: list[int]

    def excerpt(self, previous: int, turn: int) -> list[Message]:
        """The chat's opening, and then only the messages from one assistant turn to a later one."""
        first_turn = next(at for at, message in enumerate(self.messages) if message["role"] == "assistant")
        return self.messages[:first_turn] + self.messages[previous : turn + 1]


def checked_chat(given: object) -> Chat:
    if not isinstance(given, (list, tuple)) or not all(isinstance(one, Mapping) and "role" in one for one in given):
        raise BatchError("A chat is a list of messages, each a dict with 'role' and 'content'.")
    messages = []
    trained = []
    for at, message in enumerate(given):
        try:
            messages.append(_checked_message(message))
            if _is_trained(message):
                trained.append(at)
        except BatchError as error:
            raise BatchError(f"Message {at} {error}") from None
    if not trained:
        raise BatchError("The chat has no message with the role 'assistant' to train on.")
    return Chat(messages, trained)


def reasoning_of(message: Message) -> str:
    return message.get(REASONING_KEYS[0], "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING_KEYS, reasoning)


def function_of(call: object) -> Message | None:
    """The part of a tool call that has its name and arguments. Some files leave out the level "function"."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else None


def with_arguments(call: Message, arguments: object) -> Message:
    if "function" in call:
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"arguments": arguments}


def length_in_common(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their beginnings."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _checked_message(given: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if given["role"] not in ROLES:
        raise BatchError(f"has the role {given['role']!r}. Use one of {ROLES}.")
    if len(message) == 2 and isinstance(message.get("content"), str):
        return message
    for key in _UNSUPPORTED_KEYS:
        if message.get(key):
            raise BatchError(f"has '{key}', which is not supported. To leave a turn untrained, give it \"weight\": 0.")
    reasonings = [message.pop(key) for key in REASONING_KEYS if key in message]
    if isinstance(message.get("content"), (list, tuple)):
        message["content"], thoughts = _joined_parts(message["content"])
        reasonings.append(thoughts)
    if reasoning := _the_one_reasoning(reasonings):
        message = with_reasoning(message, reasoning)
    if calls := _tool_calls(message.pop("tool_calls", None), message.pop("function_call", None)):
        message["tool_calls"] = calls
    may_lack_content = calls or message.get("function_calls")
    if not isinstance(message.get("content", "" if may_lack_content else None), str):
        raise BatchError("has no 'content' that is a string, or a list of parts of text. Write an object as JSON.")
    return message


def _is_trained(message: Mapping[str, Any]) -> bool:
    is_assistant = message["role"] == "assistant"
    is_trained = is_assistant
    for key in _TRAINING_SWITCHES:
        value = message.get(key)
        if value not in (None, 0, 1):
            raise BatchError(f"has a '{key}' other than 0 or 1.")
        if value and key != "weight" and not is_assistant:
            raise BatchError(f"has '{key}' on, and only the assistant's turns are trained.")
        if value == 0:
            is_trained = False
    return is_trained


def _joined_parts(parts: list[Any] | tuple[Any, ...]) -> tuple[str, str]:
    """The text and the reasoning in a list of parts."""
    texts = []
    thoughts = []
    for part in parts:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case _:
                kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
                raise BatchError(f'has a part of the type {kind!r}. Only {{"type": "text", "text": ...}} is trained.')
    return "".join(texts), "".join(thoughts)


def _the_one_reasoning(given: list[object]) -> str:
    if not all(isinstance(reasoning, str) for reasoning in given):
        raise BatchError("has reasoning that is no string.")
    distinct = {str(reasoning) for reasoning in given if reasoning}
    if len(distinct) > 1:
        raise BatchError(f"has two different reasonings. Give one, as '{REASONING_KEYS[0]}'.")
    return distinct.pop() if distinct else ""


def _tool_calls(calls: object, function_call: object) -> list[object]:
    """With their arguments as dicts. `function_call` is the older form of one call."""
    if function_call and calls:
        raise BatchError("has both 'function_call' and 'tool_calls'. Give all calls as 'tool_calls'.")
    if function_call:
        calls = [{"type": "function", "function": decoded(function_call, "a 'function_call'")}]
    calls = decoded(calls or [], "'tool_calls'")
    if not isinstance(calls, (list, tuple)):
        raise BatchError("has 'tool_calls' that are no list.")
    checked = []
    for call in calls:
        function = function_of(call)
        if not isinstance(call, dict):  # Some templates take a call as its finished text.
            checked.append(call)
            continue
        if function is None or not function.get("name") or "parameters" in function:
            raise BatchError('has a tool call that is not {"function": {"name": ..., "arguments": ...}}.')
        arguments = function.get("arguments")
        if arguments is None or isinstance(arguments, str):
            call = with_arguments(call, decoded((arguments or "").strip() or "{}", "tool arguments"))
        checked.append(call)
    return checked


def decoded(value: object, what: str) -> Any:
    """Files often hold an object as a string of JSON. The error goes on from "Message 3" or "It"."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BatchError(f"has {what} in a string that is no JSON: {error}.") from None
