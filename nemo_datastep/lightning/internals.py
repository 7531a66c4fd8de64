"""Every private name of Lightning's that is relied on, for releases 2.4 to 2.6.

The step and the feed ask here too, so Lightning is imported only by the functions that run under it.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from traceback import walk_stack, walk_tb
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils.data import get_worker_info

from nemo_datastep import live
from nemo_datastep.errors import DataEnded

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from nemo_datastep.lightning.stepping import StepStrategy

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# Lightning's objects, of which this file uses more than their types show.
Trainer = Any
Private = Any
Handler = Callable[[int, object], None]


# Stock Lightning


class Reading(NamedTuple):
    """How stock Lightning is reading a loader.

    is_one_ahead: it prefetches, and so always holds one batch that has not been trained on.
    is_in_step: it feeds several ranks that train, and all fetch together.
    dropped_state: Lightning does not load it at an epoch's end, or into a loader that was built early.
    """

    is_one_ahead: bool = False
    evaluates: bool = False
    is_in_step: bool = False
    accumulates: int = 1
    dropped_state: dict[str, Any] | None = None


def reading(loader: object, unless_inside: type) -> Reading:
    """Call from the loader's first read. Lightning tells it none of this, so it is taken from the callers."""
    loops = [sys.modules[f"{package}.loops"] for package in PACKAGES if f"{package}.loops" in sys.modules]
    is_fetched = is_one_ahead = False
    for frame, _ in walk_stack(sys._getframe(2)) if loops and get_worker_info() is None else ():
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        if issubclass(caller := type(frame.f_locals.get("self")), unless_inside):
            break
        for loop in loops:
            is_fetched |= issubclass(caller, loop.fetchers._DataFetcher)
            is_one_ahead |= (
                issubclass(caller, loop.fetchers._PrefetchDataFetcher) and frame.f_code.co_name == "__iter__"
            )
            if is_fetched and issubclass(caller, loop._Loop):
                if not (trainer := frame.f_locals["self"].trainer).training:
                    return Reading(is_one_ahead, evaluates=True)
                is_in_step = trainer.world_size > 1 and not live.runs_megatron()
                return Reading(
                    is_one_ahead, False, is_in_step, trainer.accumulate_grad_batches, _state(trainer, loader)
                )
    return Reading(is_one_ahead)


