"""Run the data step on all of a step's microbatches before the schedule, where a failure can still be shared."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.step import tree
from nemo_datastep.step.data_step import PROFILER_RANGE, is_pure, unwrap
from nemo_datastep.step.description import Description, describe
from nemo_datastep.step.share import carry_users
from nemo_datastep.topology import Rank

DataStepFn = Callable[[Iterator[Any]], Any]


@dataclass(frozen=True)
class Microbatch:
    """A rank's tensors. The scope holds the batch's meaning and layout."""

    batch: Any
    scope: live.Scope
    index: int


Forward = Callable[[nn.Module, Microbatch], object]


@dataclass
class Prepared:
    """Each chunk's microbatches, or the error that making them raised."""

    by_chunk: list[list[Microbatch]] = field(default_factory=list)
    error: Exception | None = None
    copied: Any = None  # a CUDA event, if the copies were made on a side stream

    @property
    def scopes(self) -> list[live.Scope]:
        return [microbatch.scope for chunk in self.by_chunk for microbatch in chunk]

    def wait(self) -> None:
        """Make the current stream wait for the copies. The host does not."""
        if self.copied is None:
            return
        stream = torch.cuda.current_stream()
        stream.wait_event(self.copied)
        for microbatch in (one for chunk in self.by_chunk for one in chunk):
            for value in tree.leaves(microbatch.batch).values():
                if isinstance(value, Tensor) and value.is_cuda:
                    # Or its memory could go to the next copy while still in use.
                    (value.values() if value.is_nested else value).record_stream(stream)


def prepare(
    data_step: DataStepFn,
    items: Sequence[Sequence[Any]],
    ranks: Sequence[Rank],
    *,
    seed: int | None = None,
    stream: Any = None,
) -> Prepared:
    """`items[c]` are the loader's items for the chunk at `ranks[c]`.

    With `seed`, a user's step draws the same random numbers for a microbatch on every chunk and peer.
    """
    prepared, pure = Prepared(), is_pure(data_step)
    try:
        with torch.cuda.stream(stream) if stream is not None else nullcontext():
            for rank, chunk_items in zip(ranks, items, strict=True):
                prepared.by_chunk.append([])
                for index, item in enumerate(chunk_items):
                    with live.inside(live.Scope(rank, carried=[])) as scope:
                        batch = data_step(iter([item])) if pure else _call_users(data_step, item, seed, index)
                    prepared.by_chunk[-1].append(Microbatch(batch, scope, index))
            prepared.copied = stream and stream.record_event()
    except Exception as error:
        prepared.error = error
    return prepared


def _call_users(data_step: DataStepFn, item: object, seed: int | None, index: int) -> Any:
    randomness = nullcontext() if seed is None else OwnRandomness(mix(seed, index), watched=False)
    raw = _described(unwrap(item))  # first, since the step may change it
    try:
        with randomness, torch.profiler.record_function(PROFILER_RANGE):
            batch = data_step(iter([item]))
    except StopIteration as stop:
        raise BatchError(
            "The data step asked for a second batch. It is called once for each microbatch, so it may "
            "call next() once; combine batches in the loader."
        ) from stop
    with suppress(BatchError):  # a batch that cannot be described may still suit the user's own model
        carry_users(batch, *raw)
    return batch


def _described(raw: object) -> tuple[Description | None, Tensor | None]:
    """The main text of a raw batch and, if there is an objection to its labels, a copy of them."""
    with suppress(BatchError):
        values = tree.leaves(raw)
        for description in describe(values, {}, "auto")[:1]:
            labels = description.keys.pick(values).labels if description.targets.objection else None
            return description, None if labels is None or labels.is_nested else labels.clone()
    return None, None
