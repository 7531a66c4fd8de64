"""A checkpoint is a directory: `trainer.pt`, and the megatron-core checkpoint that it names.

`trainer.pt` is replaced in one step, after the shards that it names are complete. So a kill at any
moment leaves the old checkpoint or the new one, also when both have the same path.
"""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.peers import Peers
from nemo_datastep.lightning.loader import Progress
from nemo_datastep.lightning.options import refuse
from nemo_datastep.megatron import sharded
from nemo_datastep.topology import Rank

FORMAT_VERSION = 1
KEY = "nemo_datastep"
_INDEX = "trainer.pt"
# What pickles of NumPy's numbers and arrays name. Datasets' states often hold some.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.int64().__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in np.typecodes["All"]}


def _local(path: Any) -> Path:
    if "://" in str(path):
        raise refuse(f"the checkpoint path {path}", "use a directory that all ranks share")
    return Path(path)


def save(
    path: Any,
    checkpoint: dict[str, Any],
    chunks: list[Any],
    optimizer: Any,
    progress: Progress | None,
    rank: Rank,
    peers: Peers,
) -> None:
    """Write Lightning's `checkpoint` with the shards and every DP rank's data position. All ranks must call."""
    first = rank == rank.topology.rank(device=rank.device)
    target, shards = peers.gather((_local(path), f"shards-{uuid.uuid4().hex[:8]}"))[0]
    draft = target.with_name(f".{target.name}.saving")

    def on_first_rank(work: Any) -> None:
        error = None
        try:
            if first:
                work()
        except Exception as raised:
            error = raised
        peers.agree(error)

    def begin() -> None:
        if target.exists() and not (target / _INDEX).is_file() and (target.is_file() or any(target.iterdir())):
            raise FileExistsError(f"{target} exists and is no MegatronStrategy checkpoint. Choose another path.")
        shutil.rmtree(draft, ignore_errors=True)
        (draft / shards).mkdir(parents=True)

    on_first_rank(begin)
    common = sharded.save(draft / shards, chunks, optimizer)
    own_feed = progress.feed if progress and rank.tp == rank.cp == rank.pp == 0 else None
    everyone = peers.gather_on_first((common, own_feed))

    def finish() -> None:
        data = progress and {**vars(progress), "feed": [feed for _, feed in everyone if feed is not None]}
        extra = {
            "version": FORMAT_VERSION,
            "shards": shards,
            "optimizer": _merged([c for c, _ in everyone]),
            "data": data,
        }
        with (draft / _INDEX).open("wb") as file:
            torch.save({**checkpoint, KEY: extra}, file)
            file.flush()
            os.fsync(file.fileno())
        _publish(draft, target, shards)

    on_first_rank(finish)


def _merged(commons: list[Any]) -> Any:
    """A parameter group may be empty on some ranks, which then know nothing of its state."""
    if commons[0] is None:
        return None
    by_group = zip(*(common["groups"] for common in commons), strict=True)
    return {"groups": [max(views, key=lambda view: len(view["tensors"]) + len(view["scalars"])) for views in by_group]}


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


def load(path: Any, weights_only: bool | None) -> tuple[dict[str, Any], Path]:
    """Lightning's checkpoint dict, and the directory of its shards."""
    index = _local(path) / _INDEX
    if not index.is_file():
        raise FileNotFoundError(f"{path} is no MegatronStrategy checkpoint: that is a directory with {_INDEX} in it.")
    with torch.serialization.safe_globals(_NUMPY):
        checkpoint = torch.load(index, map_location="cpu", weights_only=weights_only is not False)
    if (version := checkpoint[KEY]["version"]) != FORMAT_VERSION:
        raise ResumeError(
            f"{path} has format version {version!r}, and this nemo_datastep reads version {FORMAT_VERSION}. "
            "Load it with the release that wrote it, or a later one."
        )
    return checkpoint, index.with_name(checkpoint[KEY]["shards"])


def resume_progress(checkpoint: dict[str, Any], dp_rank: int, resume_data: bool) -> Progress:
    """Where this DP rank's data stands, with Lightning's loop counters in `checkpoint` set to match.

    Those counters depend on the hook that saved them: a run that max_steps stopped in mid-epoch, for
    one, records that epoch as finished. The data's own position is exact.
    """
    data = checkpoint[KEY]["data"] or {"epoch": checkpoint["epoch"], "steps_in_epoch": 0, "feed": []}
    # At another DP size any rank's state will do: it makes the feed refuse, with both sizes.
    feed = data["feed"][dp_rank % len(data["feed"])] if data["feed"] and resume_data else None
    progress = Progress(checkpoint["global_step"], data["epoch"], data["steps_in_epoch"] if feed else 0, feed)

    def counts(number: int, begun: int = 0) -> dict[str, int]:
        return {"ready": number + begun, "started": number + begun, "processed": number, "completed": number}

    def batches(total: int, current: int) -> dict[str, Any]:
        return {"total": counts(total), "current": counts(current), "is_last_batch": False}

    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = dict.fromkeys(("total", "current"), counts(progress.epoch, bool(progress.steps_in_epoch)))
    loop["epoch_loop.batch_progress"] = batches(progress.step, progress.steps_in_epoch)
    loop["epoch_loop.val_loop.batch_progress"] = batches(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = progress.step
    return progress
