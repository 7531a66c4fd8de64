"""The loader that Lightning sees: one item for each optimizer step, so that all its counters count steps."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import lightning.pytorch as pl

from nemo_datastep.errors import DataExhausted, ResumeError
from nemo_datastep.feed.building import MakesSource, cannot_restart, leaves_of
from nemo_datastep.feed.feed import Feed, Stage, total
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.resumable import Resumable
from nemo_datastep.feed.source import Length, Shard, State
from nemo_datastep.feed.staged import StagedLoader
from nemo_datastep.feed.steps import Ramp, StepReader, TrainStep
from nemo_datastep.feed.world import World, on_every_rank
from nemo_datastep.lightning.internals import counters, loops

log = logging.getLogger("nemo_datastep")


@dataclass(frozen=True)
class Progress:
    """How far training has come: `step` steps in all, `steps_in_epoch` of them in `epoch`."""

    step: int
    epoch: int
    steps_in_epoch: int = 0
    feed: State | None = None


class StepLoader:
    """Wraps one of the user's loaders, which stays at `loader`. Its items are itself: a step is taken when due."""

    def __init__(self, loader: Loader, reader: StepReader, world: World, trainer: pl.Trainer) -> None:
        self.loader, self.reader, self.feed, self._world, self._trainer = loader, reader, reader.feed, world, trainer
        self.steps_in_epoch = self.steps_compared = 0
        self._length: Length | None = None  # in microbatches
        self._steps: int | None = None  # of this epoch
        self._has_more, self._started_at, self.is_used = True, -1, False
        self._kept: list[TrainStep] = []  # what the sanity check took from an iterator
        self.shown: list[object] | None = None  # the due step's batches, as hooks and callbacks got them

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def batch_size(self) -> int:
        return self.loader.batch_size

    @property
    def number(self) -> int:
        return self.steps_in_epoch

    @property
    def steps_left(self) -> float:
        """After the due one, of those that may be read."""
        return math.inf

    @property
    def _ramp(self) -> Ramp:
        return Ramp(1) if self._length is not None and self._length.steps_of else self.reader.ramp

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("The loader's length is not known.")
        return self._steps

    def __iter__(self) -> Iterator[StepLoader]:
        self.steps_in_epoch, self._started_at, goes_on = 0, -1, self._started_at >= 0 and self._has_more
        if self._kept or (goes_on and cannot_restart(self.loader)):
            self.reader.waiting.extendleft(reversed(self._kept))
        else:
            self.measure(epoch=0)
        self._kept, self._has_more = [], True
        while self.has_step():
            yield self

    def measure(self, epoch: int | None = None) -> None:
        """Agree on the length, after beginning `epoch` if one is given."""
        length, error = None, None
        try:
            if epoch is not None:
                self.reader.waiting.clear()
                self.feed.step = self.number
                self.feed.begin_epoch(epoch)
            length = self.feed.source.length(self.number)
        except Exception as raised:
            error = raised
        is_unknown, *most = self._world.agree(error, length is None, *(length or (0, 0))[:2])
        self._length = None if is_unknown or length is None else length._replace(left=most[0], whole=most[1])
        if self._length is not None:
            self._steps = self.steps_in_epoch + self._ramp.steps_for(self._length.left, self.number)
        if self._steps == 0:
            raise self._empty()

    def has_step(self) -> bool:
        """Every step says whether another follows. For the first of an epoch or a stage, the ranks must ask."""
        is_first = self._started_at < 0 or self.feed.starts_stage(self.number)
        if self._has_more and is_first and self._started_at != self.number:
            self._started_at, self._has_more = self.number, self._start()
        return self._has_more

    def foresees_more(self) -> bool:
        if self.steps_left <= 0 or self.reader.peek(0).error is not None:
            return False
        return self.feed.must_have(self.number + 1) or not self.reader.peek(1).is_end

    def take(self, has_more: bool) -> None:
        """The due step is opened, and the ranks have agreed on whether another follows."""
        step, self._has_more = self.reader.waiting.popleft(), has_more
        self.steps_in_epoch += 1
        if self._trainer.sanity_checking and cannot_restart(self.loader):
            self._kept.append(step)

    def _start(self) -> bool:
        if not self.feed.has_epochs and (self.feed.starts_stage(self.number) or not self.is_used):
            self.steps_compared = 0
            consumed = self._world.gather_on_first(self.feed.consumed if self._world.speaks_for_replica else {})
            if consumed:
                log.info("%s", self.feed.announcement(total(consumed)))
        with self._world.patiently():
            step = self.reader.peek(0)
        if self._world.agree(step.error, bool(step.batches))[0]:
            return True
        self._world.agree(step.ran_dry)
        if not (self.steps_in_epoch if self.feed.has_epochs else self.number):
            raise self._empty()
        return False

    def _empty(self) -> Exception:
        return on_every_rank(
            DataExhausted(
                f"The {'training' if self._trainer.training else 'evaluation'} loader gave no batch on any rank. Check "
                "that the dataset is not empty, that drop_last leaves a batch, and that it is no used-up generator "
                "or a stream that limit_train_batches stopped at its very end."
            )
        )


