"""`DataStage` and `StagedLoader`: which loader is read is a function of the optimizer step."""

from __future__ import annotations

import gc
import itertools
import logging
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nemo_datastep._values import hyperparameter
from nemo_datastep.errors import DataExhausted, ResumeError
from nemo_datastep.feed.background import main_thread_only
from nemo_datastep.feed.dealing import Shard
from nemo_datastep.feed.round_robin import Reader, Readers, check_loader
from nemo_datastep.feed.source import Positions
from nemo_datastep.feed.state import START_ANEW, live_shard, reader_is_one_ahead, seal, unseal

log = logging.getLogger("nemo_datastep")


@hyperparameter
@dataclass(frozen=True)
class DataStage:
    """One loader, read from `start_step` (finished optimizer steps, from 0) until the next stage.

    `loader` is an iterable of batches, a function that builds one, or the name of either as
    "package.module:name". With `repeat`, it begins again whenever it runs dry.
    """

    name: str
    start_step: int
    loader: Any
    repeat: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "/" in self.name:
            raise ValueError(f"A stage's name must be a string without '/', not {self.name!r}.")
        if type(self.start_step) is not int or self.start_step < 0:
            raise ValueError(f"Stage '{self.name}': start_step must be a whole number from 0, not {self.start_step!r}.")
        if not isinstance(self.loader, str):
            check_loader(self.loader, f"Stage '{self.name}'")

    def __getstate__(self) -> dict[str, Any]:
        # A checkpoint that holds a function does not open under torch's safe default; its name does.
        name = f"{getattr(self.loader, '__module__', '')}:{getattr(self.loader, '__qualname__', '<')}"
        by_name = "<" not in name and pkgutil.resolve_name(name) is self.loader
        return {**vars(self), "loader": name if by_name else self.loader}


@dataclass(frozen=True)
class Announcement:
    """What is logged when a stage starts or is resumed. `consumed` is (samples, tokens) by source."""

    stage: str
    step: int
    steps_left: int | None
    consumed: dict[str, tuple[int, int]]

    def __str__(self) -> str:
        left = "until its data ends" if self.steps_left is None else f"{self.steps_left} steps left"
        used = "; ".join(f"{name}: {n:,} samples, {t:,} tokens" for name, (n, t) in self.consumed.items())
        return f"Data stage '{self.stage}' at step {self.step}, {left}. Consumed: {used or 'nothing'}."


