"""Tokenize all lines of a source, in order, on all cores."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.fetching import as_is
from nemo_datastep.feed.world import heartbeat
from nemo_datastep.transformers.reading import cache, records
from nemo_datastep.transformers.reading.forms import FORMS
from nemo_datastep.transformers.reading.items import LineTokenizer
from nemo_datastep.transformers.reading.sources import Part

if TYPE_CHECKING:
    import pyarrow as pa

_CHARACTERS_OF_A_CHUNK = 2**18
_CHUNKS_WORTH_WORKERS = 3


class _Chunk(NamedTuple):
    """Records of one part. `error` is why that part could not be read beyond them."""

    part: int
    records: list[records.Record]
    error: BatchError | None = None


def described(name: str, unit: str, number: int, reason: object) -> BatchError:
    return BatchError(f"{name}, {unit} {number}: {reason}")


def batches_of(parts: Sequence[Part], tokenizer: LineTokenizer) -> Iterator[pa.RecordBatch]:
    """It raises for the first bad line, whichever process finds it."""
    worker = _Worker([part.name for part in parts], tokenizer)
    is_empty = True
    with tqdm(desc="Tokenizing", unit=" lines", leave=False) as bar:
        for result in _results(worker, _chunks(parts)):
            if isinstance(result, BatchError):
                raise result
            is_empty = False
            bar.update(len(result))
            heartbeat()
            yield result
    if is_empty:
        raise BatchError(f"{parts[0].name} has no samples. A line is an object with {FORMS}.")


class _Worker(Dataset["pa.RecordBatch | BatchError"]):
    """A `DataLoader` is the pool: it keeps the order, reads little ahead, and notices a worker's or its own death."""

    def __init__(self, names: list[str], tokenizer: LineTokenizer) -> None:
        self._names = names
        self._tokenizer = tokenizer

    def __getitem__(self, chunk: _Chunk) -> pa.RecordBatch | BatchError:
        """An error is returned, since one that is raised would reach the user inside the worker's traceback."""
        items = []
        for record in chunk.records:
            try:
                items.append(self._tokenizer.item_of(records.value_of(record)))
            except (ValueError, TypeError, RecursionError) as error:
                return described(self._names[chunk.part], record.unit, record.number, error)
        places = [cache.Place(chunk.part, record.unit, record.number) for record in chunk.records]
        return chunk.error or cache.as_batch(items, places)


def _chunks(parts: Sequence[Part]) -> Iterator[_Chunk]:
    for number, part in enumerate(parts):
        waiting, size = [], 0
        try:
            for record in part.records():
                waiting.append(record)
                size += record.size
                if size >= _CHARACTERS_OF_A_CHUNK:
                    yield _Chunk(number, waiting)
                    waiting, size = [], 0
        except records.BadRecord as bad:
            yield _Chunk(number, waiting, described(part.name, bad.unit, bad.number, bad.reason))
            return
        if waiting:
            yield _Chunk(number, waiting)


def _results(worker: _Worker, chunks: Iterator[_Chunk]) -> Iterator[pa.RecordBatch | BatchError]:
    # The first chunk is done here, so that the workers inherit the tokenizer and what has been learned of it.
    yield from map(worker.__getitem__, itertools.islice(chunks, 1))
    ahead = list(itertools.islice(chunks, _CHUNKS_WORTH_WORKERS))
    rest = itertools.chain(ahead, chunks)
    if len(ahead) < _CHUNKS_WORTH_WORKERS or (cores := _usable_cores()) == 1:
        yield from map(worker.__getitem__, rest)
        return
    yield from DataLoader(
        worker,
        batch_size=None,
        sampler=rest,
        num_workers=cores,
        collate_fn=as_is,
        worker_init_fn=lambda _: gc.freeze(),  # Or each collection would walk, and so copy, all that was inherited.
        multiprocessing_context="fork",  # Any other way would run the user's script again.
        generator=torch.Generator(),  # Or a first read would draw from the global one, and a second would not.
    )


def _usable_cores() -> int:
    if multiprocessing.current_process().daemon or "fork" not in multiprocessing.get_all_start_methods():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
