"""Every template that trl ships, against transformers' own generation prompt for each turn."""

import datetime
import itertools
import json
import re
from unittest.mock import patch

import pytest
from templates import NAMES, SYSTEM, TOOLS, assistant, call, result, shipped, trained_spans, user

from nemo_datastep import BatchError
from nemo_datastep.transformers import chat_samples

THINKS = [user("Query 1"), assistant("Answer 1", reasoning_content="Thought 1")]
THINKS += [user("Query 2"), assistant("Answer 2", reasoning_content="Thought 2")]
INLINE = [user("Query 1"), assistant("<think>\nThought 1\n</think>\n\nAnswer 1")]
INLINE += [user("Query 2"), assistant("<think>Thought 2</think>Answer 2")]
CALLS = [
    user("Query 1"),
    assistant("", tool_calls=[call({"city": "City 1"})]),
    result("Result 1"),
    assistant("Answer 1"),
]
TWO_CALLS = assistant("", tool_calls=[call({"city": "City 2"}, "bcdefghij"), call({"city": "City 3"}, "cdefghijk")])
PLAIN = [message for n in range(1, 11) for message in (user(f"Query {n}."), assistant(f"Answer {n}."))]
THINKING_ON = {"enable_thinking": True, "thinking": True}
CHATS = {
    "one turn": (PLAIN[:2], {}),
    "plain": (PLAIN[:6], {}),
    "long": (PLAIN, {}),
    "thinking off": (PLAIN[:4], {"enable_thinking": False}),
    "thinking on": (PLAIN[:4], THINKING_ON),
    "system": ([SYSTEM, *PLAIN[:4]], {}),
    "reasoning": (THINKS, {}),
    "reasoning, switched on": (THINKS, THINKING_ON),
    "reasoning in the content": (INLINE, {}),
    "reasoning in the content, switched on": (INLINE, THINKING_ON),
    "tool": (CALLS, {"tools": TOOLS}),
    "tool that is not declared": (CALLS, {}),
    "tool with words": ([CALLS[0], CALLS[1] | {"content": "Answer 3"}, *CALLS[2:]], {"tools": TOOLS}),
    "tool, then a user": ([SYSTEM, *CALLS, user("Query 2"), assistant("Answer 2")], {"tools": TOOLS}),
    "tool with reasoning": (
        [CALLS[0], CALLS[1] | {"reasoning_content": "Thought 1"}, *CALLS[2:]],
        {"tools": TOOLS} | THINKING_ON,
    ),
    "two tools": (
        [CALLS[0], TWO_CALLS, result("Result 2", "bcdefghij"), result("Result 3", "cdefghijk"), CALLS[3]],
        {"tools": TOOLS},
    ),
}
# The tokens at which these models' generation stops, by how a template's name begins. All others have <|im_end|>.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "diffusion_gemma|gemma4": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava|mistral|tinyllama": "</s>",
    "muse": "<|eot|>",
    "olmo3_instruct.*training": "<|im_end|>",
    "olmo3": "</s>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}
TEXT = re.compile(r"(?:Query|Answer|Thought|City|Result) \d+\.?|Standing orders|Forecasts")


