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
# Such as <think>, </thought> and [THINK]. They belong in a content, even where the tokenizer calls them special.
REASONING_TAG = re.compile(r"[<\[]/?(?:\w+:)?(?:think|thought)[>\]]", re.IGNORECASE)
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

    has_prompt: bool
    stop: str | None
    next_role: dict[str, str | None]
    end_tags: frozenset[str]
    opening: str
    closing: str
    doubles_thinking: bool
    control_tags: re.Pattern[str]


def learn(render: Renderer, vocabulary: Vocabulary, end_tags: Collection[str]) -> Habits:
    as_last = render([_QUESTION, _ANSWER])
    in_history = render([_QUESTION, _ANSWER, _NEXT_QUESTION], generation_prompt=True)
    prompt = render([_QUESTION], generation_prompt=True)
    after_the_last_answer = _after(_ANSWERED, as_last)
    after_an_earlier_answer = _after(_ANSWERED, in_history)

    # A template that ignores `add_generation_prompt` may write that prompt after every chat, also after an answer.
    heeds_the_flag = prompt != render([_QUESTION])
    tags_after_the_question = vocabulary.tags_in(_after(_ASKED, prompt))
    header_tags = [] if heeds_the_flag else tags_after_the_question[1:]  # The first closes the question.
    stop = _stop(after_the_last_answer, after_an_earlier_answer, vocabulary, end_tags, header_tags)
    has_prompt = heeds_the_flag or _is_prompt_enough(prompt, as_last, in_history, {*end_tags, stop or ""})

    between_messages = vocabulary.tags_in(_after(_ASKED, as_last) + _after(_ASKED, in_history))
    candidates = {*vocabulary.special, *between_messages}
    control_tags = {tag for tag in candidates if not REASONING_TAG.fullmatch(tag)}

    delimiters = _around_reasoning(render)
    opening, closing = delimiters or _opened_by(prompt)
    return Habits(
        has_prompt=has_prompt,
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


def in_a_form_that_it_writes(render: Renderer) -> Renderer:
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


def _is_prompt_enough(prompt: str, as_last: str, in_history: str, stops: set[str]) -> bool:
    """For a template that ignores `add_generation_prompt`: whether its text ends where a reply begins.

    It does if the reply follows the question at once, as under Mistral, and if the assistant's header ends every chat,
    as under Command R7B. Otherwise the template has only forgotten that header.
    """
    if as_last.partition(_ANSWERED)[0].rstrip() == prompt.rstrip():
        return True
    without_stops = pattern_of(filter(None, stops))
    ending, going_on = (without_stops.sub("", _after(_ANSWERED, text)) for text in (as_last, in_history))
    only_at_the_end = ending[length_in_common(ending, going_on) :]
    return bool(only_at_the_end.strip()) and prompt.endswith(only_at_the_end)


def _stop(
    as_last: str, in_history: str, vocabulary: Vocabulary, end_tags: Collection[str], header_tags: list[str]
) -> str | None:
    """From what follows an answer when it is the last message, and when another follows."""
    tags = vocabulary.tags_in(as_last)
    if not tags:
        return None
    # What only the last message gets ends the document, as Phi-3's end token does, unless it takes the place of what
    # closes the others, as gpt-oss's <|return|> does.
    closing_tags = tags[: length_in_common(tags, vocabulary.tags_in(in_history))] or tags
    for tag in closing_tags:
        if tag in end_tags:
            return tag
    return next((tag for tag in reversed(closing_tags) if tag not in header_tags), closing_tags[0])


def _opened_by(prompt: str) -> tuple[str, str]:
    """The tags around reasoning, under a template that has no key for it."""
    last_tag = prompt.rstrip()[prompt.rfind("<") :]
    if REASONING_TAG.fullmatch(last_tag) and "/" not in last_tag:
        return last_tag, last_tag.replace("<", "</")
    return THINK, END_OF_THINKING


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
