"""Join a chat's turns into as few texts as show each turn what generation shows it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.messages import Chat
from nemo_datastep.transformers.chats.turns import Turn, TurnWriter

# With more turns to come than this, rendering the whole history for each costs more than rendering excerpts.
_MANY_TURNS = 8


@dataclass
class Passage:
    """`replies` are where each trained reply starts and ends in `text`. All before a start is that turn's prompt."""

    text: str
    replies: list[tuple[int, int]]


class _Addition(NamedTuple):
    """What a turn adds to the text that ends with the reply before it."""

    context: str
    reply: str


def passages_of(chat: Chat, writer: TurnWriter) -> list[Passage]:
    passages: list[Passage] = []
    done = 0
    may_skip_ahead = True
    whole = None
    while done < len(chat.trained):
        turn = _written(chat, chat.trained[done], writer)
        if chat.trained[done] == len(chat.messages) - 1:
            whole = turn.whole
        if not passages or not turn.prompt.startswith(passages[-1].text):
            passages.append(Passage("", []))
        passage = passages[-1]
        passage.text = turn.prompt + turn.reply
        passage.replies.append((len(turn.prompt), len(passage.text)))
        if may_skip_ahead and len(chat.trained) - done > _MANY_TURNS:
            added = _extend_by_excerpts(passage, chat, chat.trained[done:], writer)
            may_skip_ahead = added is not None
            done += added or 0
        done += 1
    # What follows the last reply, such as a line break, changes no loss. With it, a sample is all that
    # `apply_chat_template` gives.
    whole = whole or _whole(chat, writer)
    if whole.startswith(passages[-1].text):
        passages[-1].text = whole
    return passages


def _written(chat: Chat, turn: int, writer: TurnWriter) -> Turn:
    try:
        return writer.write(chat.messages[: turn + 1])
    except BatchError as error:
        raise BatchError(f"Message {turn}: {error}") from error


def _extend_by_excerpts(passage: Passage, chat: Chat, turns: list[int], writer: TurnWriter) -> int | None:
    """Add the turns that go on from the first of `turns`, which ends the passage, and return how many those are.

    What a turn adds is read from an excerpt of the chat, so that the work grows with the turns and not with their
    square. The last one is then written with its whole history. If that differs, nothing is added, and this is `None`.
    """
    additions = list(_additions(chat, turns, writer))
    if not additions:
        return 0
    text = passage.text + "".join(addition.context + addition.reply for addition in additions)
    last = _written(chat, turns[len(additions)], writer)
    if text != last.prompt + last.reply or last.reply != additions[-1].reply:
        return None
    end = len(passage.text)
    for addition in additions:
        start = end + len(addition.context)
        end = start + len(addition.reply)
        passage.replies.append((start, end))
    passage.text = text
    return len(additions)


def _additions(chat: Chat, turns: list[int], writer: TurnWriter) -> Iterator[_Addition]:
    """Of the later turns, for as long as each goes on from the one before."""
    for previous, turn in itertools.pairwise(turns):
        excerpt = chat.excerpt(previous, turn)
        try:
            earlier = writer.write(excerpt[: previous - turn])
            later = writer.write(excerpt)
        except BatchError:  # The turn is then written with its whole history, which says what is wrong.
            return
        so_far = earlier.prompt + earlier.reply
        if not later.prompt.startswith(so_far):
            return
        yield _Addition(later.prompt[len(so_far) :], later.reply)


def _whole(chat: Chat, writer: TurnWriter) -> str:
    try:
        return writer.render(chat.messages)
    except BatchError:  # Only messages after the last trained turn can be the cause, and no turn sees those.
        return ""
