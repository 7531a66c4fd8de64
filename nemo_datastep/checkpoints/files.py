"""The names inside a checkpoint, and the sums of its files."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

FORMAT_VERSION = 3
KEY = "nemo_datastep"

INDEX = "trainer.pt"
SHARDS_PREFIX = "shards-"
SHARDS_METADATA = ".metadata"
# Lightning's own sharded layout, which FSDP2Strategy wrote in format 2, has this index with the shards beside it.
LIGHTNING_INDEX = "meta.pt"

_BLOCK_BYTES = 2**24
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")

Checkpoint = dict[str, Any]


def local_path(path: str | Path) -> Path:
    if "://" in str(path):
        raise ValueError(f"The checkpoint path {path} is not supported: use a directory that all ranks share.")
    return Path(path)


def index_in(folder: Path) -> Path | None:
    return next((folder / name for name in (INDEX, LIGHTNING_INDEX) if (folder / name).is_file()), None)


def plain_name(name: str) -> str:
    """A tensor's name as it is stored. Compiling and recomputation wrap a module, which must not change that."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def own_part(names: Iterable[str]) -> list[str]:
    """The files that this rank sums, so that each is read once in all."""
    return sorted(names)[dist.get_rank() :: dist.get_world_size()]


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
