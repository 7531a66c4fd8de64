"""What Lightning does after an update, and how a resume makes up for the part that came after its checkpoint.

After the last hook of a step come a validation, if one is due, and the step of each `ReduceLROnPlateau`. A checkpoint
may be saved anywhere in between, as `ModelCheckpoint(every_n_train_steps=...)` does before all of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning.pytorch.trainer import call
from torch import Tensor

from nemo_datastep.lightning.internals import Trainer


@dataclass(frozen=True)
class Undone:
    """What a checkpoint was saved before. It is stored as a dict of these fields.

    plateaus: the numbers of the schedulers, among the strategy's, that have a step to come.
    """

    validation: bool = False
    plateaus: tuple[int, ...] = ()
    end_of_epoch: bool = False


class Aftermath:
    """It follows one fit. `owed` is what the checkpoint that it resumes had left undone."""

    def __init__(self, trainer: Trainer, owed: Undone) -> None:
        self._trainer = trainer
        self._owed: Undone | None = owed
        self._validated_step = -1
        self._ended_step = -1

    def make_up(self, saved_metrics: Mapping[str, Tensor]) -> None:
        """Call as training starts."""
        trainer, owed = self._trainer, self._owed
        assert owed is not None
        self._follow_validations()
        if owed.validation:
            _validate(trainer, owed.end_of_epoch)
        metrics = {**saved_metrics, **trainer.callback_metrics}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            if number in owed.plateaus and config.reduce_on_plateau and config.monitor in metrics:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])
        self._owed = None
        self.note_end_of_step()

    def undone(self, ends_epoch: bool, was_skipped: bool) -> Undone:
        """For a checkpoint after a step that may be its epoch's last, or one that was skipped."""
        trainer = self._trainer
        is_validated = self._validated_step == trainer.global_step
        if self._owed is not None:
            return replace(self._owed, validation=self._owed.validation and not is_validated)
        is_step_open = trainer.global_step > self._ended_step
        counts = {}  # It has the intervals whose end is still to come.
        if is_step_open and not was_skipped:
            counts["step"] = trainer.fit_loop.epoch_loop.batch_idx + 1
        if ends_epoch:
            counts["epoch"] = trainer.current_epoch + 1
        owes_validation = is_step_open and not is_validated and validation_is_due(trainer)
        return Undone(owes_validation, _plateaus_due(trainer, counts), ends_epoch)

    def note_end_of_step(self) -> None:
        self._ended_step = self._trainer.global_step

    def _follow_validations(self) -> None:
        validation = self._trainer.fit_loop.epoch_loop.val_loop

        def before_the_last_hooks() -> None:
            self._validated_step = self._trainer.global_step
            type(validation)._on_evaluation_end(validation)

        validation._on_evaluation_end = before_the_last_hooks


def validation_is_due(trainer: Trainer) -> bool:
    """After this step. A rank's wish to stop would make one due too, but the other ranks may not know of it yet."""
    wants_to_stop = trainer.should_stop
    trainer.should_stop = False
    is_due = trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    trainer.should_stop = wants_to_stop
    return is_due


def means_of_the_epoch(trainer: Trainer) -> dict[str, Tensor]:
    """What training has logged with `on_epoch=True`, which Lightning works out only as the epoch ends."""
    return trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]


def _plateaus_due(trainer: Trainer, counts: Mapping[str, int]) -> tuple[int, ...]:
    due = []
    for number, config in enumerate(trainer.lr_scheduler_configs):
        count = counts.get(config.interval)
        if config.reduce_on_plateau and count is not None and count % config.frequency == 0:
            due.append(number)
    return tuple(due)


def _validate(trainer: Trainer, ends_epoch: bool) -> None:
    # After an epoch's last step, a resume's counters stand in the next epoch already.
    epochs = trainer.fit_loop.epoch_progress.current
    epochs.completed -= ends_epoch
    epochs.processed -= ends_epoch
    try:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True
        if ends_epoch:  # That is where best checkpoints and early stopping look at the result.
            call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
    finally:
        epochs.completed += ends_epoch
        epochs.processed += ends_epoch
