"""Write a checkpoint beside the old one, sum it, and then switch.

The index is replaced in one step, after the shards that it names are complete. So a kill at any moment leaves the old
checkpoint or the new one, also when both have the same path.
"""

from __future__ import annotations

import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from nemo_datastep.checkpoints import files
from nemo_datastep.checkpoints.files import INDEX, KEY, Checkpoint
from nemo_datastep.feed.world import World, on_every_rank

# It writes the shards into an empty folder, on all ranks, and returns the checkpoint dict that goes into the index.
WriteShards = Callable[[Path], Checkpoint]

_BYTES_OF_A_SMALL_FILE = 2**12
_LIGHTNING_FILES = (files.LIGHTNING_INDEX, files.SHARDS_METADATA, "*.distcp")


def save(path: str | Path, weights: Iterable[tuple[str, Tensor]], write_shards: WriteShards, world: World) -> None:
    """All ranks must call. If it fails, it raises on all of them, and what was at `path` stays as it was."""
    own_names = files.local_path(path), files.SHARDS_PREFIX + uuid.uuid4().hex[:8]
    target, shards_name = world.gather(own_names)[0]
    draft = _hidden_beside(target, "saving")
    with world.together():
        _check_finite(weights, target)
        if world.is_first:
            _check_replaceable(target)
            shutil.rmtree(draft, ignore_errors=True)
            (draft / shards_name).mkdir(parents=True)
    try:
        checkpoint = _write_shards(write_shards, draft / shards_name, target, world)
        sums = _sums_of(draft / shards_name, world)
        with world.together():
            if world.is_first:
                ours = checkpoint[KEY] | {"version": files.FORMAT_VERSION, "saved_at": time.time()}
                ours |= {"shards": shards_name, "sums": sums}
                _write_index(checkpoint | {KEY: ours}, draft / INDEX)
                _switch(draft, target, shards_name)
    finally:
        if world.is_first:  # After a failure the draft may be what fills the disk.
            shutil.rmtree(draft, ignore_errors=True)


def remove(path: str | Path) -> None:
    """The name goes first, so that a kill leaves no half of a checkpoint for a resume to find."""
    target = files.local_path(path)
    if target.is_symlink() or target.is_file():
        target.unlink()
    elif target.is_dir():
        hidden = _hidden_beside(target, "removing")
        shutil.rmtree(hidden, ignore_errors=True)
        target.replace(hidden)
        shutil.rmtree(hidden)


def point_link(link: Path, target: Path) -> None:
    """Make the symbolic link lead to `target`, with no moment at which it leads nowhere."""
    hidden = _hidden_beside(link, "linking")
    hidden.unlink(missing_ok=True)
    hidden.symlink_to(os.path.relpath(target, link.parent))
    hidden.replace(link)


def _hidden_beside(target: Path, purpose: str) -> Path:
    # The target's own name is left out, or Lightning would take this for SLURM's newest checkpoint.
    return target.with_name(f".{purpose}-{zlib.crc32(os.fsencode(target.name)):08x}")


def _check_finite(weights: Iterable[tuple[str, Tensor]], target: Path) -> None:
    for name, weight in weights:
        own_part = weight.to_local() if isinstance(weight, DTensor) else weight
        if not own_part.isfinite().all():
            raise RuntimeError(f"The weight '{name}' is not finite, so {target} is not saved.")


def _check_replaceable(target: Path) -> None:
    if not target.exists() or files.index_in(target) is not None:
        return
    if target.is_file() or set(target.iterdir()) - set(_checkpoint_parts(target)):
        raise FileExistsError(f"{target} exists and is no checkpoint directory. Choose another path.")


def _checkpoint_parts(folder: Path) -> list[Path]:
    """All that a save may have put there, but for the index. Any other file is the user's, and stays."""
    patterns = (*_LIGHTNING_FILES, f"{files.SHARDS_PREFIX}*")
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _write_shards(write_shards: WriteShards, folder: Path, target: Path, world: World) -> Checkpoint:
    with world.together():
        if world.is_first:
            # Try the disk. megatron-core begins with a small file on this rank alone, and if that failed, the other
            # ranks would wait for it.
            folder.with_name(INDEX).write_bytes(bytes(_BYTES_OF_A_SMALL_FILE))
    try:
        return write_shards(folder)
    except CheckpointException as failed:  # It is raised on all ranks, and `except Exception` does not catch it.
        reasons = [_reason(rank, cause) for rank, (cause, _) in sorted(failed.failures.items())]
        reasons = world.gather(reasons)[0]  # megatron-core tells them to the first rank alone.
        message = f"{target} is not saved, and earlier checkpoints are as they were. {reasons[0]}"
        raise on_every_rank(OSError(message)) from failed


def _reason(rank: int, error: BaseException) -> str:
    # torch.save hides an error of the disk behind one about its position in the file.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"Rank {rank} could not write its shards: {cause}"


def _sums_of(folder: Path, world: World) -> dict[str, int]:
    """Whole on the first rank. Its listing counts, since a shared file system may show the others an older one."""
    names = world.gather(os.listdir(folder) if world.is_first else [])[0]
    own_sums = {}
    with world.together():
        own_sums = {name: files.checksum(folder / name) for name in files.own_part(names)}
    return {name: crc for sums in world.gather_on_first(own_sums) for name, crc in sums.items()}


def _write_index(checkpoint: Checkpoint, path: Path) -> None:
    for place, value in tree_flatten_with_path(checkpoint)[0]:
        if isinstance(value, DTensor) and value.to_local().shape != value.shape:
            raise ValueError(
                f"checkpoint{keystr(place)} is a sharded tensor outside the module and its optimizer, so only the "
                "first rank's part would be saved. Make it a buffer of the module, or save its full_tensor()."
            )
    with path.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())


def _switch(draft: Path, target: Path, shards_name: str) -> None:
    if target.is_symlink():  # With save_last="link" it leads to another checkpoint, which must stay as it is.
        target.unlink()
    if not target.exists():
        draft.replace(target)
        return
    (draft / shards_name).replace(target / shards_name)
    (draft / INDEX).replace(target / INDEX)
    for old in _checkpoint_parts(target):
        if old.is_file():
            old.unlink()
        elif old.name != shards_name:
            shutil.rmtree(old)
