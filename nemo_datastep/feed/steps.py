"""Group a feed's microbatches into optimizer steps, reading ahead without changing what is read."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from nemo_datastep.errors import DataExhausted
from nemo_datastep.feed.background import Background, NeedsMainThread
from nemo_datastep.feed.feeds import Feed
from nemo_datastep.feed.holding import detached
from nemo_datastep.feed.peers import Peers
from nemo_datastep.feed.randomness import HostState, OwnRandomness
from nemo_datastep.feed.staged import Announcement

_STEPS_AHEAD = 2
_WATCHED_STEPS = 2


@dataclass
class Step:
    """This rank's microbatches for one step; at the end of the data, fewer or none.

    An `error` waits here until the step is due, so that reading ahead does not change what is trained.
    """

    batches: list[Any] = field(default_factory=list)
    error: Exception | None = None
    state: dict[str, Any] | None = None
    announcement: Announcement | None = None
    order_marks: dict[Any, int] = field(default_factory=dict)
    exists: bool | None = None  # on any rank; None until the ranks have agreed
    is_checked: bool = False
    bad_value: str | None = None
    prepared: Any = None


class StepQueue:
    """The steps that have been read and not yet used. Index 0 is the one that is due."""

    def __init__(self, feed: Feed, microbatches: int, peers: Peers, *, prefetch: bool, reuse: bool) -> None:
        self.feed, self._microbatches, self._peers = feed, microbatches, peers
        self._prefetch, self._reuse = prefetch, reuse
        self._steps: deque[Step] = deque()
        self._unfinished: Step | None = None
        self._example: Step | None = None
        self._background = Background()
        self._quiet_steps = 0
        self._draws = OwnRandomness.draws
        self.waited_seconds = 0.0
        self.length = self._agreed_length()

    def _agreed_length(self) -> int | None:
        batches, error = None, None
        try:
            batches = self.feed.length()
        except Exception as raised:
            error = raised
        unknown, most = self._peers.agree(error, batches is None, batches or 0)
        return None if unknown else math.ceil(most / self._microbatches)

    def peek(self, index: int) -> Step:
        """The step at `index`, read if need be."""
        started = time.perf_counter()
        while len(self._steps) <= index:
            self._read()
        self.waited_seconds += time.perf_counter() - started
        return self._steps[index]

    def exists(self, index: int) -> bool:
        """Whether any rank has a batch or an error for that step. All ranks must ask together."""
        step = self.peek(index)
        if step.exists is None:
            any_batch, any_error = self._peers.largest(bool(step.batches), step.error is not None)
            step.exists = bool(any_batch or any_error)
            if any_batch and isinstance(step.error, DataExhausted):
                step.error = None  # a stage is dry only once all DP ranks are
        return step.exists

    def pop(self) -> Step:
        return self._steps.popleft()

    def clear(self) -> None:
        self._steps.clear()
        self._unfinished = None

    @contextmanager
    def reading_ahead(self, steps_left: float, prepare: Callable[[Step], None]) -> Iterator[None]:
        """While the body computes, read one more step and `prepare` the next in the background.

        The global random generators are shared by all threads. So the first steps are watched, and from
        the moment that the loader or the model draws from one, reading stays in the main thread.
        """

        def work() -> None:
            if len(self._steps) < min(_STEPS_AHEAD, steps_left) and all(s.batches for s in self._steps):
                self._read(in_background=True)
            if self._steps:
                prepare(self._steps[0])

        if not self._prefetch:
            yield
            return
        before = HostState()
        safe = self._quiet_steps >= _WATCHED_STEPS and OwnRandomness.draws == self._draws
        with self._background.running(work) if safe else nullcontext():
            yield
            computed = time.perf_counter()
        self.waited_seconds += time.perf_counter() - computed
        self._quiet_steps += 1
        self._prefetch = before.same_as(HostState()) and OwnRandomness.draws == self._draws

    def close(self) -> None:
        self._background.close()
        self.clear()
        self.feed.close()

    def _read(self, in_background: bool = False) -> None:
        if self._example is not None:
            self._steps.append(Step(self._example.batches))
            return
        step = self._unfinished = self._unfinished or Step()
        try:
            self._fill(step)
            step.state, step.order_marks = self.feed.finish_step(), self.feed.order_marks()
        except NeedsMainThread:
            raise
        except Exception as error:
            step.batches, step.error = [], error
            if in_background and hasattr(error, "add_note"):
                error.add_note("The loader ran in a background thread; MegatronStrategy(prefetch=False) has none.")
        if self._reuse and step.error is None:
            self._example, step.state = step, None
        self._unfinished = None
        self._steps.append(step)

    def _fill(self, step: Step) -> None:
        step.announcement = self.feed.enter_step() or step.announcement
        try:
            while len(step.batches) < self._microbatches:
                step.batches.append(detached(self.feed.take()))
        except StopIteration:
            pass
        except DataExhausted as dry:
            # A short step is still trained on; the step after it finds nothing.
            step.error = None if step.batches else dry
