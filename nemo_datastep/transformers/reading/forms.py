"""The forms of a line. Each comes to a chat, a text, token ids, or a pair of those. Nothing is tokenized here."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.transformers.chats.messages import decoded, length_in_common

Line = dict[str, Any]
Messages = list[dict[str, Any]]

FORMS = (
    "'messages', 'conversations', 'instruction' with 'output', 'prompt' with 'completion', 'chosen' with 'rejected', "
    f"'text' or '{names.HUGGING_FACE_IDS}'"
)
_CHAT_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("question", "query", "input", "context")
_ANSWER_KEYS = ("response", "output", "answer")
_ONLY_FOR_CHATS = (
    "system",
    "system_prompt",
    "tools",
    "functions",
    "chat_template_kwargs",
    "enable_thinking",
    "history",
)
_FILTER = "Filter by that column, or drop it."
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


@dataclass(frozen=True)
class ChatLine:
    messages: Messages
    options: dict[str, Any]


@dataclass(frozen=True)
class TextLine:
    """Only `text` is trained, and an end token."""

    prompt: str
    text: str


@dataclass(frozen=True)
class IdsLine:
    ids: object
    labels: object


@dataclass(frozen=True)
class PairLine:
    chosen: ChatLine | TextLine
    rejected: ChatLine | TextLine


def form_of(value: object) -> ChatLine | TextLine | IdsLine | PairLine:
    if not isinstance(value, dict):
        raise BatchError(f"A line must be an object with {FORMS}.")
    line = {key: member for key, member in value.items() if member is not None}
    _refuse_what_would_be_ignored(line)
    if names.HUGGING_FACE_IDS in line:
        return _ids(line)
    if "labels" in line:
        raise BatchError(f"It has 'labels', and no '{names.HUGGING_FACE_IDS}' for them to go with.")
    if "chosen" in line or "rejected" in line:
        return _pair(line)
    if "completion" in line:
        return _answered(line, _prompt(line), "completion")
    if (chat_key := _chat_key(line)) is not None:
        return _whole_chat(line, chat_key)
    if "instruction" in line and "output" in line:
        return _chat_line(line, [*_alpaca_prompt(line), {"role": "assistant", "content": line["output"]}])
    if isinstance(line.get("text"), str) and line["text"]:
        return _text(line)
    raise BatchError(f"A line must be an object with {FORMS}. This one has {sorted(line)}.")


def _refuse_what_would_be_ignored(line: Line) -> None:
    if line.get("label", True) is not True:
        raise BatchError(f"It has the 'label' {line['label']!r}, which training would ignore. {_FILTER}")
    for key in ("train", "weight"):
        if line.get(key, 1) != 1:
            raise BatchError(f"It has '{key}': {line[key]!r}, and all lines count alike. {_FILTER}")
    if "function_call" in line:
        raise BatchError("It has a 'function_call' outside its messages. Put it into the assistant's message.")
    for key in _MEDIA:
        if line.get(key):
            raise BatchError(f"It has '{key}', and only text is trained. Drop that column to train without it.")


def _ids(line: Line) -> IdsLine:
    for key, values in line.items():
        if "mask" in key and isinstance(values, list) and not all(value == 1 for value in values):
            raise BatchError(f"'{key}' hides tokens. Leave padding out, and give prompts the label -100.")
    ids = line[names.HUGGING_FACE_IDS]
    return IdsLine(ids, line.get("labels", ids))


def _text(line: Line) -> TextLine:
    prompt = line.get("prompt", "")
    if not isinstance(prompt, str) or not line["text"].startswith(prompt):
        raise BatchError(
            "Its 'text' does not begin with its 'prompt'. Rename 'text' to 'completion', or drop 'prompt'."
        )
    return _text_line(line, prompt, line["text"].removeprefix(prompt))


def _text_line(line: Line, prompt: str, text: str) -> TextLine:
    for key in _ONLY_FOR_CHATS:
        if line.get(key):
            raise BatchError(f"It has '{key}', which only a chat can use, beside plain text. Give lists of messages.")
    return TextLine(prompt, text)


def _pair(line: Line) -> PairLine:
    if "chosen" not in line or "rejected" not in line or "completion" in line:
        raise BatchError("A preference needs both 'chosen' and 'rejected', and no 'completion'.")
    if line.get("messages") == line["chosen"]:  # Some datasets repeat it there, for supervised training.
        line = {key: value for key, value in line.items() if key != "messages"}
    prompt = _prompt(line, is_needed=False)
    if prompt is None:
        _refuse_unless_repeated(line, _QUESTION_KEYS, line["chosen"], "Rename it to 'prompt'.")
    chosen, rejected = (_answered(line, prompt, side) for side in ("chosen", "rejected"))
    if isinstance(chosen, ChatLine) and isinstance(rejected, ChatLine):
        if all(message.get("role") in ("system", "assistant") for message in chosen.messages):
            raise BatchError("'chosen' has no question, and there is no 'prompt'. Give it that name.")
        shared = length_in_common(chosen.messages[:-1], rejected.messages[:-1])
        return PairLine(*(ChatLine(_untrained(side.messages, shared), side.options) for side in (chosen, rejected)))
    if not (isinstance(chosen, TextLine) and isinstance(rejected, TextLine)):
        raise BatchError("'chosen' and 'rejected' must both be chats, or both be text.")
    if prompt is None and chosen.text.split()[:1] != rejected.text.split()[:1]:
        raise BatchError("'chosen' and 'rejected' do not begin alike, and there is no 'prompt'. Give it that name.")
    return PairLine(chosen, rejected)


def _chat_key(line: Line) -> str | None:
    return next((key for key in _CHAT_KEYS if key in line), None)


def _prompt(line: Line, is_needed: bool = True) -> object:
    """What a completion, or both sides of a preference, follow."""
    keys = [key for key in ("prompt", *_CHAT_KEYS, "instruction") if key in line]
    if len(keys) > 1:
        raise BatchError(f"It has both '{keys[0]}' and '{keys[1]}', and either could be the prompt. Drop one.")
    if not keys and is_needed:
        raise BatchError("It has a 'completion' and no 'prompt'.")
    if keys == ["instruction"]:
        return _alpaca_prompt(line)
    return line[keys[0]] if keys else None


def _alpaca_prompt(line: Line) -> Messages:
    _refuse_unless_repeated(line, ("context",), [line["instruction"], line.get("input")], "Rename it to 'input'.")
    parts = [line["instruction"], line.get("input", "")]
    if not all(isinstance(part, str) for part in parts):
        raise BatchError("'instruction' and 'input' must be strings.")
    messages = []
    for exchange in line.get("history") or ():
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BatchError("'history' must be a list of [instruction, output] pairs.")
        messages += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return [*messages, {"role": "user", "content": "\n\n".join(part for part in parts if part)}]


def _whole_chat(line: Line, key: str) -> ChatLine:
    messages = _as_messages(line[key], key)
    if messages and messages[-1].get("role") != "assistant":
        _refuse_unless_repeated(line, _ANSWER_KEYS, messages, "Rename it to 'completion'.")
    if line.get("prompt"):
        messages = _untrained(messages, _end_of_the_prompt(_as_question(line["prompt"]), messages, key))
    return _chat_line(line, messages)


def _answered(line: Line, prompt: object, key: str) -> ChatLine | TextLine:
    """A completion, or one side of a pair, after its prompt. Two strings are plain text, and all else is a chat."""
    given = line[key]
    if isinstance(given, str) and (prompt is None or isinstance(prompt, str)):
        return _text_line(line, prompt or "", given)
    if isinstance(given, str):
        given = {"role": "assistant", "content": given}
    answer = _as_messages([given] if isinstance(given, dict) else given, key)
    question = [] if prompt is None else _as_question(prompt)
    if answer and answer[0].get("role") == "assistant":
        return _chat_line(line, _untrained(question, len(question)) + answer)
    return _chat_line(line, _untrained(answer, _end_of_the_prompt(question, answer, key)))


def _as_question(prompt: object) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _as_messages(prompt, "prompt")


def _refuse_unless_repeated(line: Line, keys: tuple[str, ...], used: object, fix: str) -> None:
    """Those columns hold a part of the sample by their names, so they must not be left out."""
    for key in filter(line.get, keys):
        if json.dumps(line[key], default=str)[1:-1] not in json.dumps(used, default=str):
            raise BatchError(f"Its '{key}' would be left out. {fix}")


def _end_of_the_prompt(prompt: Messages, chat: Messages, key: str) -> int:
    """In a chat that repeats its prompt, perhaps after other messages such as the system's."""
    wanted = list(map(_gist, prompt))
    found = list(map(_gist, chat))
    for start in range(len(found)):
        if found[start : start + len(wanted)] == wanted:
            return start + len(wanted)
    raise BatchError(f"'{key}' neither answers its 'prompt' nor repeats it. Drop 'prompt' to train on all of the chat.")


