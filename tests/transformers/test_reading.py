"""`read_samples`: the forms of a line, the formats of a source, and the cache."""

import functools
import gzip
import hashlib
import http.server
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from unittest.mock import patch

import datasets
import numpy as np
import pytest
import tokenizers
import transformers
from processes import python
from templates import FOLDER, SYSTEM, TOOLS, assistant, call, result, tokenizer_for, trained, user

from nemo_datastep import BatchError, PackedLoader
from nemo_datastep.transformers import ChatSamples, chat_samples, read_samples
from nemo_datastep.transformers.reading import filling, records
from nemo_datastep.transformers.reading.dataset import Samples

ASKED = [user("Why?"), assistant("Because.")]
TWO_TURNS = [*ASKED, user("And?"), assistant("So.")]


def write_model(folder, template="qwen2_5"):
    """Its tokenizer puts a start token before a text."""
    tokenizer = tokenizer_for((FOLDER / f"{template}.jinja").read_text(encoding="utf-8"))
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, start)
    tokenizer.save_pretrained(folder)
    transformers.LlamaConfig(vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write(lines, name="data.jsonl"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return name


def plain(item):
    if isinstance(item, dict):
        return {key: np.asarray(values).tolist() for key, values in item.items()}
    return [plain(one) for one in item]


def turn(speaker, text, **more):
    return {"from": speaker, "value": text, **more}


CALLS = [user("Why?"), assistant("", tool_calls=[call({"city": "Rome"})]), result("warm"), assistant("So.")]
CONTEXT = [ASKED[0], ASKED[1] | {"weight": 0}, *TWO_TURNS[2:]]
SAME_CHATS = {
    "ShareGPT": (
        {"conversations": [turn("system", "Standing orders"), turn("human", "Why?"), turn("gpt", "Because.")]},
        [SYSTEM, *ASKED],
    ),
    "Alpaca": ({"instruction": "Why?", "input": "", "output": "Because.", "text": "### Instruction"}, ASKED),
    "Alpaca with an input": ({"instruction": "a", "input": "b", "output": "c"}, [user("a\n\nb"), assistant("c")]),
    "Alpaca with a history": ({"instruction": "And?", "output": "So.", "history": [["Why?", "Because."]]}, TWO_TURNS),
    "prompt and completion": ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:], "label": True}, CONTEXT),
    "messages and a completion": ({"messages": TWO_TURNS[:3], "completion": "So."}, CONTEXT),
    "messages that repeat a prompt": ({"prompt": "Why?", "messages": TWO_TURNS, "id": 7}, TWO_TURNS),
    "system": ({"system": "Standing orders", "messages": ASKED}, [SYSTEM, *ASKED]),
    "train": ({"messages": [ASKED[0], ASKED[1] | {"train": False}, *TWO_TURNS[2:]]}, CONTEXT),
}


@pytest.mark.parametrize("form", SAME_CHATS)
def test_each_form_gives_the_samples_of_the_same_chat(model, tokenizer, form):
    line, messages = SAME_CHATS[form]
    (sample,) = read_samples(write([line]), model)
    assert [plain(sample)] == plain(chat_samples(tokenizer, messages))
    assert type(sample) is dict
    assert {values.dtype for values in sample.values()} == {np.dtype("int32")}


def test_sharegpts_tool_calls_are_those_of_messages(model, tokenizer):
    called = json.dumps(call({"city": "Rome"})["function"])
    turns = [turn("human", "Why?"), turn("function_call", called), turn("observation", "warm"), turn("gpt", "So.")]
    found = read_samples(write([{"conversations": turns, "tools": json.dumps(TOOLS)}]), model)
    assert plain(found) == plain(chat_samples(tokenizer, CALLS, tools=TOOLS))


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": TWO_TURNS[:3], "chosen": [assistant("So.")], "rejected": [assistant("No.")]},
        {"chosen": TWO_TURNS, "rejected": [*TWO_TURNS[:3], assistant("No.")]},
        {"prompt": "Why?", "chosen": TWO_TURNS, "rejected": [*TWO_TURNS[:3], assistant("No.")], "messages": TWO_TURNS},
        {"conversations": TWO_TURNS[:3], "chosen": turn("gpt", "So."), "rejected": turn("gpt", "No.")},
    ],
)
def test_a_preference_is_a_list_of_two_in_which_only_the_answers_are_trained(model, tokenizer, line):
    (pair,) = read_samples(write([line]), model)
    assert type(pair) is list
    assert plain(pair) == [
        plain(chat_samples(tokenizer, [*CONTEXT[:3], assistant(text)]))[0] for text in ("So.", "No.")
    ]


