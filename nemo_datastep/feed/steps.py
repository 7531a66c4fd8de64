"""Read a feed step by step, ahead of the training and without changing what is read."""

from __future__ import annotations

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError, DataExhausted
from nemo_datastep.feed.draws import BeforeDraws, Place, before_python_draws, drawing_functions
from nemo_datastep.feed.feed import Feed
from nemo_datastep.feed.randomness import HostState, OwnRandomness, drawing_only_after
from nemo_datastep.feed.source import NeedsMainThread, PackedStep, State, Turn, this_thread
from nemo_datastep.step import tree

_STEPS_AHEAD = 2
_WATCHED_STEPS = 2


@dataclass(frozen=True, eq=False)
class TrainStep:
    """This rank's raw microbatches for one step; at the end of the data, fewer or none.

    position: the feed's state after them.
    error: what reading raised. It waits until the step is due, so that reading ahead changes nothing.
    ran_dry: an error only if no other rank has a batch either.
    repeats: a source began again within the step, so ranks may hold the same samples by right.
    """

    number: int
    batches: tuple[object, ...] = ()
    position: State | None = None
    error: Exception | None = None
    ran_dry: DataExhausted | None = None
    is_skipped: bool = False
    repeats: bool = False
    packed: PackedStep | None = None

    @property
    def is_end(self) -> bool:
        return not self.batches and self.error is None and self.ran_dry is None


@dataclass(frozen=True)
class Ramp:
    """A size of each step, such as its microbatches on a DP rank: a number, or a function of the step."""

    given: int | Callable[[int], int]
    name: str = "microbatches"

    def at(self, step: int) -> int:
        count = self.given(step) if callable(self.given) else self.given
        if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
            where = f" at step {step}" if callable(self.given) else ""
            raise ValueError(f"{self.name} must be a whole number of 1 or more, not {count!r}{where}.")
        return int(count)

    def steps_for(self, microbatches: int, first_step: int) -> int:
        if not callable(self.given):
            return -(-microbatches // self.given)
        step = first_step
        while microbatches > 0:
            microbatches, step = microbatches - self.at(step), step + 1
        return step - first_step


class StepReader:
    """`waiting` are the steps that have been read and not yet used. The first is the one that is due."""

    def __init__(self, feed: Feed, ramp: Ramp, skipped: Container[int], prefetch: bool, reuse: bool) -> None:
        self.feed, self.ramp, self._skipped = feed, ramp, skipped
        self._prefetch, self.reuses = prefetch, reuse
        self.waiting: deque[TrainStep] = deque()
        self.waited_seconds = 0.0
        self._example: tuple[object, ...] = ()
        self._thread: ThreadPoolExecutor | None = None  # one for all steps: a loader's objects may be bound to it
        self._drawing_functions: list[Place] = []
        self._quiet_steps, self._draws = 0, OwnRandomness.draws

    def peek(self, index: int) -> TrainStep:
        started = time.perf_counter()
        # Comparing the generator's states would miss a loader that draws inside fork_rng.
        is_watched = self._prefetch and self._quiet_steps < _WATCHED_STEPS
        while len(self.waiting) <= index:
            with BeforeDraws(self._stop_reading_ahead) if is_watched else nullcontext():
                self.waiting.append(self._read())
        self.waited_seconds += time.perf_counter() - started
        return self.waiting[index]

    @contextmanager
    def reading_ahead(self, steps_left: float, prepare: Callable[[TrainStep], None] | None) -> Iterator[None]:
        """While the body computes, read one more step and `prepare` the next in the background.

        The global random generators are shared by all threads. So the first steps are watched, and from
        the moment that the loader or the model draws from one, reading stays in the main thread. In the step of that
        first draw, the two take turns.
        """
        if not self._prefetch:
            yield
            return
        before = HostState()
        is_quiet = self._quiet_steps >= _WATCHED_STEPS and OwnRandomness.draws == self._draws
        with self._working_ahead(steps_left, prepare) if is_quiet else nullcontext():
            yield
        self._quiet_steps += 1
        self._prefetch = before.same_as(HostState()) and OwnRandomness.draws == self._draws

    @contextmanager
    def _working_ahead(self, steps_left: float, prepare: Callable[[TrainStep], None] | None) -> Iterator[None]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, thread_name_prefix="nemo_datastep.prefetch")
            self._drawing_functions = drawing_functions()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        model_is_idle = threading.Event()
        work = self._thread.submit(self._work_ahead, steps_left, prepare, gpu, model_is_idle)

        def wait_for_the_thread() -> None:
            began = time.perf_counter()
            model_is_idle.set()
            work.result()
            self.waited_seconds += time.perf_counter() - began

        try:
            with before_python_draws(self._drawing_functions, wait_for_the_thread):
                yield
        finally:
            model_is_idle.set()
        wait_for_the_thread()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
        self._thread = None
        self.waiting.clear()
        self.feed.close()

    def _stop_reading_ahead(self) -> None:
        self._prefetch = False

    def _work_ahead(
        self,
        steps_left: float,
        prepare: Callable[[TrainStep], None] | None,
        gpu: int | None,
        model_is_idle: threading.Event,
    ) -> None:
        if gpu is not None and torch.cuda.is_available():
            torch.cuda.set_device(gpu)  # a new thread starts on GPU 0
        this_thread.reads_ahead = True
        if len(self.waiting) < min(_STEPS_AHEAD, steps_left) and all(step.batches for step in self.waiting):
            with suppress(NeedsMainThread), drawing_only_after(model_is_idle):
                self.waiting.append(self._read())
        if self.waiting and prepare is not None:
            prepare(self.waiting[0])

    def _read(self) -> TrainStep:
        feed, number, ran_dry = self.feed, self.feed.step, None
        is_skipped, batches = number in self._skipped, self._example
        try:
            try:
                batches = batches or tuple(feed.read(self.ramp.at(number), detached, Turn(0, 1, is_skipped)))
            except StopIteration:
                pass
            except DataExhausted as lack:
                if not feed.has_ended:  # the loader's own
                    raise
                ran_dry = lack
            feed.finish_step()
            position = None if self.reuses else feed.state_dict()
        except NeedsMainThread:
            raise
        except Exception as error:
            if getattr(this_thread, "reads_ahead", False) and hasattr(error, "add_note"):
                error.add_note("The loader ran in a background thread; a strategy with prefetch=False has none.")
            return TrainStep(number, error=error)
        self._example = batches if self.reuses and not is_skipped else self._example
        return TrainStep(number, batches, position, None, ran_dry, is_skipped, feed.repeated_at == number, feed.packed)


def detached(batch: object) -> object:
    """A copy that stays as it is, should the loader refill the same dict or buffer for its next batch."""
    try:
        values = tree.leaves(batch, as_tensors=False, objects=False)
        return tree.rebuild(batch, {path: _copied(value) for path, value in values.items()})
    except BatchError:  # a container that cannot be rebuilt is the data step's to take or refuse
        return batch


def _copied(value: object) -> object:
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        if 0 in value.stride():  # an expanded tensor would grow
            compact = value[tuple(slice(None if stride else 1) for stride in value.stride())]
            return compact.clone().expand_as(value)
        return torch.empty_like(value, pin_memory=True).copy_(value) if value.is_pinned() else value.clone()
    return copy.copy(value) if isinstance(value, (list, np.ndarray)) else value
