"""Checkpoints under Lightning, for both strategies, also when only some ranks have met an error."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from nemo_datastep.checkpoints import files, matching, reading, writing
from nemo_datastep.checkpoints.files import KEY, Checkpoint
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.world import World, on_every_rank
from nemo_datastep.lightning.internals import counters
from nemo_datastep.lightning.options import refuse

T = TypeVar("T")

SECONDS_TO_MEET_AFTER_AN_ERROR = 10.0
log = logging.getLogger("nemo_datastep")


class SavingStrategy(ParallelStrategy):
    """It keeps checkpoints safe. A subclass says what the model is, and writes and loads its shards."""

    name: str  # of the public class, whatever a user derives from it

    _world: World
    _active: ExitStack  # what is undone as the run ends
    _saved: reading.Saved  # the checkpoint that is being loaded
    _is_alone: bool | None = None
    _last_updated_batch: int | None = None
    _last_saved: Path | None = None

    @property
    def _module(self) -> pl.LightningModule:
        if self.lightning_module is None:
            raise RuntimeError("The strategy has no module yet.")
        return self.lightning_module

    # What a subclass gives

    def named_weights(self) -> Iterable[tuple[str, Tensor]]:
        raise NotImplementedError

    def model_settings(self) -> matching.Settings:
        raise NotImplementedError

    def run_state(self) -> Checkpoint:
        """Where the run stands, beyond what Lightning records. All ranks call."""
        raise NotImplementedError

    def write_shards(self, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
        """Returns `checkpoint` without what went into the shards."""
        raise NotImplementedError

    def note_dtype_of_training(self) -> None:
        """For a saved model. Until a fit's first update, that of its checkpoint holds."""
        raise NotImplementedError

    # Saving

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None) -> None:
        if storage_options is not None:
            raise refuse("storage_options", "every rank writes its own shards")
        if self._is_left_alone():
            self._leave_unsaved(filepath)
            return
        with self._world.together():
            if self._is_inside_an_update():
                raise RuntimeError(
                    f"{filepath} is not saved: the weights have changed, and the step is not counted yet. Save in "
                    "on_train_batch_end."
                )
        ours = self.run_state() | {"strategy": self.name, "model": self.model_settings()}
        whole = checkpoint | {KEY: ours}
        writing.save(filepath, self.named_weights(), lambda folder: self.write_shards(whole, folder), self._world)
        self._last_saved = Path(filepath)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        # After a save that was left out, the checkpoint that was to replace this one is not there.
        if self._is_left_alone() or not self.is_global_zero:
            return
        # With save_last="link", Lightning would move the link only after its target is gone.
        for link in (Path(callback.last_model_path) for callback in self._model_checkpoints()):
            if self._last_saved is not None and link.is_symlink() and link.resolve() == Path(filepath).resolve():
                writing.point_link(link, self._last_saved)
        writing.remove(filepath)

    def begin_update(self) -> None:
        """Call before the optimizer changes anything."""
        if self._last_updated_batch is None:
            self.note_dtype_of_training()
        self._last_updated_batch = counters.batches_begun(self._module.trainer)

    def _is_inside_an_update(self) -> bool:
        updated = self._last_updated_batch
        return updated is not None and counters.batches_processed(self._module.trainer) < updated

    def _leave_unsaved(self, filepath: str | Path) -> None:
        log.warning("%s is not saved: the error did not reach all ranks, or it broke off an update.", filepath)
        for callback in self._model_checkpoints():
            # It would go on to link "last" to the checkpoint that was not written.
            self._active.enter_context(patch.object(callback, "save_last", False))

    def _model_checkpoints(self) -> list[ModelCheckpoint]:
        return [one for one in self._module.trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]

    # Loading

    def read_checkpoint(self, path: str | Path, weights_only: bool | None) -> Checkpoint:
        """All ranks read the first one's `path`, and raise together if it is damaged or the other strategy's."""
        path = self._world.gather(path)[0]
        with self._world.together():
            if not files.local_path(path).exists():
                raise FileNotFoundError(f"{path} does not exist, so it is no {self.name} checkpoint.")
            self._saved = reading.read(path, weights_only)
            if (written_by := self._saved.checkpoint[KEY]["strategy"]) != self.name:
                raise ResumeError(
                    f"{path} is a checkpoint for {written_by}, which {self.name} cannot load. Resume it there; to "
                    "change over, save the model from there as a folder that transformers loads."
                )
        return self._saved.checkpoint

    def check_shards(self) -> None:
        with self._world.together():
            for name in files.own_part(self._saved.shard_files()):
                self._saved.check_file(name)

    def check_same_model(self, saved: matching.Shapes, wanted: matching.Shapes, strict: bool) -> None:
        with self._world.together():
            matching.check_shapes(self._saved.path, saved, wanted, strict)
            if strict:
                matching.check_settings(self._saved.path, self._saved.checkpoint[KEY]["model"], self.model_settings())

    def check_same_optimizer(self, optimizer: Optimizer) -> None:
        """Another kind would take over a learning rate that was not meant for it."""
        saved, now = self._saved.checkpoint[KEY]["optimizer_class"], type(optimizer).__name__
        if saved not in (None, now):
            raise on_every_rank(ResumeError(f"{self._saved.path} was trained with {saved}, and this run has {now}."))

    # After an error

    def _is_left_alone(self) -> bool:
        """After an error, whether no checkpoint can be made, and no collective may be waited for.

        That is so unless all ranks have failed after the same update, and none of them inside the next. The first call
        waits some seconds for the others to get here.
        """
        module = self.lightning_module
        if module is None or not hasattr(self, "_world") or not module.trainer.interrupted:
            return False
        if self._is_alone is None:
            place = f"error after step {module.global_step}"
            is_torn = self._is_inside_an_update()
            self._is_alone = is_torn or not self._world.all_arrive(place, SECONDS_TO_MEET_AFTER_AN_ERROR)
        return self._is_alone

    def barrier(self, name: str | None = None) -> None:
        if not self._is_left_alone():
            super().barrier(name)  # type: ignore[safe-super]

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self._is_left_alone() else super().broadcast(obj, src)  # type: ignore[safe-super]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_left_alone() else super().reduce_boolean_decision(decision, all)
