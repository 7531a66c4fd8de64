"""A checkpoint is a directory: `trainer.pt`, and the megatron-core checkpoint that it names.

`trainer.pt` is replaced in one step, after the shards that it names are complete. So a kill at any
moment leaves the old checkpoint or the new one, also when both have the same path.
"""

from __future__ import annotations

import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.world import World
from nemo_datastep.lightning.options import refuse
from nemo_datastep.lightning.resuming import KEY, check_weights, upgraded
from nemo_datastep.megatron import sharded
from nemo_datastep.megatron.chunks import Chunk
from nemo_datastep.megatron.optimizer import Updater

_INDEX = "trainer.pt"
# What pickles of NumPy's numbers and arrays name. Datasets' states often hold some.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.int64().__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in np.typecodes["All"]}


def _local(path: str | Path) -> Path:
    if "://" in str(path):
        raise refuse(f"the checkpoint path {path}", "use a directory that all ranks share")
    return Path(path)


def save(
    path: str | Path,
    checkpoint: dict[str, Any],
    chunks: list[Chunk],
    updater: Updater | None,
    world: World,
) -> None:
    """Write Lightning's `checkpoint` with the shards. All ranks must call."""
    target, shards = world.gather((_local(path), f"shards-{uuid.uuid4().hex[:8]}"))[0]
    # Not by the target's own name, under which Lightning would take a draft for SLURM's newest checkpoint.
    draft = target.with_name(f".saving-{zlib.crc32(os.fsencode(target.name)):08x}")
    with world.together():
        check_weights((item for chunk in chunks for item in chunk.named_parameters()), target)
    with world.together():
        if world.is_first:
            if target.exists() and not (target / _INDEX).is_file() and (target.is_file() or any(target.iterdir())):
                raise FileExistsError(f"{target} exists and is no MegatronStrategy checkpoint. Choose another path.")
            shutil.rmtree(draft, ignore_errors=True)
            (draft / shards).mkdir(parents=True)
    common = sharded.save(draft / shards, chunks, updater, world)
    names = world.gather(sorted(os.listdir(draft / shards)) if world.is_first else [])[0]
    with world.together():
        sums = {name: _checksum(draft / shards / name) for name in _own_part(names)}
    sums = {name: crc for own in world.gather_on_first(sums) for name, crc in own.items()}
    with world.together():
        if world.is_first:
            extra = checkpoint[KEY] | {"shards": shards, "sums": sums, "optimizer": common}
            with (draft / _INDEX).open("wb") as file:
                torch.save({**checkpoint, KEY: extra}, file)
                file.flush()
                os.fsync(file.fileno())
            _publish(draft, target, shards)


def _own_part(names: Iterable[str]) -> list[str]:
    return sorted(names)[dist.get_rank() :: dist.get_world_size()]


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


def _publish(draft: Path, target: Path, shards: str) -> None:
    if target.is_symlink():  # save_last="link" points at a checkpoint that must stay as it is
        target.unlink()
    if not (target / _INDEX).exists():
        draft.replace(target)
        return
    (draft / shards).replace(target / shards)
    (draft / _INDEX).replace(target / _INDEX)
    draft.rmdir()
    for old in target.glob("shards-*"):
        if old.name != shards:
            shutil.rmtree(old)


def load(path: str | Path, weights_only: bool | None) -> tuple[dict[str, Any], Path]:
    """Lightning's checkpoint dict, and the directory of its shards."""
    index = _local(path) / _INDEX
    if not index.is_file():
        raise FileNotFoundError(f"{path} is no MegatronStrategy checkpoint: that is a directory with {_INDEX} in it.")
    try:
        with zipfile.ZipFile(index) as archive:  # torch writes sums, unless told not to, and never checks them
            if (member := archive.testzip()) and archive.getinfo(member).CRC:
                raise _damaged(index)
    except zipfile.BadZipFile as error:
        raise _damaged(index) from error
    with torch.serialization.safe_globals(_NUMPY):
        checkpoint = torch.load(index, map_location="cpu", weights_only=weights_only is not False)
    return upgraded(checkpoint, path), index.with_name(checkpoint[KEY]["shards"])


def check_shards(directory: Path, sums: dict[str, int], world: World) -> None:
    with world.together():
        for name in _own_part(sums):
            if not (directory / name).is_file() or _checksum(directory / name) != sums[name]:
                raise _damaged(directory / name)


def _damaged(path: Path) -> ResumeError:
    return ResumeError(f"{path} is missing or is not as it was saved. Copy it again, or use an earlier checkpoint.")
