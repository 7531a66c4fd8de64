"""Run a hand-written data step as any rank, on the CPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_datastep import live
from nemo_datastep.megatron import cpu, state
from nemo_datastep.topology import Rank


@contextmanager
def as_rank(rank: Rank) -> Iterator[Rank]:
    """Inside, megatron-core's `parallel_state` and our own steps answer as `rank`, and `.cuda()` stays put.

    There are no other ranks, so code that runs a collective cannot be tested this way.
    """
    rank = dataclasses.replace(rank, device="cpu")
    with state.pretending(rank), cpu.stand_in(), live.inside(live.Scope(rank)):
        yield rank
