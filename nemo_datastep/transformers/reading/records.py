"""Read the lines of a file, or the rows of a table, as they were written."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from nemo_datastep.errors import BatchError
from nemo_datastep.transformers.reading import tables

if TYPE_CHECKING:
    import datasets

# A million tokens take a quarter of this as text, and half of it as ids and labels.
MOST_CHARACTERS = 2**25
MOST_LEVELS = 64
_TOO_LONG = f"It has more than {MOST_CHARACTERS:,} characters, the most for one line. Split it."
_TOO_DEEP = f"It is nested more than {MOST_LEVELS} levels deep, the most for one line."
_ROWS_AT_ONCE = 256
_BYTE_ORDER_MARK = "\ufeff"


class Record(NamedTuple):
    """`value` is a line of JSON that is still to be parsed, or what it parses to. `size` is in characters, roughly."""

    unit: str
    number: int
    value: object
    size: int


class BadRecord(Exception):
    def __init__(self, unit: str, number: int, reason: str) -> None:
        super().__init__(unit, number, reason)
        self.unit, self.number, self.reason = unit, number, reason


def of_file(path: Path) -> Iterator[Record]:
    """Raises a `BadRecord` for what is wrong with one, and a `BatchError` for what is wrong with the file."""
    try:
        if path.suffix.lower() == ".parquet":
            yield from _of_parquet(path)
        elif path.suffix.lower() == ".arrow":
            import datasets

            yield from of_dataset(datasets.Dataset.from_file(str(path)))
        else:
            yield from _of_json(path)
    except (BadRecord, BatchError, PermissionError):
        raise
    except Exception as error:  # Each decompressor and reader has errors of its own.
        raise BatchError(f"{path} is damaged, or is not what its name says: {error}") from error


def of_dataset(dataset: datasets.Dataset) -> Iterator[Record]:
    has_transform = dataset.format["type"] == "custom"
    features = None if has_transform else dataset.features
    for number, row in enumerate(dataset if has_transform else dataset.with_format(None)):
        yield _of_row(number, row, features)


def value_of(record: Record) -> object:
    if record.unit != "line":
        return record.value
    assert isinstance(record.value, str)
    try:
        value = json.loads(record.value)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise BatchError(f"It is no JSON: {problem}. The file needs one whole object a line, or one array.") from error
    except RecursionError:
        raise BatchError(_TOO_DEEP) from None
    if record.value.count("{") + record.value.count("[") > MOST_LEVELS:
        _size_of(value)  # It refuses one that is too deep.
    return value


def _of_json(path: Path) -> Iterator[Record]:
    """Not through Arrow, which gives all lines the same keys and types, and knows no line's number."""
    from fsspec.implementations.local import LocalFileSystem

    # Bytes that are no UTF-8 are let through here, so that the error can name their line.
    options = {"compression": "infer", "encoding": "utf-8", "errors": "surrogateescape"}
    with LocalFileSystem().open(str(path), "rt", **options) as file:
        is_first = True
        for number, raw in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
            line = raw.lstrip(_BYTE_ORDER_MARK)
            if is_first and line.lstrip().startswith("["):
                yield from _of_array(line, file, number)
                return
            if len(raw) > MOST_CHARACTERS:
                raise BadRecord("line", number, _TOO_LONG)
            if line.strip():
                _check_utf8(line, number)
                is_first = False
                yield Record("line", number, line, len(line))


def _of_array(beginning: str, rest: IO[str], first_line: int) -> Iterator[Record]:
    text = beginning + rest.read()
    _check_utf8(text, first_line)
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        reason = f"It is no JSON: {error.msg} at column {error.colno}. A file that begins with [ is one array."
        raise BadRecord("line", first_line + error.lineno - 1, reason) from error
    except RecursionError:
        raise BadRecord("line", first_line, _TOO_DEEP) from None
    del text
    for number, value in enumerate(values, 1):
        yield _parsed("item", number, value)


def _check_utf8(text: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        number = first_line + text.count("\n", 0, error.start)
        raise BadRecord("line", number, "It is not UTF-8 text. Save the file as that.") from None


def _of_parquet(path: Path) -> Iterator[Record]:
    import datasets
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
        rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            yield _of_row(number, features.decode_example(row), features)


def _of_row(number: int, row: object, features: object) -> Record:
    try:
        line = tables.line_of(row, features)
    except BatchError as error:
        raise BadRecord("row", number, str(error)) from None
    return _parsed("row", number, line)


def _parsed(unit: str, number: int, value: object) -> Record:
    try:
        size = _size_of(value)
    except BatchError as error:
        raise BadRecord(unit, number, str(error)) from None
    if size > MOST_CHARACTERS:
        raise BadRecord(unit, number, _TOO_LONG)
    return Record(unit, number, value, size)


def _size_of(value: object, level: int = 0) -> int:
    """It refuses one that is nested too deeply."""
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, (dict, list)):
        return 1
    if level >= MOST_LEVELS:
        raise BatchError(_TOO_DEEP)
    members = value.values() if isinstance(value, dict) else value
    if {int}.issuperset(map(type, members)):  # Token ids are many, and this is quicker.
        return len(members)
    return sum(_size_of(member, level + 1) for member in members)
