"""The samples of a cache, as a dataset."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from nemo_datastep.packing.items import ChatSamples, Kind, Premeasured, Sizes
from nemo_datastep.step import names
from nemo_datastep.transformers.reading import cache

if TYPE_CHECKING:
    import pyarrow as pa

Arrays = dict[str, np.ndarray]
Item = Arrays | list[Arrays] | ChatSamples[Arrays]


class Samples(Premeasured, Sequence[Item]):
    """One item for each line: a dict of read-only int32 arrays, a list of two for a pair, or a chat's `ChatSamples`.

    A slice, or a list of indices, gives such a dataset again. `a + b` gives a list.
    """

    def __init__(self, path: Path, rows: range | np.ndarray | None = None, table: pa.Table | None = None) -> None:
        self._path = path
        self._table = cache.opened(path) if table is None else table
        self._rows = range(len(self._table)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Samples: ...

    def __getitem__(self, index: Any) -> Item | Samples:
        if isinstance(index, slice):
            return Samples(self._path, self._rows[index], self._table)
        if np.ndim(index):
            return Samples(self._path, np.asarray(self._rows)[np.asarray(index)], self._table)
        row = int(self._rows[operator.index(index)])
        ids, labels, lengths = (self._table[name][row].values.to_numpy() for name in ("ids", "labels", "lengths"))
        kind = Kind(self._table["kind"][row].as_py())
        if kind is Kind.SAMPLE:
            return {names.HUGGING_FACE_IDS: ids, "labels": labels}
        cuts = lengths.cumsum()[:-1]
        parts = zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)
        samples = [{names.HUGGING_FACE_IDS: own_ids, "labels": own_labels} for own_ids, own_labels in parts]
        return samples if kind is Kind.GROUP else ChatSamples(samples)

    def __add__(self, other: Iterable[object]) -> list[object]:
        return [*self, *other]

    def __radd__(self, other: Iterable[object]) -> list[object]:
        return [*other, *self]

    def __reduce__(self) -> tuple[object, ...]:
        return Samples, (self._path, self._rows)  # A worker maps the file again.

    def __repr__(self) -> str:
        return f"Samples({len(self):,} items, in {self._path})"

    def sizes(self) -> Sizes:
        lengths = self._column("lengths")
        counts = lengths.value_lengths().to_numpy()
        return Sizes.of(lengths.flatten().to_numpy(), counts, self._column("kind").to_numpy())

    def checksums(self) -> np.ndarray:
        return self._column("checksum").to_numpy()

    def _column(self, name: str) -> pa.Array:
        return self._table[name].combine_chunks().take(np.asarray(self._rows, dtype=np.int64))
