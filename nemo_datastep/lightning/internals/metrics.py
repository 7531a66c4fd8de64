"""Log through Lightning's connector, without `self.log`."""

from __future__ import annotations

from collections.abc import Callable

import torch

from nemo_datastep.lightning.internals import Trainer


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