class StagedLoader:
    """An iterable of microbatches that changes loader at given steps, and resumes exactly.

    A stage is built when it starts and released when it ends. A loader or function that serves several
    stages goes on where it stopped. Iteration ends when the last stage does; an earlier stage that
    runs dry raises `DataExhausted`. Alone, a step is `microbatches` batches (default 1). Under
    `MegatronStrategy`, give that number to the strategy.
    """

    def __init__(self, stages: list[DataStage], microbatches: int | None = None) -> None:
        self.stages = _in_order(stages)
        if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
            raise ValueError(f"microbatches must be a whole number of 1 or more, not {microbatches!r}.")
        self.microbatches = microbatches
        self.step = 0
        self.trained_state: dict[str, Any] | None = None  # set by whoever reads ahead of the training
        self._in_step = 0
        self._loaders = {
            s.name: pkgutil.resolve_name(s.loader) if isinstance(s.loader, str) else s.loader for s in self.stages
        }
        self._positions: Positions = {}
        self._readers: Readers | None = None
        self._open: tuple[DataStage, Reader] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.trained_state is not None:
            self.load_state_dict(self.trained_state)
        one_ahead = reader_is_one_ahead()
        while True:
            try:
                self.trained_state = self.position() if one_ahead else None
                if announcement := self.enter_step():
                    log.info("%s", announcement)
                batch = self.take()
            except StopIteration:
                self.close()
                return
            if self._in_step >= (self.microbatches or 1):
                self.finish_step()
            yield batch

    def stage_at(self, step: int) -> DataStage:
        return next(stage for stage in reversed(self.stages) if stage.start_step <= step)

    def enter_step(self) -> Announcement | None:
        """Open the current step's stage if it is not open, and then say so."""
        stage = self.stage_at(self.step)
        if self._open is not None and self._open[0] is stage:
            return None
        main_thread_only()
        self.close()
        reader = self._own_readers().open(self._loaders[stage.name], stage.name)
        reader.load(self._positions)
        self._open = stage, reader
        later = [other.start_step - self.step for other in self.stages if other.start_step > self.step]
        consumed = {name: (at["samples"], at["tokens"]) for name, at in self._positions.items() if "samples" in at}
        return Announcement(stage.name, self.step, min(later, default=None), consumed)

    def take(self) -> Any:
        """The next batch of the step that `enter_step` began."""
        stage, reader = self._open  # type: ignore[misc]
        for attempt in range(2 if stage.repeat else 1):
            if attempt:
                reader.restart()
            try:
                batch = next(reader)
            except StopIteration:
                continue
            self._in_step += 1
            return batch
        if stage.repeat:
            raise DataExhausted(f"Stage '{stage.name}' is to repeat, but gave no batch at step {self.step}.")
        if stage is self.stages[-1]:
            raise StopIteration
        following = self.stages[self.stages.index(stage) + 1]
        raise DataExhausted(
            f"Stage '{stage.name}' ran out of data at step {self.step}, and '{following.name}' starts at step "
            f"{following.start_step}. Start that one sooner, or use DataStage('{stage.name}', ..., repeat=True)."
        )

    def finish_step(self) -> None:
        self.step, self._in_step = self.step + 1, 0

    def order_marks(self) -> dict[tuple[str, int], int]:
        return self._open[1].order_marks() if self._open else {}

    def close(self) -> None:
        """Release the open stage's workers and memory. Reading on opens it again."""
        if self._open is not None:
            self._open[1].save(self._positions)
            self._release()

    def position(self) -> dict[str, Any]:
        """The state after the last batch that was taken."""
        positions = dict(self._positions)
        if self._open is not None:
            self._open[1].save(positions)
        past = self._stages_before(self.step, self._in_step)
        shard = self._own_readers().shard
        return seal("StagedLoader", shard, step=self.step, in_step=self._in_step, stages=past, positions=positions)

    def state_dict(self) -> dict[str, Any]:
        """This DP rank's position after the last batch that was trained on."""
        return self.trained_state or self.position()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. Nothing is built until the next read, and then only the current stage."""
        shard = unseal(state, "StagedLoader", self._own_readers().shard)
        past = self._stages_before(state["step"], state["in_step"])
        if past != state["stages"]:
            raise ResumeError(
                f"Up to step {state['step']} the stages (name, start_step) were {state['stages']}, and now they "
                f"are {past}. Keep those as they were; later stages may change. {START_ANEW}"
            )
        self.start_at(state["step"], shard)
        self._in_step, self._positions = state["in_step"], dict(state["positions"])

    def start_at(self, step: int, shard: Shard) -> None:
        """Go to `step` with every loader at its beginning, reading as DP rank `shard`."""
        self._release()
        self.step, self._in_step, self._positions, self.trained_state = step, 0, {}, None
        if self._readers is None or self._readers.shard != shard:
            self._readers = Readers(shard)
            for name, loader in self._loaders.items():
                self._readers.introduce(loader, name)

    def _own_readers(self) -> Readers:
        if self._readers is None:
            self.start_at(0, live_shard())
        return self._readers  # type: ignore[return-value]

    def _release(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None
            gc.collect()  # a dataset in a reference cycle would otherwise outlive its stage

    def _stages_before(self, step: int, in_step: int) -> list[list[Any]]:
        return [[stage.name, stage.start_step] for stage in self.stages if stage.start_step < step + bool(in_step)]


def _in_order(stages: list[DataStage]) -> tuple[DataStage, ...]:
    if not stages:
        raise ValueError("StagedLoader needs at least one stage: StagedLoader([DataStage('web', 0, loader)]).")
    if wrong := [stage for stage in stages if not isinstance(stage, DataStage)]:
        raise TypeError(f"StagedLoader takes DataStage(name, start_step, loader) values, not {wrong[0]!r}.")
    for field in ("name", "start_step"):
        for first, second in itertools.pairwise(sorted(getattr(stage, field) for stage in stages)):
            if first == second:
                raise ValueError(f"Two stages have {field}={first!r}. Give each its own.")
    ordered = sorted(stages, key=lambda stage: stage.start_step)
    if ordered[0].start_step != 0:
        raise ValueError(
            f"No stage starts at step 0: the first, '{ordered[0].name}', starts at {ordered[0].start_step}. "
            "start_step counts finished steps, so the first stage needs start_step=0."
        )
    return tuple(ordered)
