"""`DataStage` and `StagedLoader`: which loader is read is a function of the optimizer step."""

from __future__ import annotations

import itertools
import pkgutil
from dataclasses import dataclass
from typing import Any

from nemo_datastep._values import hyperparameter
from nemo_datastep.feed.building import check_loader
from nemo_datastep.feed.feed import STAGED, Feed, Stage
from nemo_datastep.feed.resumable import Resumable
from nemo_datastep.feed.source import Shard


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


class StagedLoader(Resumable):
    """An iterable of microbatches that changes loader at given steps, and resumes exactly.

    A stage is built when it starts and released when it ends. A loader or function that serves several
    stages goes on where it stopped. Iteration ends when the last stage does; an earlier stage that
    runs dry raises `DataExhausted`. Alone, a step is `microbatches` batches (default 1). Under
    one of our strategies, give that number to the strategy.
    """

    def __init__(self, stages: list[DataStage], microbatches: int | None = None) -> None:
        self.stages = _in_order(stages)
        if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
            raise ValueError(f"microbatches must be a whole number of 1 or more, not {microbatches!r}.")
        self.microbatches = microbatches
        self._loaders = {
            s.name: pkgutil.resolve_name(s.loader) if isinstance(s.loader, str) else s.loader for s in self.stages
        }

    def new_feed(self, shard: Shard) -> Feed:
        return Feed(STAGED, [Stage(s.name, s.start_step, self._loaders[s.name], s.repeat) for s in self.stages], shard)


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