def test_a_text_has_its_start_and_end_token_once_and_only_what_follows_a_prompt_is_trained(model, tokenizer):
    lines = [{"text": text} for text in ("a\u2028b", "<s>a\u2028b</s>", "<s>a\u2028b", "a\u2028b</s>\n")]
    lines += [{"prompt": "<s>Q: ", "completion": "An</s>"}, {"prompt": "Q: ", "text": "Q: An"}]
    lines += [{"prompt": "Q: ", "chosen": "An", "rejected": "b"}]
    *texts, completed, continued, pair = read_samples(write(lines), model)
    assert {tokenizer.decode(sample["labels"]) for sample in texts} == {"<s>a\u2028b</s>"}
    assert plain(completed) == plain(continued) == plain(pair[0])
    assert completed["input_ids"].tolist() == tokenizer.encode("Q: ") + tokenizer.encode("An</s>")[1:]
    assert trained(tokenizer, *pair) == ["An</s>", "b</s>"]


def test_a_chat_of_several_samples_is_one_item_and_its_line_may_set_the_templates_options(tmp_path):
    model = write_model(tmp_path / "model", "qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    lines = [{"messages": TWO_TURNS}, {"messages": ASKED, "chat_template_kwargs": {"enable_thinking": False}}]
    chat, without_thinking = read_samples(write(lines), model)
    assert (type(chat), plain(chat)) == (ChatSamples, plain(chat_samples(tokenizer, TWO_TURNS)))
    assert trained(tokenizer, without_thinking) == ["Because.<|im_end|>"]
    assert trained(tokenizer, *read_samples("data.jsonl", model, enable_thinking=False)[0])[1] == "So.<|im_end|>"
    with pytest.raises(BatchError, match="line 1: 'chosen' needs 2 samples"):
        read_samples(write([{"prompt": ASKED[:1], "chosen": TWO_TURNS[1:], "rejected": "No."}]), model)


def calling(**arguments):
    return {"messages": [user("Why?"), assistant("", tool_calls=[call(arguments)])]}


RAGGED = [calling(city="Rome"), {"messages": ASKED, "id": "b"}, calling(days=[{"from": 1}, {"to": 2}]), {"text": "a"}]


def in_a_folder():
    write(RAGGED[:1], "folder/train-0.jsonl")
    write(RAGGED[1:], "folder/train-1.jsonl.gz")
    write([{"text": "held out"}], "folder/test.jsonl")
    return "folder"


def as_an_array():
    with open("data.json", "w", encoding="utf-8-sig") as file:
        json.dump(RAGGED, file, indent=2)
    return "data.json"


def as_windows_saves_it():
    with open("data [1].txt", "wb") as file:
        file.write("\r\n\r\n".join(map(json.dumps, RAGGED)).encode("utf-8-sig"))
    return "data [1].txt"


def table():
    return datasets.Dataset.from_dict({key: [line.get(key) for line in RAGGED] for key in ("messages", "id", "text")})


SOURCES = {
    "gzip": lambda: write(RAGGED, "data.jsonl.gz"),
    "array": as_an_array,
    "windows": as_windows_saves_it,
    "folder": in_a_folder,
    "glob": lambda: in_a_folder() + "/train-*",
    "Dataset": table,
    "Dataset of tensors": lambda: table().with_format("torch"),
    "DatasetDict": lambda: datasets.DatasetDict(test=table().take(1), train=table()),
    "Parquet": lambda: table().to_parquet("data.parquet") and "data.parquet",
    "saved Dataset": lambda: table().save_to_disk("saved") or "saved",
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_format_gives_the_same_samples_and_no_key_is_added(model, tokenizer, kind):
    found = read_samples(SOURCES[kind](), model)
    assert plain(found) == plain(read_samples(write(RAGGED), model))
    assert '{"days": [{"from": 1}, {"to": 2}]}}' in trained(tokenizer, found[2])[0]


def test_json_keeps_its_nulls_its_order_and_its_types(model, tokenizer):
    given = [{"b": None, "a": 1}, {"a": 1.5, "b": "2020-01-01 10:00:00"}, {"a": "one", "b": {}}]
    found = read_samples(write([calling(**arguments) for arguments in given]), model)
    assert all(json.dumps(one) in text for one, text in zip(given, trained(tokenizer, *found), strict=True))


def tool_lines(all_arguments, properties=None, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required), "$defs": DEFINITIONS}
    tools = {"tools": json.dumps([{"name": "weather", "parameters": parameters}])} if properties else {}
    return [calling(**arguments) | tools for arguments in all_arguments]


TEXT, TEXT_OR_NULL = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
DEFINITIONS = {"Place": {"properties": {"x": TEXT_OR_NULL}, "required": ["x"]}}


@pytest.mark.parametrize(
    "lines",
    [
        tool_lines([{"unit": None}, {"unit": "C"}], {"unit": TEXT_OR_NULL}, ["unit"]),
        tool_lines([{"city": "a"}, {"city": "b", "unit": "C"}], {"city": TEXT, "unit": TEXT}, ["unit"]),
        tool_lines([{"at": {"x": None}}, {"at": {"x": "a"}}], {"at": {"anyOf": [{"$ref": "#/$defs/Place"}]}}),
        tool_lines([{"at": {"x": 1}}, {"at": {"y": 1}}], {"at": {"type": "object", "required": True}}),
        tool_lines([{"n": 1}], {"n": {"type": "integer"}}) + tool_lines([{"n": 1.5}, {"n": 2.0}]),
        tool_lines([{"n": [None, 1]}], {"n": {"items": {"type": "integer"}}}) + tool_lines([{"n": [1.5]}]),
    ],
)
def test_a_tools_schema_says_what_a_table_has_changed_in_its_arguments(model, lines):
    dataset = datasets.Dataset.from_list(lines)
    dataset.to_parquet("data.parquet")
    expected = plain(read_samples(write(lines), model))
    assert plain(read_samples(dataset, model)) == plain(read_samples("data.parquet", model)) == expected


@pytest.mark.parametrize(
    "lines",
    [
        tool_lines([{"city": "a", "unit": None}, {"city": "b"}]),
        tool_lines([{"unit": None}, {"unit": "C"}], {"unit": TEXT_OR_NULL}),
        [{"messages": ASKED, "tools": [{"name": "weather", "parameters": {"unit": None}}]}],
    ],
)
def test_a_null_that_a_table_cannot_tell_from_a_missing_key_is_refused(model, lines):
    with pytest.raises(BatchError, match=r"row 0: Its 'unit' is null.* as a string of JSON"):
        read_samples(datasets.Dataset.from_list(lines), model)


def test_splits_and_subsets_that_a_folder_declares_are_not_merged(tmp_path, model, tokenizer):
    for name in ("train_sft", "train_gen"):
        write([{"text": name}], f"shards/{name}-00000-of-00001.jsonl")
        write([{"text": name}], f"subsets/{name}/train.jsonl")
    with pytest.raises(BatchError, match=r"one of \['train_gen', 'train_sft'\]"):
        read_samples("shards", model)
    assert trained(tokenizer, *read_samples("shards", model, split="train_sft")) == ["<s>train_sft</s>"]

    with pytest.raises(BatchError, match=r"holds the subsets \['train_gen', 'train_sft'\]"):
        read_samples("subsets", model)

    for name in ("a", "b"):
        write([{"text": name}], f"json/{name}.jsonl")
    splits = "[{split: train, path: b.jsonl}, {split: test, path: missing.jsonl}]"
    card = "---\nconfigs:\n- {config_name: a, data_files: a.jsonl}\n- {config_name: b, data_files: %s%s}\n---\n"
    (tmp_path / "json/README.md").write_text(card % (splits, ""))
    with pytest.raises(BatchError, match=r"holds the subsets \['a', 'b'\]"):
        read_samples("json", model)
    (tmp_path / "json/README.md").write_text(card % (splits, ", default: true"), "utf-8-sig", newline="\r\n")
    assert trained(tokenizer, *read_samples("json", model)) == ["<s>b</s>"]
    (tmp_path / "json/README.md").write_text("---\ntitle: a: b\n---\n")
    assert len(read_samples("json", model)) == 2


def test_a_split_is_chosen_by_name_and_no_file_is_passed_over(model, tokenizer):
    assert trained(tokenizer, *read_samples(in_a_folder(), model, split="test")) == ["<s>held out</s>"]
    for source in ("folder", "folder/test.jsonl", table()):
        with pytest.raises(BatchError, match="split"):
            read_samples(source, model, split="validation")
    write(RAGGED, "folder/more.jsonl")
    with pytest.raises(BatchError, match=r"more\.jsonl is in none"):
        read_samples("folder", model)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a",}', "is no JSON"),
        ("[1]", "A line must be"),
        ({"prompt": "a"}, "A line must be"),
        ({"messages": ASKED[:1]}, "no message with the role 'assistant'"),
        ({"messages": ["a"]}, "a list of messages"),
        ({"messages": [ASKED[0], {"role": "assistant"}]}, "has no 'content'"),
        ({"input_ids": [1, 2], "labels": [1]}, "lists of one length"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, "'completion_mask' hides tokens"),
        ({"input_ids": [1, 99999]}, "holds 99999"),
        ({"input_ids": [1, -100]}, "holds -100"),
        ({"input_ids": [1, 2.5]}, "holds 2.5"),
        ({"input_ids": [1] * 999}, "999 tokens, more than the 640"),
        ({"prompt": "a", "completion": "b", "label": False}, "'label' False"),
        ({"text": "a", "completion": "b"}, "'completion' and no 'prompt'"),
        ({"text": "a", "system": "b"}, "'system', which only a chat can use"),
        ({"text": "a", "train": False}, "'train': False"),
        ({"text": "a", "prompt": "b"}, "does not begin with its 'prompt'"),
        ({"messages": [SYSTEM, *ASKED], "system": "b"}, "beside another system message"),
        ({"messages": ASKED, "images": ["a.png"]}, "only text is trained"),
        ({"asked": "a", "chosen": "b", "rejected": "c"}, "there is no 'prompt'"),
        ({"asked": "a", "chosen": ASKED[1:], "rejected": ASKED[1:]}, "there is no 'prompt'"),
        ({"question": "Q", "chosen": "It is 4", "rejected": "It is 5"}, "'question' would be left out"),
        ({"messages": TWO_TURNS[:3], "response": "So."}, "'response' would be left out"),
        ({"instruction": "a", "context": "b", "output": "c"}, "'context' would be left out"),
        ({"messages": ASKED, "chat_template_kwargs": {"custom_instructions": "b"}}, "leaves out the 'custom_"),
        ({"chosen": ASKED}, "needs both"),
        ({"text": "half a pair: \ud83d"}, "half of a character"),
        pytest.param('{"a":' * 100_000 + "1" + "}" * 100_000, "more than 64 levels", id="very deep"),
        pytest.param('{"a":' * 65 + "1" + "}" * 65, "more than 64 levels", id="deep"),
    ],
    ids=str,
)
def test_a_bad_line_is_an_error_with_its_file_and_number(tmp_path, model, line, message):
    (tmp_path / "data.jsonl").write_text(
        f'{{"input_ids": [1]}}\n\n{line if isinstance(line, str) else json.dumps(line)}\n'
    )
    with pytest.raises(BatchError, match=f"data.jsonl, line 3: .*{message}"):
        read_samples("data.jsonl", model, max_tokens=640)


