"""Have Lightning's loops run one optimizer step for each batch, and end only where all ranks do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from traceback import walk_tb
from unittest.mock import patch

from lightning.pytorch.loops import fetchers

from nemo_datastep.errors import DataEnded
from nemo_datastep.lightning.internals import PACKAGES, Private, Trainer
from nemo_datastep.lightning.internals.aftermath import validation_is_due


@dataclass(frozen=True)
class Driver:
    """What the training loops call.

    owes_hooks: whether training must start even if no step is left.
    begin_epoch: before an epoch's hooks.
    passes_step: before a step, which is only counted if it returns true.
    end_step: after a step's hooks, with whether the next step follows with no hook in between.
    after_step: after the validation and the schedulers' steps that follow those.
    after_epoch_hooks: at an epoch's end, between the module's hook and the callbacks that monitor a value.
    agree_on_stopping: after the hooks at an epoch's start and end.
    """

    owes_hooks: Callable[[], bool]
    begin_epoch: Callable[[], None]
    passes_step: Callable[[], bool]
    end_step: Callable[[bool], None]
    after_step: Callable[[], None]
    after_epoch_hooks: Callable[[], None]
    agree_on_stopping: Callable[[], None]


def drive_training(trainer: Trainer, driver: Driver) -> None:
    epochs = trainer.fit_loop
    epochs.run = functools.partial(_run_epochs, epochs, driver)
    epochs.on_advance_start = functools.partial(_begin_epoch, epochs, driver)
    epochs.on_advance_end = functools.partial(_end_epoch, epochs, driver)

    steps = epochs.epoch_loop
    steps.advance = functools.partial(_run_step, steps, driver)
    steps.on_advance_end = functools.partial(_finish_step, steps, driver)
    steps._broadcast_sigterm_tensor = lambda: None  # The step's own collective carries the signals.


def _run_epochs(epochs: Private, driver: Driver) -> None:
    epochs.setup_data()
    if driver.owes_hooks() and epochs.max_batches and epochs.skip:
        epochs.reset()
        epochs.on_run_start()
        epochs.on_run_end()
    else:
        type(epochs).run(epochs)


def _begin_epoch(epochs: Private, driver: Driver) -> None:
    epochs.setup_data()
    driver.begin_epoch()
    _call_without_stop_iteration(epochs, "on_advance_start")
    driver.agree_on_stopping()


def _end_epoch(epochs: Private, driver: Driver) -> None:
    epochs._restarting = False  # Or Lightning would take this for an epoch's end that it has seen before a resume.
    module = epochs.trainer.lightning_module
    modules_hook = module.on_train_epoch_end

    def hook_and_note() -> None:
        modules_hook()
        driver.after_epoch_hooks()

    with patch.object(module, "on_train_epoch_end", hook_and_note):
        _call_without_stop_iteration(epochs, "on_advance_end")
    driver.agree_on_stopping()


def _run_step(steps: Private, driver: Driver, fetcher: Private) -> None:
    trainer = steps.trainer
    steps._batches_that_stepped = trainer.global_step  # Loggers get it as `step`, and it can slip on a resume.
    steps.__dict__.pop("update_lr_schedulers", None)  # A skipped step has replaced it.
    if driver.passes_step():
        _count_step(steps)
        return

    steps._restarting = False  # Or Lightning would go through the end of the step before a resume once more.
    # The feed decides where an epoch ends, so the fetcher must not go by a count of its own.
    epoch_length = trainer.fit_loop.max_batches
    fetcher.length = None if epoch_length == float("inf") else epoch_length
    fetcher.fetched = steps.batch_progress.current.ready
    fetcher.done = False
    _call_without_stop_iteration(steps, "advance", fetcher)

    next_step_follows = not steps._is_training_done and not validation_is_due(trainer)
    driver.end_step(next_step_follows)


def _finish_step(steps: Private, driver: Driver, fetcher: Private) -> None:
    _call_without_stop_iteration(steps, "on_advance_end", fetcher)
    driver.after_step()


def _count_step(loop: Private) -> None:
    batches, updates = loop.batch_progress, loop.automatic_optimization.optim_progress.optimizer.step
    for count in ("ready", "started", "processed", "completed"):
        getattr(batches, f"increment_{count}")()
    updates.increment_ready()
    updates.increment_completed()
    loop.val_loop.restarting = False
    loop.trainer._logger_connector.on_batch_start(None)
    note_update(loop.trainer.optimizers[0])
    loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    if batches.is_last_batch:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def without_plateaus(interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step":  # the step has no loss to judge by
            type(loop).update_lr_schedulers(loop, interval, update_plateau_schedulers)

    loop.update_lr_schedulers = without_plateaus


def note_update(optimizer: Private) -> None:
    optimizer._opt_called = True  # or a scheduler warns that it runs first


def run_closure(precision: Private, module: object, optimizer: object, closure: Callable[[], object]) -> object:
    """The step, its gradient hooks and the clipping."""
    return precision._wrap_closure(module, optimizer, closure)


def _call_without_stop_iteration(loop: Private, method: str, *args: object) -> None:
    """Call Lightning's own method. Its loops take any `StopIteration` for the end of the data, also one of a hook."""
    try:
        getattr(type(loop), method)(loop, *args)
    except StopIteration as stop:
        *_, (raising_frame, _) = walk_tb(stop.__traceback__)
        if isinstance(stop, DataEnded) or raising_frame.f_globals["__name__"].startswith(PACKAGES):
            raise
        raise RuntimeError("A hook raised StopIteration. To end the run, set trainer.should_stop = True.") from stop


def watch_evaluations(trainer: Trainer) -> None:
    """Raise where a hook's `StopIteration` would end an evaluation early."""
    for loop in _evaluation_loops(trainer):
        step = "_predict_step" if loop is trainer.predict_loop else "_evaluation_step"
        setattr(loop, step, functools.partial(_call_without_stop_iteration, loop, step))


def stop_prefetching(trainer: Trainer) -> None:
    """In evaluations. Whether the next step exists is known only once this one has been opened."""

    def reset(loop: Private) -> None:
        with patch.object(fetchers._PrefetchDataFetcher, "__iter__", fetchers._DataFetcher.__iter__):
            type(loop).reset(loop)

    for loop in _evaluation_loops(trainer):
        loop.reset = functools.partial(reset, loop)


def forget_loaders(trainer: Trainer) -> None:
    """Lightning keeps those that a module's hooks gave, with the settings of the run before."""
    for loop in (trainer.fit_loop, *_evaluation_loops(trainer)):
        if loop is not trainer.fit_loop or trainer.state.fn == "fit":
            loop._combined_loader = None


def _evaluation_loops(trainer: Trainer) -> list[Private]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def may_stop(trainer: Trainer) -> bool:
    return trainer.fit_loop._can_stop_early


def flatten_predictions(trainer: Trainer) -> None:
    for outputs in trainer.predict_loop._predictions:  # trainer.predict returns these very lists
        outputs[:] = [output for step in outputs for output in step]
