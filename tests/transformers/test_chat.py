"""Chats and files of samples."""

import itertools
import json

import pytest
import transformers

from nemo_datastep import BatchError
from nemo_datastep.transformers import read_samples, tokenize_chat

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "Ça va 👍\n"},
]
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
    "ends only at the end": (EACH % "<|start|>{{ m.role }}\n{{ m.content }}" + "<|end|>", ["yes", "Ça va 👍\n<|end|>"]),
    "thinks only in the last turn": (
        EACH
        % "<|start|>{{ m.role }}\n{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}<|end|>"
        + PROMPT,
        ["yes<|end|>", "<think></think>Ça va 👍\n<|end|>"],
    ),
}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    return tokenizer


def trained(tokenizer, sample):
    runs = itertools.groupby(sample["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_the_assistants_words_and_end_tokens_are_trained_on(tokenizer, kind):
    tokenizer.chat_template, expected = TEMPLATES[kind]
    sample = tokenize_chat(tokenizer, CHAT)
    assert sample["input_ids"] == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert trained(tokenizer, sample) == expected


def test_a_tool_call_is_trained_on(tokenizer):
    tokenizer.chat_template = CHATML + PROMPT
    chat = [CHAT[1], {"role": "assistant", "content": "", "tool_calls": ["f"]}, {"role": "tool", "content": "1"}]
    assert trained(tokenizer, tokenize_chat(tokenizer, chat)) == ['["f"]<|end|>']


def test_a_tool_call_is_located_where_only_the_last_turn_thinks(tokenizer):
    thinks = "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    tokenizer.chat_template = CHATML.replace("{{ m.content }}", thinks) + PROMPT
    call = {"role": "assistant", "content": "", "tool_calls": ["f"]}
    chat = [CHAT[1], call, {"role": "tool", "content": "1"}, CHAT[2]]
    assert trained(tokenizer, tokenize_chat(tokenizer, chat)) == ['["f"]<|end|>', "<think></think>yes<|end|>"]


def test_a_turn_of_weight_0_is_not_trained_on(tokenizer):
    tokenizer.chat_template = CHATML + PROMPT
    assert trained(tokenizer, tokenize_chat(tokenizer, [*CHAT[:4], CHAT[4] | {"weight": 0}])) == ["yes<|end|>"]


@pytest.mark.parametrize(
    ("body", "answer", "message"),
    [
        ("{{ m.content }}<|end|>", {"tool_calls": ["f"]}, "leaves out the 'tool_calls'"),
        ("<|start|>{{ m.role }} {{ m.content }}", {}, "would never stop"),
        ("{{ m.content }}<|end|>", {"content": [{"text": "a"}]}, "that is a string"),
        ("{{ m.content }}<|end|>", {"role": "Assistant"}, "the role 'Assistant'"),
        ("{{ raise_exception('no system turn') }}", {}, "cannot write this chat: no system turn"),
    ],
)
def test_a_chat_that_would_teach_something_else_is_refused(tokenizer, body, answer, message):
    tokenizer.chat_template = EACH % body
    with pytest.raises(BatchError, match=message):
        tokenize_chat(tokenizer, [*CHAT[:4], CHAT[4] | answer])


@pytest.mark.parametrize("body", ["{{ m.role }}", "{{ m.content }}{{ m.content }}", "{{ m.content | upper }}"])
def test_a_template_whose_turns_cannot_be_located_is_refused(tokenizer, body):
    tokenizer.chat_template = EACH % body
    with pytest.raises(BatchError, match="turn 2 cannot be located"):
        tokenize_chat(tokenizer, CHAT)


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    path, tokenizer.chat_template = tmp_path_factory.mktemp("model"), CHATML + PROMPT
    transformers.LlamaConfig(vocab_size=len(tokenizer)).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


LINES = [
    {"messages": CHAT},
    {"text": "one\u2028two"},
    {"input_ids": [1, 2], "labels": [-100, 2]},
    {"input_ids": [3], "labels": None, "messages": None},
]


def test_a_file_as_windows_saves_it_gives_each_kind_of_line(tmp_path, folder, tokenizer):
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)
    (tmp_path / "data.jsonl").write_bytes(text.encode("utf-8-sig"))
    chat, text, *given = read_samples(tmp_path / "data.jsonl", folder)
    assert trained(tokenizer, chat) + trained(tokenizer, text) == [*TEMPLATES["ChatML"][1], "one\u2028two<|endoftext|>"]
    assert [sample["labels"].tolist() for sample in given] == [[-100, 2], [3]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a",}', "is no JSON"),
        ("[1]", "A line must be"),
        ('{"prompt": "a"}', "A line must be"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no message with the role 'assistant'"),
        ('{"messages": ["a"]}', "a list of messages"),
        ('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant"}]}', "has no 'content'"),
        ('{"input_ids": [1, 2], "labels": [1]}', "lists of one length"),
        ('{"input_ids": [1, 2], "completion_mask": [0, 1]}', "'completion_mask' hides tokens"),
        ('{"input_ids": [1, 99999]}', "holds 99999"),
        ('{"input_ids": [1, 2.5]}', "holds 2.5"),
        (json.dumps({"input_ids": [1] * 99}), "99 tokens, more than the 64"),
    ],
)
def test_a_bad_line_is_an_error_with_its_number(tmp_path, folder, line, message):
    (tmp_path / "data.jsonl").write_text(f'{{"input_ids": [1]}}\n\n{line}\n')
    with pytest.raises(BatchError, match=f"data.jsonl, line 3.*{message}"):
        read_samples(tmp_path / "data.jsonl", folder, max_tokens=64)


def test_a_sample_beyond_a_table_of_positions_is_refused(tmp_path):
    transformers.GPT2Config(n_positions=2).save_pretrained(tmp_path)
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    with pytest.raises(BatchError, match="line 1: It has 3 tokens, and the model only 2 positions"):
        read_samples(tmp_path / "data.jsonl", tmp_path)


def test_a_text_without_a_tokenizer_and_another_encoding_are_refused(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path)
    for encoding, message in (("utf-8", "line 1: It needs a tokenizer"), ("utf-16", "not UTF-8")):
        (tmp_path / "data.jsonl").write_text('{"text": "a"}', encoding)
        with pytest.raises(BatchError, match=message):
            read_samples(tmp_path / "data.jsonl", tmp_path)
