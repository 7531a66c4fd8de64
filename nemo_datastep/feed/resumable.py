"""A feed as an ordinary iterable, for stock Lightning, Fabric and plain loops."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nemo_datastep import live
from nemo_datastep.errors import DataExhausted
from nemo_datastep.feed.checks import compare_marks
from nemo_datastep.feed.feed import Feed
from nemo_datastep.feed.randomness import run_seed
from nemo_datastep.feed.source import Shard, State
from nemo_datastep.feed.world import World, on_every_rank

log = logging.getLogger("nemo_datastep")


class Resumable:
    """Iteration goes on where it stopped."""

    microbatches: int | None = None
    trained: Callable[[], State] | None = None  # set by whoever reads ahead of the training
    _feed: Feed | None = None
    _dropped_state: State | None = None

    def new_feed(self, shard: Shard) -> Feed:
        raise NotImplementedError

    @property
    def feed(self) -> Feed:
        if self._feed is None:
            rank = live.current_rank()
            self._feed = self.new_feed(Shard(rank.dp, rank.topology, run_seed()))
        return self._feed

    def __iter__(self) -> Iterator[Any]:
        host = live.lightning().reading(self, unless_inside=Feed)
        if host.dropped_state is not None and host.dropped_state is not self._dropped_state:
            self.load_state_dict(state := host.dropped_state)
            self._dropped_state = state
        elif self.trained is not None:
            self.load_state_dict(self.trained())
        feed = self.feed
        if feed.has_epochs and host.evaluates:
            feed.step = 0
            feed.begin_epoch(0)
        elif feed.has_epochs and feed.has_ended:
            feed.begin_epoch(None)
        world = World(live.current_rank()) if host.is_in_step else None
        read = functools.partial(self._read, feed, host.accumulates)
        while True:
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
        return self.trained() if self.trained else self.feed.state_dict()

    def load_state_dict(self, state: State) -> None:
        """Go to a saved position. Nothing is built until the next read, and then only the current stage."""
        self.feed.load_state_dict(state)
        self.trained = None

    def close(self) -> None:
        """Release workers and memory. Reading on opens them again."""
        self.feed.close()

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
            "train with MegatronStrategy."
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
