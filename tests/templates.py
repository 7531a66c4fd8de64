"""The chat templates that trl ships, each with a small tokenizer that has its tags."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import tokenizers
import transformers

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_SPECIAL = r"<[|｜][^<>\s]+?>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?s>|</assistant>"  # noqa: RUF001
_ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def tokenizer_for(template, eos="</s>"):
    """Bytes, and merges that can reach across the end of a prompt."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ċ"), ("Ġ", "A"), ("A", "n"), ("Ċ", "T")]
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(_SPECIAL, template))))
    backend.add_tokens(_ORDINARY)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    )


@functools.cache
def shipped(name):
    return tokenizer_for((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))


def trained_spans(sample):
    """For each run of trained tokens, the ids before it and its own."""
    ids, labels, start = list(sample["input_ids"]), list(sample["labels"]), 0
    for is_trained, run in itertools.groupby(labels, lambda label: label != -100):
        run = list(run)
        if is_trained:
            assert run == ids[start : start + len(run)]
            yield ids[:start], run
        start += len(run)


def trained(tokenizer, *samples):
    return [tokenizer.decode(own) for sample in samples for _, own in trained_spans(sample)]


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments, id_="abcdefghi"):
    return {"id": id_, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(text, id_="abcdefghi"):
    return {"role": "tool", "name": "weather", "tool_call_id": id_, "content": text}


SYSTEM = {"role": "system", "content": "Standing orders"}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": _CITY}}]
