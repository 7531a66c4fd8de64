"""A feed as an ordinary iterable, for stock Lightning, Fabric and plain loops."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from nemo_datastep import live
from nemo_datastep.errors import DataExhausted
from nemo_datastep.feed.checks import compare_marks
from nemo_datastep.feed.feed import Feed, current
from nemo_datastep.feed.randomness import run_seed
from nemo_datastep.feed.source import Shard, State
from nemo_datastep.feed.world import World, on_every_rank

log = logging.getLogger("nemo_datastep")


class Resumable:
    """Iteration goes on where it stopped."""

    microbatches: int | None = None
    trained: Callable[[], State] | None = None  # set by whoever reads ahead of the training
    was_given_a_position = False  # by the user, and past the first step
    _feed: Feed | None = None
    _dropped_state: State | None = None
    _loaded_state: State | None = None  # the last one
    _is_provisional = False  # The feed was made before the ranks had joined, as if this process were the only one.

    def new_feed(self, shard: Shard) -> Feed:
        raise NotImplementedError

    @property
    def feed(self) -> Feed:
        if self._feed is None:
            rank = live.current_rank()
            self._feed = self.new_feed(Shard(rank.dp, rank.topology, run_seed()))
            self._is_provisional = not dist.is_initialized()
        return self._feed

    def __iter__(self) -> Iterator[Any]:
        host = live.lightning().reading(self, unless_inside=Feed)
        self._follow_the_rank()
        if host.dropped_state is not None and host.dropped_state is not self._dropped_state:
            self._go_to(state := host.dropped_state)
            self._dropped_state = state
        elif self.trained is not None:
            self._go_to(self.trained())
        feed = self.feed
        if feed.has_epochs and host.evaluates:
            feed.step = 0
            feed.begin_epoch(0)
        elif feed.has_epochs and feed.has_ended:
            feed.begin_epoch(None)
        world = World(live.current_rank()) if host.is_in_step else None
        read = functools.partial(self._read, feed, host.accumulates)
        while True:
            if self._is_provisional and dist.is_initialized():
                self._follow_the_rank()
            if feed is not self._feed:  # This iterator was begun for another rank.
                yield from self
                return
            self.trained = feed.state_dict().copy if host.is_one_ahead and not host.evaluates else None
            batches = read() if world is None else _read_in_step(read, feed, world, host.is_one_ahead)
            if not batches:
                if feed.has_epochs:
                    self.trained = None
                else:
                    feed.close()
                return
            yield from batches

    def steps(self) -> Iterator[list[Any]]:
        """The same batches, as a list for each optimizer step."""
        batches = []
        for batch in self:
            batches.append(batch)
            if not self.feed.in_step:
                yield batches
                batches = []
        if batches:
            yield batches

    def state_dict(self) -> State:
        """The position after the last batch that was trained on."""
        if self._feed is None and self._loaded_state is not None:
            return self._loaded_state
        return self.trained() if self.trained else self.feed.state_dict()

    def load_state_dict(self, state: State) -> None:
        """Go to a saved position. Nothing is built until the next read, and then only the current stage."""
        self._loaded_state = state
        self.was_given_a_position = bool(current(state)["step"])
        if self._feed is not None and not self._is_for_this_rank():
            self._drop_feed()
        # A stream's state is for one rank of many, so it cannot be judged before they have joined.
        if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            self._go_to(state)
        else:
            self._drop_feed()

    def go_back_to_trained(self) -> None:
        """For the strategy, as its run ends: what it read ahead has not been trained on."""
        self._go_to(self.state_dict())
        self._loaded_state, self._is_provisional, self.was_given_a_position = None, False, False

    def close(self) -> None:
        """Release workers and memory. Reading on opens them again."""
        if self._feed is not None:
            self._feed.close()

    def _go_to(self, state: State) -> None:
        self.feed.load_state_dict(state)
        self.trained = None

    def _is_for_this_rank(self) -> bool:
        rank, shard = live.current_rank(), self.feed.shard
        return (rank.dp, rank.topology) == (shard.rank, shard.topology)

    def _follow_the_rank(self) -> None:
        """Process groups may have come or changed since the feed was made. What was read before any was only a look."""
        is_joined = self._is_provisional and dist.is_initialized()
        if self._feed is not None and self._is_for_this_rank() and not is_joined:
            return
        state = self._loaded_state if self._feed is None or self._is_provisional else self.state_dict()
        self._drop_feed()
        if state is not None:
            self._go_to(state)

    def _drop_feed(self) -> None:
        self.close()
        self._feed = self.trained = None

    def _read(self, feed: Feed, accumulates: int) -> list[object]:
        if not feed.has_epochs and not feed.is_in_stage:
            log.info("%s", feed.announcement(feed.consumed))
        try:
            return [feed.read_one(self.microbatches or 1, accumulates)]
        except StopIteration:
            return []


def _read_in_step(read: Callable[[], list[object]], feed: Feed, world: World, is_one_ahead: bool) -> list[object]:
    """Under DDP, a rank that ended alone would leave the others waiting for its gradients."""
    batches, error, step, is_new = [], None, feed.step, not feed.is_in_stage
    try:
        batches = read()
    except Exception as raised:
        error = raised
    some_have, some_lack = world.agree(error, bool(batches), not batches)
    if some_have and some_lack:
        message = (
            f"{feed.describe(step)}: the data ends on some DP ranks and not on others, which stock DDP would wait "
            "for. Stop sooner with max_steps, use repeat=True or a number of batches that the ranks divide, or "
            "train with MegatronStrategy or FSDP2Strategy."
        )
        refusal = _Refusal(on_every_rank(DataExhausted(message)))
        return [refusal if is_one_ahead else refusal.to()]
    if is_new and batches:
        compare_marks(feed.marks, feed.describe(step), world)
    return batches


class _Refusal:
    """Stands for a batch that Lightning fetches early and may never need. It raises when it is moved."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def to(self, *_: object, **__: object) -> NoReturn:
        raise self._error
