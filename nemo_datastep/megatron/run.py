"""Process groups and seeds for a run, with or without Lightning."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from nemo_datastep.feed.randomness import agreed_seed, own_seed
from nemo_datastep.feed.world import World
from nemo_datastep.megatron import cpu, state
from nemo_datastep.megatron.chunks import running_rank, seeded_for_building
from nemo_datastep.running.processes import TIMEOUT, fit_topology
from nemo_datastep.topology import Rank

_runs = itertools.count()


@functools.cache
def _rendezvous() -> tuple[dist.Store, int]:
    """Once for the process: a second store on the same port would race with the first one's end."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    return store, rank


@contextmanager
def parallel_run(
    *, tp: int = 1, pp: int = 1, cp: int = 1, dp: int | None = None, vp: int = 1, ep: int = 1, cuda: bool | None = None
) -> Iterator[Rank]:
    """Set up megatron-core for a plain loop, under `torchrun` or in one process, and undo it afterwards.

    Without CUDA, or with `cuda=False`, the run uses gloo and the CPU stand-in. Yields this process's rank.
    """
    cuda = torch.cuda.is_available() if cuda is None else cuda
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    topology = fit_topology(world_size, tp, pp, cp, dp, vp, ep)
    with ExitStack() as stack:
        if cuda:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        else:
            stack.enter_context(cpu.stand_in())
        if not dist.is_initialized():
            store, rank = _rendezvous() if world_size > 1 else (dist.HashStore(), 0)
            store = dist.PrefixStore(f"parallel_run {next(_runs)}", store)  # or it finds the last run's addresses
            dist.init_process_group("nccl" if cuda else "gloo", None, TIMEOUT, world_size, rank, store)
            stack.callback(dist.destroy_process_group)
        state.create_groups(topology, TIMEOUT)
        stack.callback(state.destroy_groups)
        stack.enter_context(agreed_seed(World(running_rank(), TIMEOUT).gather(own_seed())[0]))
        with seeded_for_building():
            pass  # the GPU's generators keep their seeds, for a model that is built without ModelChunks
        yield running_rank()