def test_a_line_past_the_limit_is_refused_before_it_is_parsed(tmp_path, model):
    (tmp_path / "data.jsonl").write_text('{"text": "a"}\n{"text": "' + "a" * records.MOST_CHARACTERS)
    with pytest.raises(BatchError, match="line 2: It has more than 33,554,432 characters"):
        read_samples("data.jsonl", model)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "has no samples"),
        ("a.jsonl", b'{"input_ids": [1]}', "nothing to train on"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "line 1: It is not UTF-8"),
        ("a.json", b'[{"text": "a"},\n{"text": "\xe9"}]', "line 2: It is not UTF-8"),
        ("a.json", b'[{"text": "a"}, {"text": 1}]', "item 2: A line must be"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "is damaged"),
        ("a.parquet", b'{"text": "a"}', "is damaged"),
        ("a.csv", b"text\na", "Load it with `datasets`"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, model, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BatchError, match=f"{name}.*{message}"):
        read_samples(name, model)


def test_a_missing_file_a_missing_tokenizer_and_a_short_table_of_positions_are_refused(tmp_path):
    transformers.GPT2Config(n_positions=2).save_pretrained("model")
    with pytest.raises(FileNotFoundError, match=r"no file or folder data/missing\.jsonl"):
        read_samples("data/missing.jsonl", "model")
    with pytest.raises(BatchError, match="line 1: It has 3 tokens, and the model only 2 positions"):
        read_samples(write([{"input_ids": [1, 2, 3]}]), "model")
    with pytest.raises(BatchError, match="line 1: It needs a tokenizer"):
        read_samples(write([{"text": "a"}]), "model")