def training_feed(loader: Loader, at: Progress, shard: Shard, microbatches: object) -> Feed:
    state, given = at.feed, [stage.loader for stage in loader.stages] if isinstance(loader, StagedLoader) else [loader]
    leaves = [leaf for one in given for leaf in leaves_of(one)]
    if microbatches != 1 and all(isinstance(one, MakesSource) and one.rows_per_step != microbatches for one in leaves):
        raise ValueError(
            f"The strategy has microbatches={microbatches}, but a PackedLoader plans each step's number itself. Leave "
            "it out there, or fix the number with PackedLoader(microbatches=...)."
        )
    if isinstance(loader, Resumable) and loader.was_given_a_position and state is None and not at.step:
        raise ResumeError(
            f"This {type(loader).__name__} has a state loaded, which would be lost: under this strategy the position "
            "comes with the checkpoint. Resume with ckpt_path, and drop load_state_dict."
        )
    if isinstance(loader, StagedLoader):
        if loader.microbatches not in (None, microbatches):
            raise ValueError(
                f"StagedLoader has microbatches={loader.microbatches} and the strategy has {microbatches}. "
                "Give the number once, to the strategy."
            )
        feed = loader.feed
        if state is None and at.step and feed.step == at.step:  # the same trainer is fitting again
            state = loader.state_dict()
    else:
        feed = Feed("plain loader", [Stage("train", 0, loader)], shard)
    feed.start_at(at.step, shard)
    if state is not None:
        feed.load_state_dict(state)
    feed.step = at.step
    return feed


