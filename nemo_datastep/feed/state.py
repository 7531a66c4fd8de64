"""The envelope around saved positions: its version, and whom it is for."""

from __future__ import annotations

import dataclasses
import sys
from traceback import walk_stack
from typing import Any

import torch.distributed as dist

from nemo_datastep import live
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.dealing import Shard
from nemo_datastep.feed.randomness import run_seed

STATE_VERSION = 1
START_ANEW = "To begin the data anew, pass MegatronStrategy(resume_data=False)."


def live_shard() -> Shard:
    """This process's DP rank: megatron-core's where it is set up, else its rank in the world."""
    rank = live.current_rank()
    if rank.topology.world_size == 1 and dist.is_available() and dist.is_initialized():
        return Shard(dist.get_rank(), dist.get_world_size(), run_seed())
    return Shard(rank.dp, rank.topology.dp, run_seed())


def reader_is_one_ahead() -> bool:
    """Whether this first read is stock Lightning's prefetch, after which it always holds one untrained batch."""
    iterating = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == "__iter__")
    return any(type(frame.f_locals.get("self")).__name__ == "_PrefetchDataFetcher" for frame in iterating)


def seal(kind: str, shard: Shard, **content: Any) -> dict[str, Any]:
    return {"version": STATE_VERSION, "kind": kind, "dp": [shard.rank, shard.size], "seed": shard.seed, **content}


def unseal(state: dict[str, Any], kind: str, shard: Shard) -> Shard:
    """Check that the state is for this reader. Returns the shard with the seed that the state was made under."""
    version = state.get("version") if isinstance(state, dict) else None
    if version != STATE_VERSION:
        raise ResumeError(
            f"The loader state has version {version!r}, and this nemo_datastep reads version {STATE_VERSION}. "
            "Load it with the release that wrote it, or a later one."
        )
    if state["kind"] != kind:
        raise ResumeError(f"The state was saved by a {state['kind']}, and this is a {kind}. {START_ANEW}")
    rank, size = state["dp"]
    if size != shard.size:
        raise ResumeError(
            f"The data was saved at dp={size} and this run has dp={shard.size}. Positions are kept for each "
            f"DP rank, so resume at dp={size}; tp, pp and cp may change. {START_ANEW}"
        )
    if rank != shard.rank:
        raise ResumeError(f"This is DP rank {shard.rank}, and the state is rank {rank}'s. Save one for each rank.")
    return dataclasses.replace(shard, seed=state["seed"])
