"""What Lightning does after an update, and how a resume makes up for the part that came after its checkpoint.

After the last hook of a step come, in this order: a validation if one is due, the plateau schedulers that go by steps,
the hooks at an epoch's end, and the plateau schedulers that go by epochs. A checkpoint may be saved anywhere in
between. `ModelCheckpoint(every_n_train_steps=...)` saves before all of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lightning.pytorch.trainer import call
from torch import Tensor

from nemo_datastep.lightning.internals import Trainer

_EPOCH_END = "on_train_epoch_end"


@dataclass(frozen=True)
class Undone:
    """What a checkpoint was saved before. It is stored as a dict of these fields.

    plateaus: the numbers, among the strategy's schedulers, of those that have a step to come.
    ends_epoch: its step was the last of an epoch.
    """

    validation: bool = False
    epoch_hooks: bool = False
    plateaus: tuple[int, ...] = ()
    ends_epoch: bool = False


class Aftermath:
    """It follows one fit. Until `make_up` has run, `owed` is what that fit's checkpoint had left undone."""

    def __init__(self, trainer: Trainer, owed: Undone) -> None:
        self._trainer = trainer
        self.owed = owed
        self._last_validated_step: int | None = None
        self._last_step_with_epoch_hooks: int | None = None
        self._last_finished_step: int | None = None  # It is None until training begins.

    def make_up(self, saved_metrics: dict[str, Tensor]) -> None:
        """Call as training starts."""
        trainer = self._trainer
        self._follow_validations()
        if self.owed != Undone():
            trainer.callback_metrics.update(saved_metrics)
            with _counters_of_the_last_step(trainer, self.owed.ends_epoch):
                self._make_up_hooks()
                _step_plateaus(trainer, self.owed.plateaus)
        self.owed = Undone()
        self.note_end_of_step()

    def note_end_of_step(self) -> None:
        self._last_finished_step = self._trainer.global_step

    def note_epoch_hooks(self) -> None:
        """Call after the user's hooks at an epoch's end. Only the callbacks that monitor a value come later."""
        self._last_step_with_epoch_hooks = self._trainer.global_step

    def undone(self, ends_epoch: bool, was_skipped: bool) -> Undone:
        """For a checkpoint after a step that may be its epoch's last, or one that was skipped."""
        trainer, step = self._trainer, self._trainer.global_step
        is_validated = step == self._last_validated_step
        if self._last_finished_step is None:
            return replace(self.owed, validation=self.owed.validation and not is_validated)
        is_step_open = step > self._last_finished_step
        plateaus = []
        if is_step_open and not was_skipped:
            plateaus += _plateaus_due(trainer, "step", count=trainer.fit_loop.epoch_loop.batch_idx + 1)
        if ends_epoch:
            plateaus += _plateaus_due(trainer, "epoch", count=trainer.current_epoch + 1)
        return Undone(
            validation=is_step_open and not is_validated and validation_is_due(trainer),
            epoch_hooks=ends_epoch and step != self._last_step_with_epoch_hooks,
            plateaus=tuple(plateaus),
            ends_epoch=ends_epoch,
        )

    def _make_up_hooks(self) -> None:
        trainer, owed = self._trainer, self.owed
        if owed.validation and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
        if not owed.epoch_hooks:
            return
        self.owed = replace(owed, validation=False, epoch_hooks=False)  # These hooks may save a checkpoint.
        trainer._logger_connector.epoch_end_reached()
        # The user's hooks often sum up what they have collected in the epoch, which a resume does not have. So they
        # run only if something waits for a value that nothing else has logged.
        if not _monitored(trainer) <= trainer.callback_metrics.keys():
            call._call_callback_hooks(trainer, _EPOCH_END, monitoring_callbacks=False)
            call._call_lightning_module_hook(trainer, _EPOCH_END)
        call._call_callback_hooks(trainer, _EPOCH_END, monitoring_callbacks=True)  # Best checkpoints, early stopping.
        trainer._logger_connector.on_epoch_end()
        trainer._logger_connector.update_train_epoch_metrics()

    def _follow_validations(self) -> None:
        validation = self._trainer.fit_loop.epoch_loop.val_loop

        def before_the_last_hooks() -> None:
            self._last_validated_step = self._trainer.global_step
            type(validation)._on_evaluation_end(validation)

        validation._on_evaluation_end = before_the_last_hooks


def validation_is_due(trainer: Trainer) -> bool:
    """After this step. A rank's wish to stop would make one due too, but the other ranks may not know of it yet."""
    wants_to_stop = trainer.should_stop
    trainer.should_stop = False
    is_due = trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    trainer.should_stop = wants_to_stop
    return is_due


def as_the_epoch_ends(trainer: Trainer, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """`metrics` with this epoch's means, and without what the hooks at its end logged for the epoch before."""
    results = trainer.fit_loop.epoch_loop._results
    outdated = {result.meta.name for result in results.values() if result.meta.fx == _EPOCH_END}
    kept = {name: value for name, value in metrics.items() if name not in outdated}
    return kept | results.metrics(on_step=False)["callback"]


def _monitored(trainer: Trainer) -> set[str]:
    watchers = (*trainer.lr_scheduler_configs, *trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
    names = {getattr(watcher, "monitor", None) for watcher in watchers}
    return {name for name in names if name not in (None, "step", "epoch")}  # ModelCheckpoint knows these two itself.


def _plateaus_due(trainer: Trainer, interval: str, count: int) -> list[int]:
    """`count` is how many steps of the epoch, or how many epochs, will then have ended."""
    return [
        number
        for number, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau and config.interval == interval and count % config.frequency == 0
    ]


def _step_plateaus(trainer: Trainer, numbers: tuple[int, ...]) -> None:
    metrics = trainer.callback_metrics
    for number, config in enumerate(trainer.lr_scheduler_configs):
        if number in numbers and config.reduce_on_plateau and config.monitor in metrics:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])


@contextmanager
def _counters_of_the_last_step(trainer: Trainer, ends_epoch: bool) -> Iterator[None]:
    """A resume's counters stand at the next step, and after an epoch's last step in the next epoch."""
    steps, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress.current
    epochs_back = 1 if ends_epoch else 0
    steps._batches_that_stepped = trainer.global_step - 1
    epochs.completed -= epochs_back
    epochs.processed -= epochs_back
    try:
        yield
    finally:
        steps._batches_that_stepped = trainer.global_step
        epochs.completed += epochs_back
        epochs.processed += epochs_back
