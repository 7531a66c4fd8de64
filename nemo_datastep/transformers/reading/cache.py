"""Keep tokenized lines in an Arrow file, which one process writes while the others wait."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nemo_datastep.feed.world import heartbeat
from nemo_datastep.packing.items import Kind, checksum_of_item, checksum_of_tokens

if TYPE_CHECKING:
    import pyarrow as pa

_SECONDS_BETWEEN_HEARTBEATS = 0.2


class Item(NamedTuple):
    """The ids and the labels of each of a line's samples."""

    kind: Kind
    ids: list[np.ndarray]
    labels: list[np.ndarray]
    has_target: bool


class Place(NamedTuple):
    """Where a line stands. `part` counts the source's files, since their names may change while the cache lasts."""

    part: int
    unit: str
    number: int


def path_of(key: str) -> Path:
    """Beside the caches of `datasets`, whose variables choose the folder."""
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE, "nemo_datastep", f"{key}.arrow")


def as_batch(items: Sequence[Item], places: Sequence[Place]) -> pa.RecordBatch:
    """A row for each item, with the tokens of its samples end to end."""
    import pyarrow as pa

    lengths = [[len(ids) for ids in item.ids] for item in items]
    starts = pa.array(np.cumsum([0, *map(sum, lengths)]), pa.int32())
    columns = {
        "ids": pa.ListArray.from_arrays(starts, np.concatenate([ids for item in items for ids in item.ids])),
        "labels": pa.ListArray.from_arrays(starts, np.concatenate([one for item in items for one in item.labels])),
        "lengths": pa.array(lengths, pa.list_(pa.int32())),
        "kind": pa.array([int(item.kind) for item in items], pa.int8()),
        "checksum": pa.array([_checksum(item) for item in items], pa.uint32()),
        "has_target": pa.array([item.has_target for item in items]),
        "part": pa.array([place.part for place in places], pa.int32()),
        "unit": pa.array([place.unit for place in places], pa.string()),
        "number": pa.array([place.number for place in places], pa.int64()),
    }
    return pa.record_batch(columns)


def opened(path: Path) -> pa.Table:
    import pyarrow as pa

    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def opened_or_filled(path: Path, batches: Callable[[], Iterable[pa.RecordBatch]]) -> pa.Table:
    """`batches` must give one or more."""
    if (table := _opened_if_whole(path)) is not None:
        return table
    path.parent.mkdir(parents=True, exist_ok=True)
    with _only_this_process(path):
        if (table := _opened_if_whole(path)) is not None:
            return table
        _write(path, iter(batches()))
    return opened(path)


def _checksum(item: Item) -> int:
    of_samples = [checksum_of_tokens(ids, labels) for ids, labels in zip(item.ids, item.labels, strict=True)]
    return checksum_of_item(item.kind, of_samples)


def _opened_if_whole(path: Path) -> pa.Table | None:
    import pyarrow as pa

    try:
        return opened(path)
    except (FileNotFoundError, pa.ArrowInvalid):  # A copy that broke off has no footer.
        return None


@contextmanager
def _only_this_process(path: Path) -> Iterator[None]:
    """The wait has no limit. The system frees the lock of a process that dies."""
    import filelock

    lock = filelock.FileLock(path.with_suffix(".lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_SECONDS_BETWEEN_HEARTBEATS)
        except filelock.Timeout:
            heartbeat()
    try:
        yield
    finally:
        lock.release()


def _write(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    """The file gets its name only once it is whole."""
    import pyarrow as pa

    # Where a lock holds on one machine only, several may write at once. They all write the same.
    draft = path.with_suffix(f".{socket.gethostname()}.draft")
    first = next(batches)
    try:
        with draft.open("wb") as file:
            with pa.ipc.new_file(file, first.schema) as writer:
                for batch in itertools.chain([first], batches):
                    writer.write_batch(batch)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
