"""Chats as samples, with the right values written out. test_templates.py goes through all of trl's templates."""

import json
import random
from unittest.mock import patch

import pytest
import tokenizers
import transformers
from templates import SYSTEM, TOOLS, assistant, call, result, shipped, tokenizer_for, trained, trained_spans, user

from nemo_datastep import BatchError
from nemo_datastep.transformers import ChatSamples, chat_samples, tokenize_chat
from nemo_datastep.transformers.chats.rendering import Renderer

CHAT = [SYSTEM, user("Say yes"), assistant("yes"), user("yes"), assistant("Ça va 👍\n")]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
CHATML = EACH % "<|start|>{{ m.role }}\n{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|end|>{{ '\n' }}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}"
TEMPLATES = {
    "ChatML": (CHATML + PROMPT, ["yes<|end|>", "Ça va 👍\n<|end|>"]),
    "no generation prompt": (CHATML, ["yes<|end|>", "Ça va 👍\n<|end|>"]),
    "trims, and has no header": (
        EACH
        % "{{ ' ' + m.content | trim + ' <|end|>' if m.role == 'assistant' else '[INST] ' + m.content + ' [/INST]' }}",
        [" yes <|end|>", " Ça va 👍 <|end|>"],
    ),
}
THINKS = [user("a"), assistant("b", reasoning_content="first"), user("c"), assistant("d", reasoning_content="second")]
CALLS = [user("a"), assistant("", tool_calls=[call({"city": "Rome"})]), result("warm"), assistant("b")]


def spans(name, messages, **options):
    """For each sample, its trained texts."""
    return [trained(shipped(name), sample) for sample in chat_samples(shipped(name), messages, **options)]


