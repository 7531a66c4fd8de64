"""Find the files, or the dataset, that a source names."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.world import heartbeat
from nemo_datastep.transformers.reading import records

if TYPE_CHECKING:
    import datasets

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|arrow)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_OTHER_FILE = re.compile(r"\.(csv|tsv|xlsx?|zip|tar|tgz)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}")
_DEFAULT_SPLIT = "train"
_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class File:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def records(self) -> Iterator[records.Record]:
        return records.of_file(self.path)

    def digest(self) -> str:
        """Of its contents, since a copy or an edit may leave its size and time as they were."""
        import xxhash

        digest = xxhash.xxh3_128()
        with self.path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                heartbeat()
        return digest.hexdigest()


@dataclass(frozen=True)
class Table:
    dataset: datasets.Dataset
    name: str

    def records(self) -> Iterator[records.Record]:
        return records.of_dataset(self.dataset)

    def digest(self) -> str:
        import xxhash

        if self.dataset.format["type"] == "custom":  # A transform may give anything, whatever its fingerprint.
            digest = xxhash.xxh3_128()
            for row in self.dataset:
                digest.update(json.dumps(row, default=str).encode())
            return digest.hexdigest()
        return self.dataset._fingerprint  # `datasets` keys its own caches by this, and has no public name for it.


Part = File | Table


def parts_of(source: object, split: str | None) -> list[Part]:
    if not isinstance(source, (str, os.PathLike)):
        return [_table(source, split, "the dataset")]
    path = Path(source).expanduser()
    if path.is_dir():
        return _of_folder(path, split)
    if path.exists():
        found = [path]
    else:
        found = [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]
    if found:
        _chosen_split([_DEFAULT_SPLIT], split, str(source))
        return [_file(one) for one in found]
    if not _may_be_a_hub_name(str(source)):
        raise FileNotFoundError(f"There is no file or folder {source}.")
    return _of_the_hub(str(source), split)


def _file(path: Path) -> File:
    if _OTHER_FILE.search(path.name):
        raise BatchError(f"{path} is no JSON, Parquet or Arrow file. Load it with `datasets`, and pass that Dataset.")
    if not path.is_file():
        raise BatchError(f"{path} is no regular file, and would be read twice. Save its contents as one.")
    return File(path)


def _table(dataset: object, split: str | None, name: str) -> Table:
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_chosen_split(list(dataset), split, name)]
    elif split is not None:
        raise BatchError(f"split={split!r} chooses among a dataset's splits, and {name} is a single one.")
    if not isinstance(dataset, datasets.Dataset):
        raise TypeError(
            f"read_samples takes a file, a glob, a folder, a name on the Hub or a datasets.Dataset, not a "
            f"{type(dataset).__name__}. For a list of lines: datasets.Dataset.from_list(lines)."
        )
    return Table(dataset, name)


def _of_folder(folder: Path, split: str | None) -> list[Part]:
    import datasets
    from datasets.data_files import resolve_pattern

    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        return [_table(datasets.load_from_disk(str(folder)), split, str(folder))]
    base = glob.escape(folder.resolve().as_posix())
    if declared := _patterns_in_the_card(folder):
        patterns = declared[_chosen_split(declared, split, str(folder))]
        return [_file(Path(path)) for pattern in patterns for path in sorted(resolve_pattern(pattern, base))]
    by_split = _splits_by_names(folder, base)
    chosen = _chosen_split(by_split, split, str(folder))
    paths = list(map(Path, by_split[chosen]))
    # Subsets lie side by side, as in en/train.parquet and de/train.parquet.
    subsets = sorted({path.parent for path in paths if path.name.startswith(chosen)})
    if len(subsets) > 1:
        raise _several_subsets(folder, [subset.name for subset in subsets])
    return list(map(_file, paths))


def _several_subsets(folder: Path, names: list[str]) -> BatchError:
    return BatchError(f"{folder} holds the subsets {names}. Pass the folder of one, or name the files by a glob.")


def _patterns_in_the_card(folder: Path) -> dict[str, list[str]]:
    """The README of a dataset from the Hub may declare its subsets, and the files of each split."""
    from datasets.data_files import sanitize_patterns
    from huggingface_hub import DatasetCard

    try:
        card = DatasetCard((folder / "README.md").read_text(encoding="utf-8-sig", errors="replace"))
        subsets = [dict(subset) for subset in card.data.get("configs")]
    except Exception:  # There is no README, or none with such a declaration. The parser of YAML has its own errors.
        return {}
    defaults = [subset for subset in subsets if subset.get("default") or subset.get("config_name") == "default"]
    if len(defaults or subsets) > 1:
        raise _several_subsets(folder, [str(subset.get("config_name")) for subset in subsets])
    chosen = next(iter(defaults or subsets), {})
    if "data_files" not in chosen:
        return {}
    patterns = sanitize_patterns(chosen["data_files"]).items()
    return {split: [os.path.join(chosen.get("data_dir", ""), one) for one in own] for split, own in patterns}


def _splits_by_names(folder: Path, base: str) -> dict[str, list[str]]:
    from datasets.data_files import DataFilesDict, EmptyDatasetError, get_data_patterns, resolve_pattern

    try:
        by_split = DataFilesDict.from_patterns(get_data_patterns(base), base)
    except (EmptyDatasetError, FileNotFoundError):
        by_split = {}
    by_split = {str(name): kept for name, paths in by_split.items() if (kept := _data_files(paths))}
    if not by_split:
        raise BatchError(f"{folder} has no JSON, Parquet or Arrow file.")
    all_files = _data_files(resolve_pattern("**", base))
    # `datasets` reads a split from a shard's name only below "data", and the user may have passed that very folder.
    of_shards = _splits_of_shards([path for path in all_files if Path(path).parent == folder.resolve()])
    if len(of_shards) > 1:
        by_split = of_shards
    if in_no_split := set(all_files).difference(*by_split.values()):
        raise BatchError(
            f"The files of {folder} are named for the splits {list(by_split)}, but {min(in_no_split)} is in none. "
            "Rename it, or name the files by a glob."
        )
    return by_split


def _splits_of_shards(paths: list[str]) -> dict[str, list[str]]:
    by_split: dict[str, list[str]] = {}
    for path in paths:
        if shard := _SHARD.match(Path(path).name):
            by_split.setdefault(shard["split"], []).append(path)
    return by_split


def _data_files(paths: Collection[str]) -> list[str]:
    """With those of formats that are refused, which must not be passed over."""
    return sorted(path for path in paths if _DATA_FILE.search(path) or _OTHER_FILE.search(path))


def _may_be_a_hub_name(name: str) -> bool:
    is_a_files_name = _DATA_FILE.search(name) or _OTHER_FILE.search(name)
    return not is_a_files_name and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def _of_the_hub(name: str, split: str | None) -> list[Part]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name)
        if builder.name == "json" and getattr(builder.config, "field", None) is None:
            # The files themselves are read, since Arrow would change their keys and types.
            by_split = {str(key): urls for key, urls in builder.config.data_files.items()}
            urls = list(by_split[_chosen_split(by_split, split, name)])
            return [_file(Path(path)) for path in datasets.DownloadManager().download(urls)]
        builder.download_and_prepare()
        return [_table(builder.as_dataset(), split, name)]
    except BatchError:
        raise
    except Exception as error:  # The Hub's client has errors of many kinds.
        raise FileNotFoundError(
            f"{name} is no file or folder, and cannot be loaded from the Hub: {error} For a dataset with several "
            "subsets, pass datasets.load_dataset(name, subset)."
        ) from error


def _chosen_split(splits: Collection[str], asked: str | None, name: str) -> str:
    if asked is None and len(splits) == 1:
        return next(iter(splits))
    if (asked or _DEFAULT_SPLIT) not in splits:
        raise BatchError(f"{name} has no split '{asked or _DEFAULT_SPLIT}'. Pass split= with one of {list(splits)}.")
    return asked or _DEFAULT_SPLIT
