"""`read_samples` beside transformers' batched `apply_chat_template`, which makes no labels.

Every measurement is a process of its own, with its imports done before the clock starts.
"""

import json
import os
import pydoc_data.topics
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3
# The most turns in a chat, and the most words in a question and in an answer.
SHAPES = {"usual": (4, 60, 250), "short": (2, 12, 25)}


def write_chats(path, count, shape):
    """The words are those of Python's own help texts."""
    words, draws = " ".join(pydoc_data.topics.topics.values()).split(), random.Random(0)
    turns, asked, answered = SHAPES[shape]

    def text(most):
        start = draws.randrange(len(words) - most)
        return " ".join(words[start : start + draws.randint(most // 4, most)])

    with path.open("w") as file:
        for _ in range(count):
            roles = (("user", asked), ("assistant", answered)) * draws.randint(1, turns)
            print(json.dumps({"messages": [{"role": role, "content": text(most)} for role, most in roles]}), file=file)
    return path


def cpu_seconds():
    usages = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_here(contender, path):
    import datasets  # noqa: F401
    from transformers import AutoConfig, AutoTokenizer

    from nemo_datastep import PackedLoader
    from nemo_datastep.transformers import read_samples

    AutoConfig.from_pretrained(MODEL)
    AutoTokenizer.from_pretrained(MODEL)
    wall, cpu = time.perf_counter(), cpu_seconds()
    if contender == "ours":
        PackedLoader(read_samples(path, MODEL), max_tokens=2**20, samples_per_step=64)
    else:
        chats = [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]
        AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats)
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([wall, cpu, peak_kib / 2**10]))


def measure(contender, path, cache):
    """Wall seconds, CPU seconds, and the peak of the largest process in MiB."""
    command = [sys.executable, "-m", "benchmarks.reading", contender, str(path)]
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache), "TOKENIZERS_PARALLELISM": "true"}
    return json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def speeds(folder, shape):
    path = write_chats(folder / f"{shape}.jsonl", 20_000, shape)
    runs = {"apply_chat_template": [], "first read": [], "second read": []}
    for number in range(ROUNDS):
        for name, found in runs.items():
            found.append(measure("ours" if "read" in name else name, path, folder / f"cache-{number}"))
    medians = {name: [statistics.median(values) for values in zip(*found, strict=True)] for name, found in runs.items()}
    their_wall, their_cpu, _ = medians["apply_chat_template"]
    for name, (wall, cpu, _) in medians.items():
        yield shape, name, f"{wall:.2f}", f"{wall / their_wall:.2f}", f"{cpu:.2f}", f"{cpu / their_cpu:.2f}"


def memories(folder):
    for count in (10_000, 100_000):
        path = write_chats(folder / "many.jsonl", count, "usual")
        first, second = (measure("ours", path, folder / "cache")[2] for _ in range(2))
        yield f"{count:,}", f"{first:,.0f}", f"{second:,.0f}"


def main():
    with tempfile.TemporaryDirectory() as name:
        rows = (row for shape in SHAPES for row in speeds(Path(name), shape))
        table("Reading 20,000 chats", ["Chats", "Contender", "Wall s", "Times theirs", "CPU s", "Times theirs"], rows)
        table("Peak resident memory, MiB", ["Chats", "First read", "Second read"], memories(Path(name)))


if __name__ == "__main__":
    measure_here(*sys.argv[1:])
