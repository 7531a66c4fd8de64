"""Process groups and seeds for a run, with or without Lightning."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.randomness import agreed_seed, mix, own_seed, run_seed
from nemo_datastep.feed.world import World
from nemo_datastep.megatron import cpu, state
from nemo_datastep.megatron.chunks import running_rank, seeded_for_building
from nemo_datastep.topology import Rank, Topology

TIMEOUT = timedelta(minutes=30)
_runs = itertools.count()


def fit_topology(world_size: int, tp: int, pp: int, cp: int, dp: int | None, vp: int) -> Topology:
    """The layout on `world_size` processes. Without `dp`, data parallelism takes what is left."""
    topology = Topology(tp, pp, cp, 1 if dp is None else dp, vp)
    need = topology.world_size
    if world_size % need or (dp is not None and world_size != need):
        sizes = f"tp={tp} x pp={pp} x cp={cp}" + ("" if dp is None else f" x dp={dp}")
        raise LayoutError(
            f"{sizes} needs {'a multiple of ' if dp is None else ''}{need} processes, and this run has "
            f"{world_size}. Change the layout, or the number of devices or nodes."
        )
    return Topology(tp, pp, cp, world_size // (tp * pp * cp), vp)


@contextmanager
def joined(topology: Topology, timeout: timedelta) -> Iterator[World]:
    """Make megatron-core's groups, and take rank 0's seed as the run's."""
    state.create_groups(topology, timeout)
    world = World(running_rank(), timeout)
    with agreed_seed(world.gather(own_seed())[0]):
        yield world


def seed_for_step(rank: Rank, step: int) -> None:
    """Dropout as a function of the step, so that a resumed run needs no saved generator."""
    model_parallel_cuda_manual_seed(mix(run_seed(), "step", step, rank.pp, rank.cp, rank.dp) >> 1)


@functools.cache
def _rendezvous() -> tuple[dist.Store, int]:
    """Once for the process: a second store on the same port would race with the first one's end."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    return store, rank


@contextmanager
def parallel_run(
    *, tp: int = 1, pp: int = 1, cp: int = 1, dp: int | None = None, vp: int = 1, cuda: bool | None = None
) -> Iterator[Rank]:
    """Set up megatron-core for a plain loop, under `torchrun` or in one process, and undo it afterwards.

    Without CUDA, or with `cuda=False`, the run uses gloo and the CPU stand-in. Yields this process's rank.
    """
    cuda = torch.cuda.is_available() if cuda is None else cuda
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    topology = fit_topology(world_size, tp, pp, cp, dp, vp)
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
        stack.enter_context(joined(topology, TIMEOUT))
        stack.callback(state.destroy_groups)
        with seeded_for_building():
            pass  # the GPU's generators keep their seeds, for a model that is built without ModelChunks
        yield running_rank()
