"""Run a chat template."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.messages import Message, function_of, with_arguments

if TYPE_CHECKING:
    import jinja2

NoContent = Literal["as given", "empty", "none"]

# What a template gets when it asks for today's date, so that samples are the same on every day.
FIXED_DATE = datetime(2024, 7, 26)


@dataclass(frozen=True)
class Dialect:
    """The form in which a template is given a message.

    nests_calls: each call gets OpenAI's "type" and "function", where it lacks them.
    no_content: what stands for the content of a message that only calls tools.
    """

    content_as_parts: bool = False
    nests_calls: bool = False
    arguments_as_json: bool = False
    no_content: NoContent = "as given"

    def of(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            if self.nests_calls:
                calls = [_nested(call) for call in calls]
            if self.arguments_as_json:
                calls = [_with_json_arguments(call) for call in calls]
            message = message | {"tool_calls": calls}
            if not message.get("content") and self.no_content != "as given":
                message = message | {"content": "" if self.no_content == "empty" else None}
        if self.content_as_parts and isinstance(message.get("content"), str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


@dataclass(frozen=True)
class Renderer:
    """`variables` are all that the template gets beside the messages, its globals included."""

    template: jinja2.Template
    variables: Mapping[str, Any]
    dialect: Dialect = Dialect()

    def __call__(self, messages: list[Message], generation_prompt: bool = False) -> str:
        given = [self.dialect.of(message) for message in messages]
        variables = {**self.variables, "messages": given, "add_generation_prompt": generation_prompt}
        try:
            # This is `render`, less the copying of the template's globals, which takes as long as a short chat.
            return "".join(self.template.root_render_func(self.template.new_context(variables, shared=True)))
        except Exception as error:  # A template is a program, which may raise anything.
            raise BatchError(f"The chat template cannot write this chat: {error}") from error


@functools.lru_cache(maxsize=16)
def compiled(source: str) -> jinja2.Template:
    """In transformers' own sandbox.

    `apply_chat_template` has no way to fix the date, and it copies the whole chat for each of our many small renders.
    transformers 4.57 to 5.27 have this private function, and a test compares its results with the public one's.
    """
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        sandbox: Any = _compile_jinja_template(source).environment.overlay()
    except TemplateError as error:
        raise BatchError(f"The chat template is no valid Jinja: {error}") from error
    sandbox.getattr = _with_shortcuts(sandbox.getattr)
    return sandbox.from_string(source)


def _with_shortcuts(look_up: Callable[[object, str], object]) -> Callable[[object, str], object]:
    """The sandbox's checks take half of a render, and most are of these few harmless attributes."""
    from jinja2.runtime import LoopContext

    def quick_look_up(owner: Any, name: str) -> object:
        if type(owner) is LoopContext and name in ("first", "last", "index", "index0"):
            return getattr(owner, name)
        if type(owner) is dict and name in ("role", "content") and name in owner:
            return owner[name]
        return look_up(owner, name)

    return quick_look_up


def _nested(call: Any) -> object:
    return {"type": "function", "function": call, **call} if isinstance(call, dict) else call


def _with_json_arguments(call: Any) -> object:
    function = function_of(call)
    if function is None:
        return call
    return with_arguments(call, json.dumps(function.get("arguments", {}), ensure_ascii=False))
