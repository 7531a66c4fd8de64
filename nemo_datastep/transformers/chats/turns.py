"""Write one turn of the assistant: the prompt that generation gives the model, and the reply that it should give."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.habits import END_OF_THINKING, REASONING_TAG, THINK, Habits, mark
from nemo_datastep.transformers.chats.messages import Message, length_in_common, reasoning_of, with_reasoning
from nemo_datastep.transformers.chats.rendering import Renderer
from nemo_datastep.transformers.chats.vocabulary import Vocabulary

_HERE, _CONTENT = mark("here"), mark("content")
_INLINE_REASONING = re.compile(rf"\s*{THINK}(.*?){END_OF_THINKING}(.*)", re.DOTALL)
_UNFINISHED_TAG = re.compile(r"<[^<>]*$")
_THINKING_IS_OFF = (
    "The turn has reasoning, and the chat template's generation prompt leaves no room for any. Switch it on by the "
    'template\'s option, such as enable_thinking=True; in a file, "chat_template_kwargs": {"enable_thinking": true}.'
)
_MAY_BE_A_MENTION = (
    "The content has a </think> that it does not open, and the chat template takes all before it for reasoning. If "
    "that is meant, begin the content with <think>. If it only names the tag, begin it with <think></think>."
)
_NEVER_STOPS = "The chat template ends the turn with no special token, so a model would never stop."
_NOT_LOCATED = (
    "The turn cannot be located in what the chat template writes, so its labels would be a guess. Use another "
    "template, or give 'input_ids' and 'labels'."
)


@dataclass(frozen=True)
class Turn:
    """The reply ends with the tag that stops generation. `whole` is the rendered chat, up to this turn."""

    prompt: str
    reply: str
    whole: str


@dataclass(frozen=True)
class TurnWriter:
    render: Renderer
    habits: Habits
    vocabulary: Vocabulary

    def with_render(self, **changes: Any) -> TurnWriter:
        return replace(self, render=replace(self.render, **changes))

    def write(self, messages: list[Message]) -> Turn:
        """The turn of the last message."""
        *before, message = messages
        if self.habits.doubles_thinking:
            message = _with_reasoning_apart(message)
        prompt = self._prompt(before)
        whole = self.render([*before, message])
        reply = self._reply(before, message, prompt, whole)
        if not _is_in(message.get("content") or "", reply):
            reply = self._reply_as_written(before, message, prompt)
        self._check_closing_tag(message, prompt, reply)
        if self._opens_reasoning(prompt):
            reply = self._inside_open_reasoning(reply)
        return Turn(prompt, self._up_to_the_stop(reply, before, message), whole)

    def _prompt(self, before: list[Message]) -> str:
        if before and self.habits.has_prompt:
            return self.render(before, generation_prompt=True)
        with_a_reply = self.render([*before, {"role": "assistant", "content": _HERE}])
        return with_a_reply.partition(_HERE)[0].rstrip(" ")  # A space belongs to the first word's token.

    def _reply(self, before: list[Message], message: Message, prompt: str, whole: str) -> str:
        """All that the template writes for the message after the prompt."""
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if not before:
            raise BatchError(_NOT_LOCATED)
        # The whole does not go on from the prompt, so compare only what follows the message before.
        marked = [*before[:-1], before[-1] | {"content": (before[-1].get("content") or "") + _HERE}]
        _, is_in_prompt, prompts_end = self._prompt(marked).rpartition(_HERE)
        _, is_in_whole, wholes_end = self.render([*marked, message]).rpartition(_HERE)
        if not is_in_prompt or not is_in_whole:
            raise BatchError(_NOT_LOCATED)
        if wholes_end.startswith(prompts_end):  # Only the history differs: Mistral has moved the system prompt.
            return wholes_end[len(prompts_end) :]
        # The prompt ends with something that a written reply lacks: R1's <think>, or Gemma 4's empty reasoning.
        header = _UNFINISHED_TAG.sub("", prompts_end[: length_in_common(prompts_end, wholes_end)])
        reply = wholes_end[len(header) :]
        if not self._opens_reasoning(prompt):
            _check_begins_with_the_answer(reply, message)
        return reply

    def _reply_as_written(self, before: list[Message], message: Message, prompt: str) -> str:
        """For a content that the template cuts at its tags for reasoning. A mark is rendered in its place."""
        content = message["content"]
        if not REASONING_TAG.search(content):
            raise BatchError("The chat template leaves out or changes a part of the turn's content.")
        thinking_is_off = prompt.rstrip().endswith(END_OF_THINKING)
        if found := _INLINE_REASONING.fullmatch(content):
            reasoning, answer = found[1], found[2].lstrip()
            if thinking_is_off and not reasoning.strip():
                return self._reply_with(_CONTENT, before, message, prompt).replace(_CONTENT, answer)
            # Qwen3's template writes the reasoning, and only stumbles over a further tag in the answer.
            reply = self._reply_with(content.removesuffix(answer) + _CONTENT, before, message, prompt)
            if END_OF_THINKING in reply and _is_in(reasoning, reply) and not thinking_is_off:
                return reply.replace(_CONTENT, answer)
        if thinking_is_off:
            raise BatchError(_THINKING_IS_OFF)
        # R1's template drops the reasoning from every turn, even the last.
        return self._reply_with(_CONTENT, before, message, prompt).replace(_CONTENT, content)

    def _reply_with(self, content: str, before: list[Message], message: Message, prompt: str) -> str:
        changed = message | {"content": content}
        return self._reply(before, changed, prompt, self.render([*before, changed]))

    def _check_closing_tag(self, message: Message, prompt: str, reply: str) -> None:
        """Many templates take all before a closing tag for reasoning, also where an answer only names the tag."""
        content = message.get("content") or ""
        if content.lstrip().startswith(THINK) and END_OF_THINKING not in content and self._opens_reasoning(prompt):
            raise BatchError(f"The content opens {THINK} and never closes it, so it has no answer.")
        if END_OF_THINKING not in content or _plainly_begins_with_reasoning(content):
            return
        taken_for_reasoning = reply.partition(END_OF_THINKING)[0]
        is_open = self._opens_reasoning(prompt) or taken_for_reasoning.lstrip().startswith(THINK)
        if is_open and content.partition(END_OF_THINKING)[0].strip() in taken_for_reasoning:
            raise BatchError(_MAY_BE_A_MENTION)

    def _opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.habits.opening)

    def _inside_open_reasoning(self, reply: str) -> str:
        """The reply must not open it again, and must close it, or its answer would be taken for reasoning."""
        opening, closing = self.habits.opening, self.habits.closing
        # DeepSeek V3.1 closes it before every content, also one that brings its own.
        beginning = reply.lstrip().removeprefix(closing.strip()).lstrip()
        if beginning.startswith(opening):
            reply = beginning.removeprefix(opening).lstrip("\n")
        return reply if closing.strip() in reply else closing + reply

    def _up_to_the_stop(self, reply: str, before: list[Message], message: Message) -> str:
        stop = self.habits.stop
        if stop is None:
            next_role = self.habits.next_role["tool" if message.get("tool_calls") else "user"]
            if next_role is not None:
                return reply + next_role
        elif stop in reply:
            own, _, rest = reply.partition(stop)
            if stop in rest:
                raise BatchError(f"The chat template writes {stop} inside the turn, where a model would stop.")
            return own + stop
        # A turn that calls a tool may have a stop of its own, such as gpt-oss's <|call|>.
        reply = reply.rstrip()
        if reply.endswith(tuple(self.habits.end_tags)):
            return reply
        last_tag = next((tag for tag in self.vocabulary.special if reply.endswith(tag)), None)
        if last_tag is None or self._closes_each_call(last_tag, before, message):
            raise BatchError(_NEVER_STOPS)
        return reply

    def _closes_each_call(self, tag: str, before: list[Message], message: Message) -> bool:
        """Whether the template also writes the tag between two calls, so that generation cannot stop at it."""
        calls = message.get("tool_calls", [])
        try:
            with_more_calls = self.render([*before, message | {"tool_calls": calls * 2}])
        except BatchError:  # The template takes only one call.
            return False
        return with_more_calls.count(tag) > self.render([*before, message]).count(tag)


def _with_reasoning_apart(message: Message) -> Message:
    found = _INLINE_REASONING.fullmatch(message.get("content", ""))
    if found is None or reasoning_of(message):
        return message
    reasoning, answer = found[1].strip(), found[2].lstrip()
    return (with_reasoning(message, reasoning) if reasoning else message) | {"content": answer}


def _plainly_begins_with_reasoning(content: str) -> bool:
    """It opens it, or it is what R1 generates after a prompt that has: thoughts, and the tag on a line of its own."""
    if content.lstrip().startswith(THINK):
        return True
    before, _, after = content.partition(END_OF_THINKING)
    is_on_its_own_line = before.endswith("\n") and after.startswith("\n")
    is_in_a_code_block = before.count("```") % 2 == 1
    return is_on_its_own_line and not is_in_a_code_block and THINK not in before


def _is_in(content: str, reply: str) -> bool:
    """Templates may change the white space, also around reasoning."""
    if content.strip() in reply:
        return True
    if content.count(END_OF_THINKING) > max(reply.count(END_OF_THINKING), 1):  # The first may become another tag.
        return False
    rest = "".join(reply.split())
    for part in filter(str.strip, REASONING_TAG.split(content)):
        _, found, rest = rest.partition("".join(part.split()))
        if not found:
            return False
    return True


def _check_begins_with_the_answer(reply: str, message: Message) -> None:
    """The prompt holds something in place of reasoning, such as an empty pair of tags."""
    content = (message.get("content") or "").strip()
    if reasoning_of(message) or (REASONING_TAG.search(content) and content not in reply):
        raise BatchError(_THINKING_IS_OFF)
    if not message.get("tool_calls") and not reply.lstrip().startswith(content):
        raise BatchError(_NOT_LOCATED)
