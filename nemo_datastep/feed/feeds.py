"""The two kinds of data that a run is fed, behind one face: a loader read in epochs, and stages."""

from __future__ import annotations

from typing import Any

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.dealing import Shard
from nemo_datastep.feed.round_robin import Readers
from nemo_datastep.feed.source import Positions
from nemo_datastep.feed.staged import Announcement, StagedLoader
from nemo_datastep.feed.state import START_ANEW, seal, unseal


class EpochFeed:
    """An ordinary loader, begun again in every epoch."""

    def __init__(self, loader: Any, name: str, shard: Shard, microbatches: int, state: dict[str, Any] | None) -> None:
        self._shard = shard if state is None else unseal(state, "plain loader", shard)
        self._microbatches = microbatches
        self._reader = Readers(self._shard).open(loader, name)
        if state is not None:
            if state["microbatches"] != microbatches:
                raise ResumeError(
                    f"The run was saved with microbatches={state['microbatches']} and now has {microbatches}, "
                    f"so its epochs would have other steps. Keep the number. {START_ANEW}"
                )
            self._reader.load(state["positions"])
        self.length, self.order_marks = self._reader.length, self._reader.order_marks

    def begin_epoch(self, epoch: int) -> None:
        self._reader.restart(epoch)

    def surely_goes_on(self, step: int) -> bool:
        return False

    def starts_stage(self, step: int) -> bool:
        return False

    def describe(self, step: int) -> str:
        return f"Step {step} of '{self._reader.name}'"

    def enter_step(self) -> Announcement | None:
        return None

    def take(self) -> Any:
        return next(self._reader)

    def finish_step(self) -> dict[str, Any]:
        positions: Positions = {}
        self._reader.save(positions)
        return seal("plain loader", self._shard, microbatches=self._microbatches, positions=positions)

    def trained(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        self._reader.close()


class StageFeed:
    """A `StagedLoader`, which goes by the optimizer step and knows no epochs."""

    def __init__(
        self, loader: StagedLoader, step: int, shard: Shard, microbatches: int, state: dict[str, Any] | None
    ) -> None:
        if loader.microbatches not in (None, microbatches):
            raise ValueError(
                f"StagedLoader has microbatches={loader.microbatches} and the strategy has {microbatches}. "
                "Give the number once, to the strategy."
            )
        if state is None and step and loader.step == step:  # the same trainer is fitting again
            state = loader.state_dict()
        loader.start_at(step, shard)
        if state is not None:
            loader.load_state_dict(state)
        loader.trained_state = loader.position()
        self._loader = loader
        self.enter_step, self.take, self.order_marks = loader.enter_step, loader.take, loader.order_marks

    def length(self) -> None:
        return None

    def surely_goes_on(self, step: int) -> bool:
        """Whether `step` is known to be due without reading it, which could build a stage too early."""
        return 0 < step <= self._loader.stages[-1].start_step

    def starts_stage(self, step: int) -> bool:
        return self._loader.stage_at(step).start_step == step

    def describe(self, step: int) -> str:
        return f"Step {step} in stage '{self._loader.stage_at(step).name}'"

    def finish_step(self) -> dict[str, Any]:
        self._loader.finish_step()
        return self._loader.position()

    def trained(self, state: dict[str, Any]) -> None:
        self._loader.trained_state = state

    def close(self) -> None:
        # What was read ahead has not been trained on.
        self._loader.load_state_dict(self._loader.state_dict())


Feed = EpochFeed | StageFeed
