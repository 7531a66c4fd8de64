"""Read and change how a Trainer is set up."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from nemo_datastep.checkpoints.finding import newest_by_index
from nemo_datastep.lightning.internals import Private, Trainer

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from nemo_datastep.lightning.stepping import StepStrategy


def teach_trainer(strategy_class: type[StepStrategy]) -> None:
    """Change answers that Lightning gives without asking the strategy. Under any other they stay as they are."""
    _start_a_cpu_process_for_each_rank(strategy_class)
    _estimate_steps_by_the_feed(strategy_class)
    _let_last_mean_the_newest(strategy_class)


def _start_a_cpu_process_for_each_rank(strategy_class: type[StepStrategy]) -> None:
    lightnings_own = _AcceleratorConnector._set_devices_flag_if_auto_passed

    def set_devices(connector: Private) -> None:
        strategy = connector._strategy_flag
        is_on_cpu = isinstance(connector.accelerator, pl.accelerators.CPUAccelerator)
        if isinstance(strategy, strategy_class) and is_on_cpu and connector._devices_flag == "auto":
            ranks_of_a_node = math.ceil(strategy.topology.world_size / connector._num_nodes_flag)
            connector._devices_flag = int(os.environ.get("LOCAL_WORLD_SIZE", ranks_of_a_node))
        lightnings_own(connector)

    setattr(_AcceleratorConnector, "_set_devices_flag_if_auto_passed", set_devices)  # noqa: B010


def _estimate_steps_by_the_feed(strategy_class: type[StepStrategy]) -> None:
    lightnings_own = vars(pl.Trainer)["estimated_stepping_batches"].fget

    @functools.wraps(lightnings_own)
    def count_steps(trainer: Trainer) -> float:
        estimated = lightnings_own(trainer)  # This also builds the loader.
        strategy = trainer.strategy
        if not isinstance(strategy, strategy_class) or strategy.train_loader is None:
            return estimated
        return strategy.train_loader.steps_of_the_run() or estimated

    setattr(pl.Trainer, "estimated_stepping_batches", property(count_steps))  # noqa: B010


def _let_last_mean_the_newest(strategy_class: type[StepStrategy]) -> None:
    """A signal writes `last.ckpt` even without `save_last`, and then nothing keeps that one up to date."""
    lightnings_own = _CheckpointConnector._parse_ckpt_path

    def parse(connector: Private, state_fn: Private, ckpt_path: Private, *args: bool, **kwargs: bool) -> Private:
        path = lightnings_own(connector, state_fn, ckpt_path, *args, **kwargs)
        trainer = connector.trainer
        if ckpt_path != "last" or path is None or not isinstance(trainer.strategy, strategy_class):
            return path
        callbacks = [one for one in trainer.checkpoint_callbacks if isinstance(one, pl.callbacks.ModelCheckpoint)]
        if any(callback.save_last for callback in callbacks):
            return path
        folders = [Path(path).parent, *(Path(callback.dirpath) for callback in callbacks if callback.dirpath)]
        return str(newest_by_index(folders, Path(path).suffix) or path)

    setattr(_CheckpointConnector, "_parse_ckpt_path", parse)  # noqa: B010


def join_processes(strategy: Private) -> None:
    """As `DDPStrategy` does, but without `device_id`, with which NCCL runs a group's unbatched sends one by one."""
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


def reloads_at(trainer: Trainer, epoch: int) -> bool:
    every = trainer.reload_dataloaders_every_n_epochs
    return bool(every) and epoch % every == 0


def syncs_batch_norm(trainer: Trainer) -> bool:
    return bool(trainer.strategy._layer_sync)


def validates_by_the_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def default_dtype(dtype: torch.dtype) -> AbstractContextManager[None]:
    return _DtypeContextManager(dtype)