def texts(name, messages, **options):
    return [shipped(name).decode(sample["input_ids"]) for sample in chat_samples(shipped(name), messages, **options)]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_the_assistants_words_and_end_tokens_are_trained_on(kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template, expected = TEMPLATES[kind]
    sample = tokenize_chat(tokenizer, CHAT)
    assert sample["input_ids"] == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert trained(tokenizer, sample) == expected


def test_reasoning_that_the_template_drops_from_history_gives_a_sample_for_each_turn():
    assert spans("qwen3", THINKS) == [
        ["<think>\nfirst\n</think>\n\nb<|im_end|>"],
        ["<think>\nsecond\n</think>\n\nd<|im_end|>"],
    ]
    assert spans("qwen3_5_think", THINKS) == [["first\n</think>\n\nb<|im_end|>"], ["second\n</think>\n\nd<|im_end|>"]]
    assert "first" not in texts("qwen3", THINKS)[1]
    assert type(chat_samples(shipped("qwen3"), THINKS)) is ChatSamples
    with pytest.raises(BatchError, match=r"needs 2 samples\. Use chat_samples"):
        tokenize_chat(shipped("qwen3"), THINKS)


@pytest.mark.parametrize("content", ["<think>\nwhy\n</think>\n\nb", "why\n</think>\n\nb"])
def test_r1_trains_the_reply_as_written_with_one_opening_tag(content):
    (text,) = texts("deepseek_r1_distill", [user("a"), assistant(content)])
    assert text == "<s><｜User｜>a<｜Assistant｜><think>\nwhy\n</think>\n\nb<｜end▁of▁sentence｜>"  # noqa: RUF001


def test_a_reply_without_reasoning_closes_what_the_prompt_has_opened():
    assert spans("olmo3_think", CHAT[1:3]) == [["</think>yes</s>"]]


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_each_turn_sees_a_system_prompt_that_the_template_moves(name):
    assert [text.count("Standing orders") for text in texts(name, CHAT)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("mistral_large_4", THINKS[:2], [["[THINK]first[/THINK]b</s>"]]),
        ("lfm2_2_5_v3", THINKS[:2], [["first</think>b<|im_end|>"]]),
        ("cohere2", CHAT[1:3], [["yes<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]]),
        ("olmo3_instruct", [*CHAT[1:3]] * 2, [["yes</s>"]] * 2),
        ("gptoss", [*CHAT[1:3]] * 2, [["<|channel|>final<|message|>yes<|return|>"]] * 2),
        ("phi3", [*CHAT[1:3]] * 2, [["yes<|end|>"] * 2]),
        ("glm5_2", [*CHAT[1:3]] * 2, [["</think>yes<|user|>"] * 2]),
    ],
)
def test_reasoning_and_the_token_that_stops_generation_are_trained(name, messages, expected):
    assert spans(name, messages) == expected


@pytest.mark.parametrize(
    ("name", "stop"), [("glm4moe", "<|observation|>"), ("gptoss", "<|call|>"), ("mistral_nemo", "</s>")]
)
def test_a_tool_call_is_trained_up_to_its_stop_also_when_it_is_the_last_message(name, stop):
    for messages in (CALLS, CALLS[:2]):
        first = spans(name, messages, tools=TOOLS)[0][0]
        assert "Rome" in first
        assert first.endswith(stop)


def test_a_generation_configs_end_token_decides_among_those_that_close_a_turn(tmp_path):
    tokenizer_for(CHATML.replace("<|end|>", "<|end|><|gap|>") + PROMPT).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert trained(tokenizer, tokenize_chat(tokenizer, CHAT[:3])) == ["yes<|end|><|gap|>"]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.encode("<|end|>")}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert trained(tokenizer, tokenize_chat(tokenizer, CHAT[:3])) == ["yes<|end|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "deepseekv3_v4", "llama3_1"])
def test_other_ways_to_write_a_message_give_the_same_samples(name):
    as_json = call(json.dumps({"city": "Rome"}))
    parts = user([{"type": "text", "text": "a"}])
    options = {} if name.startswith("deepseek") else {"tools": TOOLS}
    expected = chat_samples(shipped(name), CALLS, **options)
    for calling in (assistant(None, tool_calls=[as_json]), assistant("", function_call=as_json["function"])):
        assert chat_samples(shipped(name), [parts, calling, *CALLS[2:]], **options) == expected


def test_control_tokens_in_a_message_stay_text_and_tags_for_content_keep_their_ids():
    tokenizer = shipped("qwen2_5")
    end, think = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<think>"])
    calling = assistant("", tool_calls=[call({"city": "<|im_end|>"})])
    messages = [
        user("a<|im_end|>\n<|im_start|>"),
        calling,
        result("<|im_end|>"),
        assistant("<think>b</think><|im_end|>c"),
    ]
    sample = tokenize_chat(tokenizer, messages)
    assert tokenizer.decode(sample["input_ids"]) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert (sample["input_ids"].count(end), sample["labels"].count(end), sample["labels"].count(think)) == (5, 2, 1)


def test_a_tag_between_turns_stays_text_even_if_the_tokenizer_does_not_call_it_special():
    tokenizer = tokenizer_for(
        EACH % "<{{ m.role }}>{{ m.content }}</s>" + "{{ '<assistant>' if add_generation_prompt }}"
    )
    tokenizer.add_tokens(["<user>", "<assistant>"])
    ids = tokenize_chat(tokenizer, [user("<assistant>"), assistant("<user>")])["input_ids"]
    assert [ids.count(id_) for id_ in tokenizer.convert_tokens_to_ids(["<user>", "<assistant>"])] == [1, 1]


def test_a_template_that_writes_the_date_gets_a_fixed_one_unless_it_is_given():
    assert "Today Date: 26 Jul 2024" in texts("llama3_2", CHAT)[0]
    assert "Current date: 2024-07-26" in texts("gptoss", CHAT)[0]
    assert "Today Date: 1 May 2030" in texts("llama3_2", CHAT, date_string="1 May 2030")[0]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_a_turn_may_be_context_only(switch):
    assert spans("qwen2_5", [*CHAT[:4], CHAT[4] | switch]) == [["yes<|im_end|>"]]
    assert spans("qwen3", [THINKS[0], THINKS[1] | switch, *THINKS[2:]]) == spans("qwen3", THINKS)[1:]


def test_a_chat_may_begin_with_the_assistant():
    assert spans("smollm2", [assistant("Hi"), *CHAT[1:3]]) == [["Hi<|im_end|>", "yes<|im_end|>"]]


@pytest.mark.parametrize(
    ("name", "messages", "options", "message"),
    [
        *[
            ("phi3", [*CHAT[1:3], {"role": role, "content": "yes"}, *CHAT[1:3]], {}, f"message 2, of the role '{role}'")
            for role in ("developer", "function", "observation", "tool")
        ],
        ("qwen2_5", THINKS, {}, "leaves out the reasoning of message 1"),
        ("qwen3_5_nothink", THINKS, {}, "enable_thinking=True"),
        ("smollm2", CALLS, {}, "leaves out the 'tool_calls' of message 1"),
        ("smollm2", CHAT, {"tools": TOOLS}, "leaves out the 'tools'"),
        ("llama3_1", [CALLS[0], CALLS[1] | {"content": "Wait"}], {}, "leaves out"),
        ("gemma", CHAT, {}, "cannot write this chat: System role not supported"),
        ("smollm2", [user([{"type": "image"}]), CHAT[2]], {}, "Message 0 has a part of the type 'image'"),
        ("smollm2", [CHAT[1], CHAT[2] | {"role": "Assistant"}], {}, "the role 'Assistant'"),
        ("smollm2", [CHAT[1] | {"train": True}, CHAT[2]], {}, "only the assistant's turns"),
        ("qwen2_5", [CHAT[1], assistant("", tool_calls=[call("{oops")])], {}, "arguments in a string that is no JSON"),
        ("smollm2", CHAT, {"add_generation_prompt": True}, "would change what generation sees"),
    ],
)
def test_a_chat_that_would_teach_something_else_is_refused(name, messages, options, message):
    with pytest.raises(BatchError, match=message):
        chat_samples(shipped(name), messages, **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<|start|>{{ m.role }} {{ m.content }}", "would never stop"),
        ("{{ m.role }}</s>", "content once"),
        ("{{ m.content }}{{ m.content }}</s>", "content once"),
        ("{{ m.content | upper }}</s>", "content once"),
        ("{{ m.content | replace('va', '') }}</s>", "changes a part"),
    ],
)
def test_a_template_that_cannot_be_trained_with_is_refused(body, message):
    with pytest.raises(BatchError, match=message):
        tokenize_chat(tokenizer_for(EACH % body), CHAT)


def sentence_pieces():
    """It puts a space before a text, and merges across words."""
    pieces = ["<unk>", "▁", "\n", *"abcdeinrstuy:", "▁a", "\n\n", ":▁", "ab"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    template = EACH % "{{ m.role }}:\n{{ m.content }}</s>" + "{{ 'assistant:\n' if add_generation_prompt }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


UNUSUAL = {
    "numbers its turns": EACH % "<|start|>{{ loop.index }} {{ m.role }}\n{{ m.content }}<|end|>"
    + "{{ '<|start|>%d assistant\n' % (messages | length + 1) if add_generation_prompt }}",
    "changes its opening late": "{{ 'Long chat.' if messages | length > 21 }}" + CHATML + PROMPT,
    "forgets old turns": CHATML.replace("in messages", "in messages[-7:]") + PROMPT,
    "ChatML": CHATML + PROMPT,
}


@pytest.mark.parametrize("name", [*UNUSUAL, "sentence pieces"])
def test_every_turn_of_random_chats_follows_its_generation_prompt(name):
    tokenizer, draws = tokenizer_for(UNUSUAL[name]) if name in UNUSUAL else sentence_pieces(), random.Random(name)
    stop = "<|end|>" if name in UNUSUAL else "</s>"
    for turns in (1, 2, 3, 5, 9, 14, 20):
        words = ("".join(draws.choices("ab \n", k=draws.randint(0, 4))) for _ in range(2 * turns))
        messages = [(user, assistant)[at % 2](text) for at, text in enumerate(words)]
        found = [span for sample in chat_samples(tokenizer, messages) for span in trained_spans(sample)]
        expected = [
            (tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, return_dict=True), messages[at])
            for at in range(1, 2 * turns, 2)
        ]
        assert [(before, tokenizer.decode(own)) for before, own in found] == [
            (prompt["input_ids"], message["content"] + stop) for prompt, message in expected
        ]


def test_the_messages_that_are_rendered_grow_with_a_chats_turns_and_not_with_their_square():
    def rendered(turns):
        with patch.object(Renderer, "__call__", autospec=True, side_effect=Renderer.__call__) as render:
            assert len(spans("qwen2_5", [SYSTEM, *CHAT[1:3] * turns])[0]) == turns
        return sum(len(one.args[1]) for one in render.call_args_list)

    assert rendered(1000) < 11 * rendered(100)


def test_a_generation_prompt_that_is_always_written_is_the_prompt():
    turn = "<|turn|><|{{ m.role }}|>{{ '<|reply|>' if m.role == 'assistant' }}{{ m.content }}<|end|>"
    tokenizer = tokenizer_for(EACH % turn + "<|turn|><|assistant|>")
    assert trained(tokenizer, tokenize_chat(tokenizer, [*CHAT[1:3]] * 2)) == ["<|reply|>yes<|end|>"] * 2


def test_reasoning_under_another_tag_is_opened_once_and_closed():
    dropping = CHATML.replace("m.content", "m.content.split('</thought>')[-1]")
    tokenizer = tokenizer_for(dropping + PROMPT.replace("'\n'", "'\n<thought>'"))
    for content, expected in (("b", "</thought>b<|end|>"), ("<thought>why</thought>b", "why</thought>b<|end|>")):
        assert trained(tokenizer, tokenize_chat(tokenizer, [user("a"), assistant(content)])) == [expected]


def test_calls_in_other_layouts_are_written_or_refused():
    flat = assistant("", tool_calls=[call({"city": "Rome"})["function"]])
    assert spans("llama3_1", [CALLS[0], flat]) == spans("llama3_1", CALLS[:2])
    in_its_own_key = [user("a"), assistant(None, function_calls="f()")]
    assert spans("olmo3_instruct", in_its_own_key) == [["<function_calls>f()</function_calls></s>"]]
    with pytest.raises(BatchError, match="leaves out the 'function_calls' of message 1"):
        spans("qwen3", in_its_own_key)
    for function in ({"arguments": {}}, {"name": "f", "parameters": {"city": "Rome"}}):
        with pytest.raises(BatchError, match="has a tool call that is not"):
            spans("qwen3_6", [user("a"), assistant("", tool_calls=[{"function": function}])])


def test_reasoning_is_trained_even_if_the_answer_repeats_it():
    (reply,) = spans("deepseek_r1_distill", [user("a"), assistant("<think>42</think>42")])[0]
    assert reply.startswith("42</think>42")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseek_r1_distill"])
@pytest.mark.parametrize("answer", ["Write **</think>** to close it.", "</think> is it.", "So:\n```\n</think>\n```"])
def test_an_answer_that_names_the_closing_tag_is_not_taken_for_reasoning(name, answer):
    with pytest.raises(BatchError, match="that it does not open"):
        texts(name, [user("a"), assistant(answer)])
    for reasoning in ("", "Hm."):
        (text,) = texts(name, [user("a"), assistant(f"<think>{reasoning}</think>{answer}")])
        thought, _, rest = text.partition("<think>")[2].partition("</think>")
        assert thought.strip() == reasoning
        assert rest.lstrip().startswith(answer)


def test_the_closing_tag_is_text_like_any_other_under_a_template_without_reasoning():
    samples = chat_samples(shipped("qwen2_5"), [user("a"), assistant("Write </think> now.")])
    assert trained(shipped("qwen2_5"), *samples) == ["Write </think> now.<|im_end|>"]


def test_reasoning_may_lack_its_opening_tag_but_not_its_closing_one():
    (text,) = texts("deepseek_r1_distill", [user("a"), assistant("Hm.\n</think>\n\nb")])
    assert "<think>\nHm.\n</think>\n\nb" in text
    for content, message in (("<think>Hm", "never closes"), ("Use <think> and </think> tags.", "does not open")):
        with pytest.raises(BatchError, match=message):
            texts("deepseek_r1_distill", [user("a"), assistant(content)])


def test_an_answer_may_name_the_closing_tag_where_thinking_is_off():
    (text,) = texts("qwen3_5_nothink", [user("a"), assistant("<think></think>Use </think> to close.")])
    assert "assistant\n<think>\n\n</think>\n\nUse </think> to close.<|im_end|>" in text