def _state(trainer: Trainer, loader: object) -> dict[str, Any] | None:
    if trainer.reload_dataloaders_every_n_epochs:  # then each epoch is meant to get a new one
        return None
    saved = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    states = trainer.fit_loop._combined_loader_states_to_load or saved.get("combined_loader", [])
    stateful = [one for one in trainer.fit_loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    return next((state for one, state in zip(stateful, states, strict=False) if one is loader), None)


def device_of(dataloader_iter: Private) -> torch.device | None:
    """Lightning moves nothing for a step that takes this iterator, and a profiler hook is the only way back."""
    loop = getattr(getattr(dataloader_iter.data_fetcher, "_start_profiler", None), "__self__", None)
    device = loop.trainer.strategy.root_device if loop is not None else None
    return device if isinstance(device, torch.device) else None


def users_sampler(batch_sampler: object) -> object:
    return getattr(batch_sampler, "_batch_sampler", batch_sampler)  # Lightning wraps it when predicting


def stop_before_training(pl: ModuleType, instead: Callable[[Trainer, Private], None]) -> None:
    """For `capture`: call `instead(trainer, fetcher)` in place of the first step."""
    pl.loops._TrainingEpochLoop.advance = lambda loop, fetcher: instead(loop.trainer, fetcher)


def build_no_model(pl: ModuleType) -> None:
    vars(importlib.import_module(f"{pl.__name__}.trainer.call"))["_call_configure_model"] = lambda _: None


# Setting up


def teach_trainer(strategy_class: type[StepStrategy]) -> None:
    """Two answers that Lightning gives without asking the strategy. Under any other strategy they stay as they are."""
    import lightning.pytorch as pl
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector as Connector

    count_devices, estimate = Connector._set_devices_flag_if_auto_passed, vars(pl.Trainer)["estimated_stepping_batches"]

    def set_devices(connector: Private) -> None:
        strategy, on_cpu = connector._strategy_flag, isinstance(connector.accelerator, pl.accelerators.CPUAccelerator)
        if isinstance(strategy, strategy_class) and on_cpu and connector._devices_flag == "auto":
            needed = -(-strategy.topology.world_size // connector._num_nodes_flag)
            connector._devices_flag = int(os.environ.get("LOCAL_WORLD_SIZE", needed))
        count_devices(connector)

    @functools.wraps(estimate.fget)
    def count_steps(trainer: Trainer) -> float:
        estimated = estimate.fget(trainer)
        loader = trainer.strategy.train_loader if isinstance(trainer.strategy, strategy_class) else None
        return estimated if loader is None else loader.steps_of_the_run() or estimated

    setattr(Connector, "_set_devices_flag_if_auto_passed", set_devices)  # noqa: B010
    setattr(pl.Trainer, "estimated_stepping_batches", property(count_steps))  # noqa: B010


def join_processes(strategy: Private) -> None:
    """As `DDPStrategy` does, but without `device_id`, with which NCCL runs a group's unbatched sends one by one."""
    from lightning.fabric.utilities.distributed import _init_dist_connection

    strategy._process_group_backend = strategy._get_process_group_backend()
    _init_dist_connection(strategy.cluster_environment, strategy.process_group_backend, timeout=strategy._timeout)


def join_for_fsdp2(strategy: Private, make_mesh: Callable[[], DeviceMesh]) -> None:
    """As `ModelParallelStrategy.setup_environment` does, which would make new groups for every run."""
    strategy._setup_distributed()
    strategy._device_mesh = strategy.lightning_module._device_mesh = make_mesh()


def turn_off_sampler(trainer: Trainer) -> bool:
    """Returns whether it was on. It would shuffle an unshuffled loader, and repeat samples."""
    connector = trainer._accelerator_connector
    was_on, connector.use_distributed_sampler = connector.use_distributed_sampler, False
    return was_on


def forget_loaders(trainer: Trainer) -> None:
    """Lightning keeps those that a module's hooks gave, with the settings of the run before."""
    for loop in (trainer.fit_loop, *_evaluation_loops(trainer)):
        if loop is not trainer.fit_loop or trainer.state.fn == "fit":
            loop._combined_loader = None


def _evaluation_loops(trainer: Trainer) -> list[Private]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def reloads_at(trainer: Trainer, epoch: int) -> bool:
    every = trainer.reload_dataloaders_every_n_epochs
    return bool(every) and epoch % every == 0


def syncs_batch_norm(trainer: Trainer) -> bool:
    return bool(trainer.strategy._layer_sync)


def validates_by_the_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def default_dtype(dtype: torch.dtype) -> AbstractContextManager[None]:
    from lightning.fabric.plugins.precision.utils import _DtypeContextManager

    return _DtypeContextManager(dtype)


# The loops


def drive_training(
    trainer: Trainer,
    begin_epoch: Callable[[], None],
    passes_step: Callable[[], bool],
    end_step: Callable[[bool], None],
    agree_on_stopping: Callable[[], None],
) -> None:
    """Have Lightning's loops call these.

    begin_epoch: before an epoch's hooks.
    passes_step: before a step, which is only counted if it returns true.
    end_step: after a step's hooks, with whether the next step follows with no hook in between.
    agree_on_stopping: after the hooks at an epoch's start and end.
    """
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def on_advance_start() -> None:
        fit.setup_data()
        begin_epoch()
        _call_without_stop_iteration(fit, "on_advance_start")
        agree_on_stopping()

    def on_advance_end() -> None:
        fit._restarting = False  # Or Lightning would take this for an epoch's end that it has seen before a resume.
        _call_without_stop_iteration(fit, "on_advance_end")
        agree_on_stopping()

    def advance(fetcher: Private) -> None:
        loop._batches_that_stepped = trainer.global_step  # loggers get it as `step`, and it can slip on a resume
        vars(loop).pop("update_lr_schedulers", None)
        if passes_step():
            _count_step(loop)
            return
        length = None if fit.max_batches == float("inf") else fit.max_batches
        fetcher.done, fetcher.fetched, fetcher.length = False, loop.batch_progress.current.ready, length
        _call_without_stop_iteration(loop, "advance", fetcher)
        # This rank's wish to stop would make a validation due, and the other ranks do not know of it yet.
        wants_to_stop, trainer.should_stop = trainer.should_stop, False
        next_step_follows = not loop._is_training_done and not loop._should_check_val_fx(fetcher)
        trainer.should_stop = wants_to_stop
        end_step(next_step_follows)

    vars(fit).update(on_advance_start=on_advance_start, on_advance_end=on_advance_end)
    vars(loop).update(advance=advance, _broadcast_sigterm_tensor=lambda: None)
    loop.on_advance_end = functools.partial(_call_without_stop_iteration, loop, "on_advance_end")


def watch_evaluations(trainer: Trainer) -> None:
    """Raise where a hook's `StopIteration` would end an evaluation early."""
    for loop in _evaluation_loops(trainer):
        step = "_predict_step" if loop is trainer.predict_loop else "_evaluation_step"
        setattr(loop, step, functools.partial(_call_without_stop_iteration, loop, step))


def _call_without_stop_iteration(loop: Private, method: str, *args: object) -> None:
    """Call Lightning's own method. Its loops take any `StopIteration` for the end of the data, also one of a hook."""
    try:
        getattr(type(loop), method)(loop, *args)
    except StopIteration as stop:
        *_, (raising_frame, _) = walk_tb(stop.__traceback__)
        if isinstance(stop, DataEnded) or raising_frame.f_globals["__name__"].startswith(PACKAGES):
            raise
        raise RuntimeError("A hook raised StopIteration. To end the run, set trainer.should_stop = True.") from stop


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


def set_epoch_length(trainer: Trainer, steps: int) -> None:
    """Lightning measures the training loader once."""
    trainer.fit_loop.max_batches = steps
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))
    elif isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch is not None:
        trainer.val_check_batch = min(trainer.val_check_interval, steps)


