"""`read_samples`."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import nemo_datastep
from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.chats.tokenizing import as_schemas
from nemo_datastep.transformers.reading import cache, filling, sources
from nemo_datastep.transformers.reading.dataset import Samples
from nemo_datastep.transformers.reading.items import LineTokenizer

if TYPE_CHECKING:
    import datasets
    import pyarrow as pa
    from transformers import PretrainedConfig

_LIBRARIES = ("transformers", "tokenizers", "jinja2")


def read_samples(
    source: str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict,
    model: str | os.PathLike[str],
    max_tokens: int | None = None,
    *,
    split: str | None = None,
    **template_options: object,
) -> Samples:
    """Tokenize a dataset for a model, once: later calls and other processes map the same cache into memory.

    Args:
        source: a file of JSON lines, a JSON array or Parquet, a glob or a folder of those, a name on the Hub, or a
            `datasets.Dataset`.
        model: a name or a folder. Its tokenizer is loaded only if a line needs it.
        max_tokens: the most that a sample may have.
        split: which of the source's splits. By default it is "train", or the only one.
        template_options: for the chat template, as in `chat_samples`. A line's `chat_template_kwargs` go before them.

    Returns:
        A dataset for `PackedLoader`, with one item for each line that is not blank.

    Raises:
        BatchError: for the first bad line, with its file and number.

    Example:
        loader = PackedLoader(read_samples("chats.jsonl", NAME), max_tokens=4096, samples_per_step=32)
    """
    from transformers import AutoConfig

    parts = sources.parts_of(source, split)
    config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    digests = [part.digest() for part in parts]
    path = cache.path_of(_key(digests, model, template_options))
    tokenizer = LineTokenizer(model, config.vocab_size, template_options)
    table = cache.opened_or_filled(path, lambda: _batches_of_unchanged(parts, digests, tokenizer))
    samples = Samples(path, table=table)

    if not table["has_target"].to_numpy().any():
        raise BatchError(f"{parts[0].name} has nothing to train on: no label after a sample's first is a token.")
    if max_tokens is not None:
        _check_lengths(samples, table, parts, max_tokens, f"more than the {max_tokens} of a row")
    if (positions := _table_of_positions(config)) is not None:
        _check_lengths(samples, table, parts, positions, f"and the model only {positions} positions")
    return samples


def _key(digests: list[str], model: str | os.PathLike[str], options: Mapping[str, object]) -> str:
    """Of all that decides the samples. No path is among it."""
    from nemo_datastep.transformers import folder as folders

    folder = folders.settings_folder(model, may_fetch=False)
    if Path(model).is_dir():
        files = folders.read_settings(folder).items()
        of_model: object = {str(name): hashlib.sha256(content).hexdigest() for name, content in sorted(files)}
    else:
        of_model = [str(model), folder.name]  # The Hub's cache names the folder by the model's commit.
    facts = {
        "data": digests,
        "model": of_model,
        "options": {**options, "tools": as_schemas(options.get("tools"))},
        "versions": [_own_version(), *map(version, _LIBRARIES)],
    }
    try:
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
    except TypeError as error:
        raise TypeError(f"The options of a chat template must be JSON values: {error}.") from error


@functools.cache
def _own_version() -> str:
    """By our source, since the version's number stays the same between the commits of a clone."""
    paths = sorted(Path(nemo_datastep.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _batches_of_unchanged(
    parts: Sequence[sources.Part], digests: list[str], tokenizer: LineTokenizer
) -> Iterator[pa.RecordBatch]:
    """A file that is still being written must not be cached as the one that was hashed."""
    yield from filling.batches_of(parts, tokenizer)
    for part, digest in zip(parts, digests, strict=True):
        if part.digest() != digest:
            raise BatchError(f"{part.name} changed while it was read. Start again once it is complete.")


def _table_of_positions(config: PretrainedConfig) -> int | None:
    """Its size, unless the model rotates its positions, which has no end."""
    rotates = any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta"))
    return None if rotates else getattr(config, "max_position_embeddings", None)


def _check_lengths(samples: Samples, table: pa.Table, parts: Sequence[sources.Part], most: int, why: str) -> None:
    sizes = samples.sizes()
    too_long = np.flatnonzero(sizes.lengths > most)
    if len(too_long):
        row = int(sizes.items_of(too_long[:1])[0])
        part, unit, number = (table[name][row].as_py() for name in cache.Place._fields)
        raise filling.described(parts[part].name, unit, number, f"It has {sizes.lengths[too_long[0]]} tokens, {why}.")