def many(count):
    return [{"messages": [user(f"Why {number}?"), assistant("So. " * (number % 7))]} for number in range(count)]


def test_workers_keep_the_order_and_the_first_bad_line_is_named(model, tokenizer, monkeypatch):
    monkeypatch.setattr(filling, "_CHARACTERS_OF_A_CHUNK", 500)
    lines = many(100)
    assert plain(read_samples(write(lines), model)) == [plain(chat_samples(tokenizer, **line))[0] for line in lines]
    lines[60] = lines[66] = {}
    with pytest.raises(BatchError, match=r"^data\.jsonl, line 61: "):
        read_samples(write(lines), model)
    assert len(list(datasets.config.HF_DATASETS_CACHE.rglob("*.arrow"))) == 1
    assert not list(datasets.config.HF_DATASETS_CACHE.rglob("*.draft"))


def test_the_cache_serves_the_same_contents_anywhere_and_nothing_else(tmp_path, model):
    def tokenizes(*args, **options):
        with patch.object(filling, "batches_of", wraps=filling.batches_of) as filled:
            read_samples(*args, **options)
        return filled.called

    assert tokenizes(write(many(3)), model)
    assert not tokenizes(write(many(3), "moved.jsonl"), shutil.copytree(model, "copy"), 999)
    before = os.stat("data.jsonl")
    os.utime(write(many(3)[::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenizes("data.jsonl", model)
    assert tokenizes("data.jsonl", model, enable_thinking=False)
    assert tokenizes("data.jsonl", write_model(tmp_path / "copy", "smollm2"))
    with patch("nemo_datastep.transformers.reading.read._own_version", return_value="99"):
        assert tokenizes("data.jsonl", model)
    for path in (tmp_path / "cache").rglob("*.arrow"):
        os.truncate(path, 100)
    assert tokenizes("data.jsonl", model)


def test_a_file_that_changes_while_it_is_read_is_not_cached(model):
    def fill_another(*args, fill=filling.batches_of):
        write(many(4))
        return fill(*args)

    with patch.object(filling, "batches_of", fill_another), pytest.raises(BatchError, match="changed while"):
        read_samples(write(many(3)), model)
    assert len(read_samples(write(many(3)), model)) == 3


def test_two_texts_are_trained_from_where_they_differ(model, tokenizer):
    (pair,) = read_samples(write([{"chosen": "Human: Q Bot: yes", "rejected": "Human: Q Bot: no"}]), model)
    assert trained(tokenizer, *pair) == ["yes</s>", "no</s>"]


def test_a_transform_is_known_by_what_it_gives(tmp_path, model, tokenizer):
    dataset = table().take(1).with_transform(lambda _: {"text": [(tmp_path / "text").read_text()]})
    for text in ("one", "two"):
        (tmp_path / "text").write_text(text)
        assert trained(tokenizer, *read_samples(dataset, model)) == [f"<s>{text}</s>"]


READS_WITH_OTHERS = """
import os, sys, time
from nemo_datastep.transformers import read_samples
from nemo_datastep.transformers.reading import filling

def slowly(*args, fill=filling.batches_of):
    print("fills")
    time.sleep(2)
    return fill(*args)

filling.batches_of = slowly
import datasets, transformers.models.llama
open(f"ready-{os.getpid()}", "w").close()
while sum(name.startswith("ready") for name in os.listdir()) < 2:
    time.sleep(0.01)
print(len(read_samples("data.jsonl", sys.argv[1])))
"""


def test_one_process_fills_the_cache_while_the_other_waits(model):
    write(many(5))
    command = [sys.executable, "-c", READS_WITH_OTHERS, str(model)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        assert sorted(process.communicate(timeout=180)[0] for process in processes) == ["5\n", "fills\n5\n"]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("with_a_pair", [False, True])
def test_packing_reads_nothing_to_start_and_is_that_of_a_list_of_the_items(model, with_a_pair):
    lines = many(80) + [{"prompt": "a", "chosen": "b", "rejected": "c"}] * with_a_pair
    whole = read_samples(write(lines), model)
    for samples in (whole, whole[::-2], pickle.loads(pickle.dumps(whole[40:][[3, -1, 0]]))):
        with patch.object(Samples, "__getitem__", side_effect=AssertionError):
            loader = PackedLoader(samples, max_tokens=512, samples_per_step=9)
        of_a_list = PackedLoader(list(samples), max_tokens=512, samples_per_step=9)
        for one, other in zip(next(loader.steps()), next(of_a_list.steps()), strict=True):
            assert one["labels"].equal(other["labels"])
        assert loader.state_dict() == of_a_list.state_dict()
    assert plain(whole[:2] + whole[-1:]) == plain([whole[0], whole[1], whole[-1]])


class Hub(http.server.BaseHTTPRequestHandler):
    """It serves a folder as the dataset "someone/chats"."""

    def __init__(self, folder, *args):
        self.folder = folder
        super().__init__(*args)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def do_HEAD(self):
        path, files = self.path.partition("?")[0], sorted(self.folder.iterdir())
        listing = [{"type": "file", "path": one.name, "size": one.stat().st_size, "oid": one.name} for one in files]
        file = self.folder / path.rpartition("/")[2]
        if "/resolve/" in path:
            content = file.read_bytes() if file.is_file() else None
        elif "/tree/" in path or "/paths-info/" in path:
            content = json.dumps(listing).encode() if file.name == "a" * 40 else None
        else:
            siblings = [{"rfilename": one.name} for one in files]
            content = json.dumps({"id": "someone/chats", "sha": "a" * 40, "siblings": siblings}).encode()
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header(
            *(("X-Error-Code", "EntryNotFound") if content is None else ("ETag", hashlib.sha1(content).hexdigest()))
        )
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def log_message(self, *_):
        pass


FROM_THE_HUB = """
import json, sys
from nemo_datastep.transformers import read_samples
print(json.dumps([sample["labels"].tolist() for sample in read_samples("someone/chats", sys.argv[1], split="test")]))
"""


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_name_on_the_hub_gives_the_samples_of_its_files(tmp_path, monkeypatch, model, suffix):
    (tmp_path / "hub").mkdir()
    lines = RAGGED if suffix == "parquet" else [calling(b=None, a=1), calling(a=1.5)]
    for split in ("train", "test"):
        if suffix == "jsonl":
            write(lines if split == "test" else many(1), f"hub/{split}.jsonl")
        else:
            table().take(4 if split == "test" else 1).to_parquet(f"hub/{split}.parquet")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Hub, tmp_path / "hub")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "downloads"))
        run = python("-c", FROM_THE_HUB, model, cwd=tmp_path)
        server.shutdown()
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [sample["labels"].tolist() for sample in read_samples(write(lines), model)]