def set_last_batch(trainer: Trainer, is_last: bool) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = is_last


def may_stop(trainer: Trainer) -> bool:
    return trainer.fit_loop._can_stop_early


def stop_prefetching(trainer: Trainer) -> None:
    """In evaluations. Whether the next step exists is known only once this one has been opened."""

    def reset(loop: Private) -> None:
        with patch.object(fetchers._PrefetchDataFetcher, "__iter__", fetchers._DataFetcher.__iter__):
            type(loop).reset(loop)

    from lightning.pytorch.loops import fetchers

    for loop in _evaluation_loops(trainer):
        loop.reset = functools.partial(reset, loop)


def set_batch_size(trainer: Trainer, size: Callable[[], int]) -> None:
    """For `self.log` in later hooks. Lightning would count one microbatch's rows, and fail on none."""
    if trainer._results is not None:
        trainer._results.batch_size = size()


def report(trainer: Trainer, metrics: dict[str, torch.Tensor]) -> None:
    """What `self.log` comes to for this step, at a small part of its cost. The user's value of a name wins."""
    connector = trainer._logger_connector

    def write() -> None:
        if connector.should_update_logs or trainer.fast_dev_run:
            connector.log_metrics(metrics | connector.metrics["log"])

    connector._callback_metrics.update(metrics)
    connector._logged_metrics.update(metrics)
    connector.update_train_step_metrics = write


def flatten_predictions(trainer: Trainer) -> None:
    for outputs in trainer.predict_loop._predictions:  # trainer.predict returns these very lists
        outputs[:] = [output for step in outputs for output in step]


def batches_begun(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def batches_processed(trainer: Trainer) -> int:
    """A step counts here once its update has been made and counted."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def is_ending_an_epoch(trainer: Trainer) -> bool:
    epochs = trainer.fit_loop.epoch_progress.current
    return epochs.processed > epochs.completed


def go_back_to(trainer: Trainer, step: int, epoch: int, steps_in_epoch: int) -> None:
    """Set the live counters as a resume from that place would."""
    loop = trainer.fit_loop.state_dict()
    set_counters({"loops": {"fit_loop": loop}}, step, epoch, steps_in_epoch)
    trainer.fit_loop.load_state_dict(loop)


def set_counters(checkpoint: Private, step: int, epoch: int, steps_in_epoch: int) -> None:
    """Lightning's depend on the hook that saved them: a run that max_steps stopped records its epoch as finished."""

    def counts(number: int, begun: int = 0) -> dict[str, int]:
        return {"ready": number + begun, "started": number + begun, "processed": number, "completed": number}

    def batches(total: int, current: int) -> dict[str, object]:
        return {"total": counts(total), "current": counts(current), "is_last_batch": False}

    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = dict.fromkeys(("total", "current"), counts(epoch, bool(steps_in_epoch)))
    loop["epoch_loop.batch_progress"] = batches(step, steps_in_epoch)
    loop["epoch_loop.val_loop.batch_progress"] = batches(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


# Signals


def take_over_signals(trainer: Trainer, on_requeue: Handler, on_sigterm: Handler, then: Callable[[], None]) -> None:
    """Have Lightning register these handlers in place of its own, and call `then` when it has."""
    connector = trainer._signal_connector

    def register() -> None:
        type(connector).register_signal_handlers(connector)
        then()

    vars(connector).update(
        _slurm_sigusr_handler_fn=on_requeue, _sigterm_notifier_fn=on_sigterm, register_signal_handlers=register
    )


def save_and_requeue(trainer: Trainer, number: int) -> None:
    type(trainer._signal_connector)._slurm_sigusr_handler_fn(trainer._signal_connector, number, None)


def note_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True
