"""Find out how a template writes turns, by rendering small chats whose texts are marks."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.messages import Message, length_in_common, with_reasoning
from nemo_datastep.transformers.chats.rendering import Dialect, Renderer
from nemo_datastep.transformers.chats.vocabulary import Vocabulary, pattern_of

THINK, END_OF_THINKING = "<think>", "</think>"
# These belong in a message's content, even where the tokenizer calls them special.
_REASONING_TAGS = (THINK, END_OF_THINKING, "[THINK]", "[/THINK]")
_LAST_TAG_AND_REST = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])[^<>\[\]]*$")


def mark(name: str | int) -> str:
    """A text that no template writes or changes."""
    return f"zQ{name}Qz"


_ASKED, _THOUGHT, _ANSWERED, _NEXT = map(mark, ("asked", "thought", "answered", "next"))
_QUESTION: Message = {"role": "user", "content": _ASKED}
_ANSWER: Message = {"role": "assistant", "content": _ANSWERED}
_NEXT_QUESTION: Message = {"role": "user", "content": _NEXT}


@dataclass(frozen=True)
class Habits:
    """What holds for all chats under one template and its options.

    has_prompt: the template can write all that comes before a reply, with no reply given.
    stop: the tag that closes a plain reply. It is `None` where the next role's tag does that.
    next_role: for those templates, what follows a reply up to the tag that opens a user's message, or a tool's.
    end_tags: those at which generation is known to stop.
    opening, closing: what stands around reasoning.
    doubles_thinking: it writes tags for reasoning also around a content that has its own.
    control_tags: those that give a chat its structure, and so stay text inside a message.
    """

    content_as_parts: bool
    has_prompt: bool
    stop: str | None
    next_role: dict[str, str | None]
    end_tags: frozenset[str]
    opening: str
    closing: str
    doubles_thinking: bool
    control_tags: re.Pattern[str]


def learn(render: Renderer, vocabulary: Vocabulary, end_tags: Collection[str]) -> Habits:
    render = _in_a_form_that_it_writes(render)
    as_last = render([_QUESTION, _ANSWER])
    in_history = render([_QUESTION, _ANSWER, _NEXT_QUESTION], generation_prompt=True)
    stop = _stop(_after(_ANSWERED, as_last), _after(_ANSWERED, in_history), vocabulary, end_tags)
    written_between = vocabulary.tags_in(_after(_ASKED, as_last) + _after(_ASKED, in_history))
    control_tags = {*vocabulary.special, *written_between}.difference(_REASONING_TAGS)
    delimiters = _around_reasoning(render)
    opening, closing = delimiters or (THINK, END_OF_THINKING)
    return Habits(
        content_as_parts=render.dialect.content_as_parts,
        has_prompt=_has_prompt(render, as_last),
        stop=stop,
        next_role={role: _next_role(render, role, as_last, vocabulary) for role in ("user", "tool") if stop is None},
        end_tags=frozenset(end_tags),
        opening=opening,
        closing=closing,
        doubles_thinking=delimiters is not None and _doubles_thinking(render),
        control_tags=pattern_of(control_tags),
    )


def _after(found: str, text: str) -> str:
    return text.rpartition(found)[2]


def _in_a_form_that_it_writes(render: Renderer) -> Renderer:
    """Templates of models that also see images want content as a list of parts, and lose a string."""
    errors = []
    for as_parts in (False, True):
        candidate = replace(render, dialect=Dialect(content_as_parts=as_parts))
        try:
            text = candidate([_QUESTION, _ANSWER])
        except BatchError as error:
            errors.append(error)
            continue
        if text.count(_ASKED) == text.count(_ANSWERED) == 1:
            return candidate
        errors.append(BatchError("The chat template does not write each message's content once, as it is."))
    raise errors[0]


def _has_prompt(render: Renderer, with_answer: str) -> bool:
    """Some templates need no generation prompt, since the reply follows the user's message at once."""
    prompt = render([_QUESTION], generation_prompt=True)
    before_the_answer = with_answer.partition(_ANSWERED)[0]
    return prompt != render([_QUESTION]) or before_the_answer.rstrip() == prompt.rstrip()


def _stop(as_last: str, in_history: str, vocabulary: Vocabulary, end_tags: Collection[str]) -> str | None:
    """From what follows an answer when it is the last message, and when another follows."""
    tags = vocabulary.tags_in(as_last)
    if not tags:
        return None
    # What only the last message gets ends the document, unless it takes the place of what closes the others.
    closing_tags = tags[: length_in_common(tags, vocabulary.tags_in(in_history))] or tags
    for tag in closing_tags:
        if tag in end_tags:
            return tag
    words = pattern_of(tags).sub("", as_last.partition(tags[0])[2])
    # Words after the first tag are the header of a next turn, which some templates always write.
    return closing_tags[0] if words.strip() else closing_tags[-1]


def _next_role(render: Renderer, role: str, with_answer: str, vocabulary: Vocabulary) -> str | None:
    try:
        text = render([_QUESTION, _ANSWER, {"role": role, "content": _NEXT}])
    except BatchError:
        return None
    added = _after(_ANSWERED, text).partition(_NEXT)[0].removeprefix(_after(_ANSWERED, with_answer))
    tags = vocabulary.tags_in(added)
    if not tags or tags[0] in _after(_ASKED, with_answer):  # A tag that opens every message cannot end a reply.
        return None
    return added.partition(tags[0])[0] + tags[0]


def _around_reasoning(render: Renderer) -> tuple[str, str] | None:
    """`None` if the template does not write a message's reasoning before its content."""
    try:
        text = render([_QUESTION, with_reasoning(_ANSWER, _THOUGHT)])
    except BatchError:
        return None
    before, _, rest = _after(_ASKED, text).partition(_THOUGHT)
    opening = _LAST_TAG_AND_REST.search(before)
    if opening is None or _ANSWERED not in rest:
        return None
    return opening[0].strip(), rest.partition(_ANSWERED)[0]


def _doubles_thinking(render: Renderer) -> bool:
    try:
        text = render([_QUESTION, _ANSWER | {"content": THINK + _THOUGHT + END_OF_THINKING + _ANSWERED}])
    except BatchError:  # It wants reasoning in its own key.
        return True
    return _after(_ASKED, text).count(END_OF_THINKING) > 1