class TrainLoader(StepLoader):
    """It also knows the epoch, its limits, and the position that has been trained on."""

    def __init__(self, loader: Loader, reader: StepReader, world: World, trainer: pl.Trainer, at: Progress) -> None:
        super().__init__(loader, reader, world, trainer)
        self._before = self._after = at  # the step that was last taken
        self.unread: list[TrainStep] = []  # what had been read ahead when it was closed
        self._epoch = at.epoch if at.steps_in_epoch else None
        self.steps_in_epoch, limit = at.steps_in_epoch, trainer.limit_train_batches
        self._limit = limit if isinstance(limit, int) else math.inf  # in steps of this epoch
        if isinstance(loader, StagedLoader):
            start = self.feed.state_dict()
            loader.trained = lambda: self.progress.feed or start
        elif at.steps_in_epoch:
            self.measure()
        self.begin_epoch()

    @property
    def progress(self) -> Progress:
        """A step is committed by Lightning's count of updates, so one that fails on the way is run again."""
        return self._after if self._trainer.global_step >= self._after.step else self._before

    @property
    def number(self) -> int:
        return self._after.step

    @property
    def steps_left(self) -> float:
        # What is read past the limit of an epoch would be lost when the next one begins.
        return self._limit - self.steps_in_epoch - 1 if self.feed.has_epochs else math.inf

    def __iter__(self) -> Iterator[StepLoader]:
        return itertools.repeat(self)

    def __len__(self) -> int:
        """Lightning would refuse to resume in an epoch that a ramp has made too short for its intervals."""
        limit, interval = self._trainer.limit_train_batches, self._trainer.val_check_interval
        needed = (interval if isinstance(interval, int) else 1) / (limit if isinstance(limit, float) else 1)
        return max(super().__len__(), math.ceil(needed) if self.number else 0)

    # Lightning takes these two as the sign of a loader that resumes. The strategy saves `progress`
    # itself, since Lightning would keep rank 0's alone.
    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass

    def measure(self, epoch: int | None = None) -> None:
        super().measure(epoch)
        limit, first = self._trainer.limit_train_batches, self.number - self.steps_in_epoch
        # A reused example never ends, so there the length is the limit.
        if self._length is not None and isinstance(limit, float) and (limit < 1 or self.reader.reuses):
            # The steps that are behind may have had another size, before a resume.
            behind = self._ramp.steps_for(self._length.whole - self._length.left, first)
            self._limit = self.steps_in_epoch + max(self._steps_of(self._length.whole, first) - behind, 1)

    def begin_epoch(self) -> None:
        # This may come before Lightning has restored its counters.
        if (epoch := max(self._trainer.current_epoch, self._after.epoch)) == self._epoch:
            self._tell_length()
            return
        self._epoch, self.steps_in_epoch, self._has_more, self._started_at = epoch, 0, True, -1
        self._before = self._after = replace(self._after, epoch=epoch, steps_in_epoch=0)
        if self.feed.has_epochs:
            self.measure(epoch)
            self._tell_length()

    def has_step(self) -> bool:
        if self._started_at < 0 and self.feed.has_epochs:
            self.measure()  # the epoch's hooks may have changed the data
            self._tell_length()
        if self.steps_in_epoch >= self._limit:
            return False
        if super().has_step() or self.feed.has_epochs:
            return self._has_more
        if not loops.may_stop(self._trainer):
            message = f"The last stage ended at step {self.number}, before min_steps or min_epochs."
            raise on_every_rank(DataExhausted(message))
        self._trainer.should_stop = True  # stages have no next epoch
        return False

    def foresees_more(self) -> bool:
        is_sure = self._steps is not None and self.steps_in_epoch + 1 < self._steps and not self.feed.source.is_own
        return self.steps_in_epoch + 1 < self._limit and (is_sure or super().foresees_more())

    def take(self, has_more: bool) -> None:
        step, self.is_used = self.reader.peek(0), True
        super().take(has_more)
        position = step.position or self._after.feed
        if not has_more and self.feed.has_epochs and self.reader.waiting:
            position = self.reader.waiting[0].position or position  # it knows that the data has ended
        assert self._epoch is not None
        place = (self._epoch, self.steps_in_epoch) if has_more else (self._epoch + 1, 0)
        self._before, self._after = self._after, Progress(self.number + 1, *place, position)
        counters.set_last_batch(self._trainer, not has_more)
        if self._steps is not None and has_more != (self.steps_in_epoch < self._trainer.num_training_batches):
            counters.set_epoch_length(self._trainer, self.steps_in_epoch + has_more)  # its len() was wrong

    def steps_of_the_run(self) -> int | None:
        trainer = self._trainer
        if self._length is None or self._steps is None or self._epoch is None or trainer.max_epochs in (None, -1):
            return None
        most = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        steps = self.number - self.steps_in_epoch + int(min(self._steps, self._limit))
        for epoch in range(self._epoch + 1, trainer.max_epochs or 0):
            if steps < most:
                whole = self._length.steps_of(epoch, steps) if self._length.steps_of else self._length.whole
                steps += self._steps_of(whole, steps)
        return int(min(steps, most))

    def close(self) -> None:
        self.unread += self.reader.waiting
        self.reader.close()
        if isinstance(self.loader, StagedLoader):
            self.loader.go_back_to_trained()

    def _steps_of(self, microbatches: int, first_step: int) -> int:
        """Of a whole epoch, within its limit."""
        steps, limit = self._ramp.steps_for(microbatches, first_step), self._trainer.limit_train_batches
        return min(steps, limit) if isinstance(limit, int) else max(int(steps * limit), 1)

    def _tell_length(self) -> None:
        if self._steps is not None:
            counters.set_epoch_length(self._trainer, int(min(self._steps, self._limit)))
