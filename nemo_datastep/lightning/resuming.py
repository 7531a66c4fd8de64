"""What the strategies add to Lightning's checkpoint, so that the data resumes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.feed import merged
from nemo_datastep.feed.world import World
from nemo_datastep.lightning import internals
from nemo_datastep.lightning.loader import Progress

FORMAT_VERSION = 2
KEY = "nemo_datastep"

Checkpoint = dict[str, Any]


def check_weights(weights: Iterable[tuple[str, Tensor]], path: str | Path) -> None:
    for name, weight in weights:
        if not (weight.to_local() if isinstance(weight, DTensor) else weight).isfinite().all():
            raise RuntimeError(f"The weight '{name}' is not finite, so {path} is not saved.")


def gathered(progress: Progress | None, metrics: dict[str, Tensor], world: World) -> Checkpoint:
    """What goes under `KEY`. It is whole on rank 0."""
    own = progress.feed if progress and world.speaks_for_replica else None
    feeds = [feed for feed in world.gather_on_first(own) if feed is not None]
    return {
        "version": FORMAT_VERSION,
        "metrics": {name: value.cpu() for name, value in metrics.items() if isinstance(value, Tensor)},
        "data": progress and {**vars(progress), "feed": merged(feeds) if feeds else None},
    }


def upgraded(checkpoint: Checkpoint, path: str | Path) -> Checkpoint:
    extra = checkpoint.setdefault(KEY, {"version": FORMAT_VERSION, "metrics": {}, "data": None})
    if extra["version"] not in (1, FORMAT_VERSION):
        raise ResumeError(
            f"{path} has format version {extra['version']!r}, and this nemo_datastep reads versions up to "
            f"{FORMAT_VERSION}. Load it with the release that wrote it, or a later one."
        )
    if extra["version"] == 1:  # it has no sums or metrics, and a list of the DP ranks' states
        extra |= {"sums": {}, "metrics": {}}
        if data := extra["data"]:
            data["feed"] = merged(data["feed"]) if data["feed"] else None
    return checkpoint


def resume_progress(checkpoint: Checkpoint, dp_rank: int, resume_data: bool) -> Progress:
    """Where the data stands, with Lightning's loop counters in `checkpoint` set to match."""
    data = checkpoint[KEY]["data"] or {"epoch": checkpoint["epoch"], "feed": None}
    if (feed := data["feed"] if resume_data else None) and dp_rank:
        feed = feed | {"consumed": {}}  # the ranks' counts are added up
    progress = Progress(checkpoint["global_step"], data["epoch"], data["steps_in_epoch"] if feed else 0, feed)
    internals.set_counters(checkpoint, progress.step, progress.epoch, progress.steps_in_epoch)
    return progress
