"""The loader that Lightning sees: one item for each optimizer step, so that all its counters count steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl

from nemo_datastep.errors import DataExhausted
from nemo_datastep.feed.feeds import EpochFeed
from nemo_datastep.feed.peers import on_every_rank
from nemo_datastep.feed.steps import Step, StepQueue


@dataclass(frozen=True)
class Progress:
    """How far training has come: `step` steps in all, `steps_in_epoch` of them in `epoch`."""

    step: int
    epoch: int
    steps_in_epoch: int = 0
    feed: dict[str, Any] | None = None


class Ticket:
    """Stands for a step in Lightning's hands. Lightning fetches early; the step is taken only when due."""

    def __init__(self, loader: StepLoader) -> None:
        self.loader = loader


class StepLoader:
    """Wraps one of the user's loaders, which stays at `loader`. Only the training one has `progress`."""

    def __init__(self, loader: Any, queue: StepQueue, trainer: pl.Trainer, progress: Progress | None) -> None:
        self.loader, self.queue, self.progress, self._trainer = loader, queue, progress, trainer
        self.steps_used = 0
        self.unchecked_from = 0  # `steps_used` at the last start of a stage
        self._epoch = progress.epoch if progress and progress.steps_in_epoch else None
        self._in_epoch = progress.steps_in_epoch if progress else 0
        if queue.length == 0:
            raise self._empty()

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def batch_size(self) -> Any:
        return self.loader.batch_size

    @property
    def step_number(self) -> int:
        return self.progress.step if self.progress else self._in_epoch

    def __len__(self) -> int:
        if self.queue.length is None:
            raise TypeError("The loader's length is not known.")
        return self.queue.length

    def __iter__(self) -> Iterator[Ticket]:
        self._begin()
        number = self._in_epoch
        while number < self._limit():
            ahead = number - self._in_epoch
            if not (self.queue.feed.surely_goes_on(self.step_number + ahead) or self.queue.exists(ahead)):
                if number == 0 and (self._has_epochs or not self.step_number):
                    raise self._empty()
                if number == self._in_epoch:
                    self._stop_training()
                return
            yield Ticket(self)
            number += 1

    def due(self) -> Step:
        """The step whose turn it is. Raises `StopIteration` if the data turns out to have ended."""
        if not self.queue.exists(0):
            self._stop_training()
            raise StopIteration
        return self.queue.peek(0)

    @contextmanager
    def use(self, prepare: Callable[[Step], None]) -> Iterator[None]:
        """Read ahead while the body runs the due step, which counts as done only if the body succeeds."""
        step = self.queue.pop()
        # What is read past the limit of an epoch would be lost when the next one begins.
        steps_left = self._limit() - self._in_epoch - 1 if self._has_epochs else math.inf
        with self.queue.reading_ahead(steps_left, prepare):
            yield
        self._in_epoch += 1
        self.steps_used += 1
        if self.progress is not None and self._epoch is not None:
            feed = step.state or self.progress.feed
            self.progress = Progress(self.progress.step + 1, self._epoch, self._in_epoch, feed)
            if self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
                self.progress = dataclasses.replace(self.progress, epoch=self._epoch + 1, steps_in_epoch=0)
            if step.state is not None:
                self.queue.feed.trained(step.state)

    # Lightning takes these two as the sign of a loader that resumes. The strategy saves `progress`
    # itself, since Lightning would keep rank 0's alone.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @property
    def _has_epochs(self) -> bool:
        return isinstance(self.queue.feed, EpochFeed)

    def _begin(self) -> None:
        # Lightning may ask for an iterator twice in an epoch, and before it has restored its counters.
        epoch = max(self._trainer.current_epoch, self.progress.epoch) if self.progress else 0
        if self.progress is not None and epoch == self._epoch:
            return
        self._epoch, self._in_epoch = epoch, 0
        if isinstance(self.queue.feed, EpochFeed):
            self.queue.clear()
            self.queue.feed.begin_epoch(epoch)

    def _limit(self) -> float:
        length = math.inf if self.queue.length is None else self.queue.length
        limit = self._trainer.limit_train_batches if self.progress else 1.0
        if isinstance(limit, int):
            return min(length, limit)
        return length if length == math.inf else int(length * limit)

    def _stop_training(self) -> None:
        """Stages have no next epoch, so their end is the end of the run."""
        if self._has_epochs:
            return
        if not self._trainer.fit_loop._can_stop_early:
            message = f"The last stage ended at step {self.step_number}, before min_steps or min_epochs."
            raise on_every_rank(DataExhausted(message))
        self._trainer.should_stop = True

    def _empty(self) -> Exception:
        return on_every_rank(
            DataExhausted(
                f"The {'training' if self.progress else 'evaluation'} loader gave no batch on any rank. Check that "
                "the dataset is not empty, that drop_last leaves a batch, and that it is no used-up generator."
            )
        )