def _gist(message: Line) -> tuple[object, str]:
    return message.get("role"), str(message.get("content")).strip()


def _chat_line(line: Line, messages: Messages) -> ChatLine:
    if system := line.get("system") or line.get("system_prompt"):
        if not isinstance(system, str):
            raise BatchError(f"Its 'system' is {system!r:.40}, which is no string.")
        if not messages or messages[0].get("role") != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif _gist(messages[0]) != ("system", system.strip()):
            raise BatchError("It has a 'system' beside another system message. Give one.")
    options = _member(line, "chat_template_kwargs", dict)
    if "chat_template" in options:
        raise BatchError("A line cannot bring its own 'chat_template'. Pass it to read_samples.")
    if "enable_thinking" in line:
        options = {"enable_thinking": line["enable_thinking"], **options}
    functions = [{"type": "function", "function": function} for function in _member(line, "functions", list)]
    if tools := _member(line, "tools", list) + functions:
        options = options | {"tools": tools}
    if isinstance(documents := line.get("documents"), list) and documents and isinstance(documents[0], dict):
        options = options | {"documents": documents}
    return ChatLine(messages, options)


def _member(line: Line, key: str, *kinds: type) -> Any:
    """It may be a string of JSON. One that is missing is empty."""
    try:
        value = decoded(line.get(key) or kinds[0](), f"'{key}'")
    except BatchError as error:
        raise BatchError(f"It {error}") from None
    if not isinstance(value, kinds):
        raise BatchError(f"'{key}' must be a {kinds[-1].__name__}.")
    return value


def _as_messages(given: object, key: str) -> Messages:
    if isinstance(given, str) and given.startswith("["):
        given = _member({key: given}, key, list)
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise BatchError(f"'{key}' must be a list of messages, each a dict with 'role' and 'content'.")
    return [_from_sharegpt(message) if "from" in message and "role" not in message else message for message in given]


def _from_sharegpt(message: Line) -> Line:
    speaker = str(message["from"])
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value"), **rest}
    called = _member(message, "value", list, dict)
    calls = [{"type": "function", "function": one} for one in (called if isinstance(called, list) else [called])]
    return {"role": "assistant", "content": "", "tool_calls": calls, **rest}


def _untrained(messages: Messages, count: int) -> Messages:
    """With the first `count` as context only."""
    context = [one | {"weight": 0} if one.get("role") == "assistant" else one for one in messages[:count]]
    return context + messages[count:]
