"""Open a checkpoint of any format, and refuse one that is not as it was saved."""

from __future__ import annotations

import functools
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

from nemo_datastep.checkpoints import files
from nemo_datastep.checkpoints.files import FORMAT_VERSION, INDEX, KEY, SHARDS_METADATA, Checkpoint
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.feed import merged

# What pickles of NumPy's numbers and arrays name. Datasets' states often hold some.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.int64().__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in np.typecodes["All"]}


class Damaged(ResumeError):
    """A file of a checkpoint is missing or has changed."""

    @classmethod
    def at(cls, path: Path) -> Damaged:
        return cls(f"{path} is missing or is not as it was saved. Copy it again, or use an earlier checkpoint.")


@dataclass(frozen=True)
class Saved:
    """A checkpoint whose index has been read. `shards` is `None` for a single file, which holds the weights itself."""

    path: Path
    checkpoint: Checkpoint
    shards: Path | None

    @property
    def has_only_weights(self) -> bool:
        return "lr_schedulers" not in self.checkpoint  # Lightning writes that key along with the optimizer.

    def shard_files(self) -> list[str]:
        if self.shards is None:
            return []
        return list(self.checkpoint[KEY]["sums"] or {place.relative_path for place in self._places})

    def check_file(self, name: str) -> None:
        assert self.shards is not None
        path, sums = self.shards / name, self.checkpoint[KEY]["sums"]
        if not path.is_file():
            raise Damaged.at(path)
        is_whole = files.checksum(path) == sums[name] if sums else self._has_whole_items(path)
        if not is_whole:
            raise Damaged.at(path)

    def metadata(self) -> Metadata:
        """torch's table of what the shards hold."""
        assert self.shards is not None
        try:
            return FileSystemReader(self.shards).read_metadata()
        except Exception as error:  # A damaged pickle can raise anything.
            raise Damaged.at(self.shards / SHARDS_METADATA) from error

    @functools.cached_property
    def _places(self) -> list[Any]:
        return list(self.metadata().storage_data.values())

    def _has_whole_items(self, path: Path) -> bool:
        """Without our sums, torch's serve: each item in a file of shards is an archive that carries its own."""
        with path.open("rb") as file:
            for place in self._places:
                if place.relative_path == path.name:
                    file.seek(place.offset)
                    if not _is_whole_archive(io.BytesIO(file.read(place.length))):
                        return False
        return True


def read(path: str | Path, weights_only: bool | None) -> Saved:
    """The checkpoint in today's format. Its shards are not checked yet."""
    path = files.local_path(path)
    index = path if path.is_file() else files.index_in(path)
    if index is None:
        raise Damaged(f"{path} is no whole checkpoint: {path / INDEX} is missing. Use another checkpoint.")
    with index.open("rb") as file:
        if not _is_whole_archive(file):
            raise Damaged.at(index)
    with torch.serialization.safe_globals(_NUMPY):
        checkpoint = torch.load(index, map_location="cpu", weights_only=weights_only is not False, mmap=index == path)
    _upgrade(checkpoint, path, written_by="MegatronStrategy" if index.name == INDEX else "FSDP2Strategy")
    return Saved(path, checkpoint, None if index == path else path / checkpoint[KEY]["shards"])


def _is_whole_archive(source: IO[bytes]) -> bool:
    """torch writes a sum for each member, unless told not to, and never checks it."""
    try:
        with zipfile.ZipFile(source) as archive:
            damaged_member = archive.testzip()
            return damaged_member is None or not _has_sums(archive)
    except Exception:  # Damaged offsets and flags raise errors of many kinds.
        return False


def _has_sums(archive: zipfile.ZipFile) -> bool:
    return any(member.CRC for member in archive.infolist())


def _upgrade(checkpoint: Checkpoint, path: Path, written_by: str) -> None:
    """Fill in what earlier formats lack. One that Lightning wrote by itself has no part of ours at all."""
    ours = checkpoint.get(KEY, {"version": FORMAT_VERSION})
    if ours["version"] not in range(1, FORMAT_VERSION + 1):
        raise ResumeError(
            f"{path} has format version {ours['version']!r}, and this nemo_datastep reads versions up to "
            f"{FORMAT_VERSION}. Load it with the release that wrote it, or a later one."
        )
    if ours["version"] == 1 and ours["data"]:  # It has a list of the DP ranks' states.
        states = ours["data"]["feed"]
        ours["data"]["feed"] = merged(states) if states else None
    lacking: Checkpoint = {
        "strategy": written_by,
        "shards": ".",
        "sums": {},
        "saved_at": None,
        "model": {},
        "optimizer_class": None,
        "undone": {},
        "trained_in": None,
        "metrics": {},
        "data": None,
    }
    checkpoint[KEY] = lacking | ours