class FixedDay(datetime.datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


def texts_in(value):
    return set(TEXT.findall(value if isinstance(value, str) else json.dumps(value)))


def forms_of(messages):
    """The ways in which a program may hand the same chat to `apply_chat_template`."""
    of_calls = itertools.product((False, True), ("", None)) if "tool_calls" in json.dumps(messages) else [(False, "")]
    for as_parts, (as_json, no_content) in itertools.product((False, True), of_calls):
        form = json.loads(json.dumps(messages))
        for message in form:
            for one in message.get("tool_calls", []) if as_json else []:
                one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
            message["content"] = message["content"] or no_content
            if as_parts and message["content"] is not None:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield form


def generation_of(tokenizer, messages, options):
    """For each turn, its prompt and the whole chat up to it. `None` if no model could be shown and taught all of it."""
    turns, seen_until = [], 0
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        try:
            prompt = tokenizer.apply_chat_template(messages[:at], tokenize=False, add_generation_prompt=True, **options)
            whole = tokenizer.apply_chat_template(messages[: at + 1], tokenize=False, **options)
        except Exception:
            return None
        new = texts_in(messages[seen_until:at]) | (texts_in(options) if not turns else set())
        has_reasoning = "Thought" in json.dumps(message)
        # Reasoning in the content can be trained as written, even if the template drops it.
        needed = {text for text in texts_in(message) if "Thought" not in text or "reasoning_content" in message}
        is_shut = re.search(r"(</think>|<channel\|>)\s*$", prompt) and not (
            whole.startswith(prompt) and texts_in(message) <= texts_in(whole)
        )
        is_as_written = "reasoning_content" not in message and "<channel|>" in prompt[-12:]
        if not new <= texts_in(prompt) or not needed <= texts_in(whole) or "{'city'" in whole:
            return None
        if has_reasoning and is_shut and not is_as_written:
            return None
        turns.append((message, prompt, whole))
        seen_until = at + 1
    return turns


def fault_in(name, messages, options):
    tokenizer = shipped(name)
    stops = next(tags for start, tags in STOPS.items() if re.match(start, name)).split()
    with patch("transformers.utils.chat_template_utils.datetime", FixedDay):
        references = [turns for form in forms_of(messages) if (turns := generation_of(tokenizer, form, options))]
    try:
        samples = chat_samples(tokenizer, messages, **options)
    except BatchError as error:
        writes_a_stop = any(
            all(
                name.startswith("glm") or sum(map(whole[len(prompt) - 20 :].count, stops)) for _, prompt, whole in turns
            )
            for turns in references
        )
        # After a prompt that ends with a stop, there is no turn for a model to generate.
        asks_for_each_turn = not any(
            prompt.rstrip().endswith(tuple(stops)) for turns in references for _, prompt, _ in turns
        )
        return f"refused: {error}" if writes_a_stop and asks_for_each_turn else None
    spans = [span for sample in samples for span in trained_spans(sample)]
    faults = [fault_by(turns, spans, len(samples), tokenizer, stops) for turns in references]
    return "not refused" if not faults else None if None in faults else faults[0]


def fault_by(turns, spans, samples, tokenizer, stops):
    if len(spans) != len(turns):
        return f"{len(spans)} spans for {len(turns)} turns"
    needed, so_far = 0, None
    for message, prompt, whole in turns:
        context = tokenizer.encode(prompt, add_special_tokens=False)
        replies = [own for before, own in spans if before == context]
        if len(replies) != 1:
            return f"no span follows {prompt[-80:]!r}"
        reply = tokenizer.decode(replies[0])
        stop = next((tag for tag in stops if reply.endswith(tag)), None)
        if stop is None or sum(map(reply.count, stops)) != 1 or texts_in(reply) != texts_in(message):
            return f"trains {reply!r}"
        since_the_question = prompt[prompt.rindex("Query") :].rpartition("Result")[2] + reply
        if since_the_question.count("<think>") > 1 or since_the_question.rfind("<think>") > since_the_question.rfind(
            "</think>"
        ):
            return f"thinks twice, or for ever: {since_the_question!r}"
        is_the_templates = whole.startswith(prompt) and "<think>" not in json.dumps(message)
        own = reply.removesuffix(stop)
        if is_the_templates and not whole[len(prompt) :].startswith((own, own.removeprefix("</think>"))):
            return f"trains {reply!r}, not {whole[len(prompt) :]!r}"
        needed += so_far is None or context[: len(so_far)] != so_far
        so_far = context + replies[0]
    return f"{samples} samples where {needed} would do" if samples > needed else None


@pytest.mark.parametrize("name", NAMES)
def test_no_chat_is_wrong_and_none_that_can_be_right_is_refused(name):
    faults = {kind: fault for kind, chat in CHATS.items() if (fault := fault_in(name, *chat))}
    assert faults == {}
