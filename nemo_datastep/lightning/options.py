"""Read what the user's Trainer and module ask for, and refuse by name what cannot be honoured."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from numbers import Integral

import lightning.pytorch as pl
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.model_helpers import is_overridden

from nemo_datastep.lightning.internals import PACKAGES, setting_up
from nemo_datastep.running.microbatches import DataStepFn
from nemo_datastep.step.data_step import default_data_step

_STEP_HOOKS = ("training_step", "validation_step", "test_step", "predict_step")
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_SKIPPED_HOOKS = {
    "backward": "the strategy runs the backward pass",
    "on_before_batch_transfer": "do this in a data_step",
    "transfer_batch_to_device": "do this in a data_step",
    "on_after_batch_transfer": "do this in a data_step",
}
_CALLBACKS = {
    "GradientAccumulationScheduler": "the strategy's `microbatches` is the only accumulation",
    "StochasticWeightAveraging": "it copies a model that is spread over ranks",
    "WeightAveraging": "it copies a model that is spread over ranks",
    "ModelPruning": "it replaces parameters that the gradient buffers hold",
    "BaseFinetuning": "the trained parameters are fixed when the run starts; freeze them in configure_model",
    "BatchSizeFinder": "it restarts the loop under the strategy's feet",
    "LearningRateFinder": "it restarts the loop under the strategy's feet",
}


def refuse(what: str, instead: str) -> ValueError:
    return ValueError(f"This strategy does not support {what}: {instead}.")


def refuse_several_loaders() -> ValueError:
    return refuse(
        "several training loaders or a CombinedLoader",
        "read them in turn with RoundRobin([...]). Lightning takes a list of batches for several loaders too, "
        "so wrap one: DataLoader(batches, batch_size=None)",
    )


def step_numbers(steps: Iterable[int]) -> frozenset[int]:
    numbers = frozenset(steps) if isinstance(steps, Iterable) else None
    if numbers is None or not all(isinstance(step, Integral) and int(step) >= 0 for step in numbers):
        raise ValueError(f"skip_steps must be whole numbers from 0, such as (4120, 4121) or a range, not {steps!r}.")
    return numbers


def check_options(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    strategy = trainer.strategy
    if strategy.root_device.type not in ("cpu", "cuda"):
        raise refuse(f"accelerator='{strategy.root_device.type}'", "use 'cuda' or 'cpu'")
    if trainer.accumulate_grad_batches != 1:
        raise refuse(
            "accumulate_grad_batches", f"use {type(strategy).__name__}(microbatches={trainer.accumulate_grad_batches})"
        )
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise refuse("overfit_batches", "use limit_train_batches with shuffle=False, or reuse_example_batch=True")
    if setting_up.syncs_batch_norm(trainer):
        raise refuse("sync_batchnorm", "pipeline stages do not run the same layers")
    if setting_up.validates_by_the_clock(trainer) and trainer.world_size > 1:
        raise refuse("a time as val_check_interval", "each rank has its own clock; give a number of steps")
    if type(strategy.checkpoint_io) is not TorchCheckpointIO:
        raise refuse(f"the plugin {type(strategy.checkpoint_io).__name__}", "every rank writes its own shards")
    if not module.automatic_optimization:
        raise refuse("automatic_optimization=False", "the strategy runs backward and the optimizer")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, reason in _CALLBACKS.items():
            if isinstance(callback, getattr(pl.callbacks, name, ())):
                raise refuse(f"the callback {name}", reason)
    for owner in filter(None, (module, trainer.datamodule)):  # type: ignore[attr-defined]
        for hook, instead in _SKIPPED_HOOKS.items():
            if hasattr(owner, hook) and is_overridden(hook, owner):
                raise refuse(f"{type(owner).__name__}.{hook}", instead)
    for hook in _STEP_HOOKS:
        if "dataloader_iter" in inspect.signature(getattr(module, hook)).parameters:
            raise refuse(f"{hook}(self, dataloader_iter)", f"write {hook}(self, batch); it gets each cut microbatch")


def data_step_of(module: pl.LightningModule) -> DataStepFn:
    """The module's `data_step`: an attribute, a hyperparameter, a method or a class attribute."""
    unbound = inspect.getattr_static(module, "data_step", None)
    if inspect.isfunction(unbound):
        required = [p for p in inspect.signature(unbound).parameters.values() if p.default is p.empty]
        if sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required) == 1:
            return unbound  # fn(dataloader_iter) in the class body, which Python would bind to self
    step = getattr(module, "data_step", None) or module.hparams.get("data_step") or default_data_step
    if not callable(step) or isinstance(step, type):
        raise TypeError(
            f"data_step must be a DataStep(...) or a function of dataloader_iter, not {step!r}. "
            "Keep it in __init__: self.data_step = data_step."
        )
    return step


def hooks_see_gradients(module: pl.LightningModule) -> bool:
    """Whether the user's code runs between the backward pass and the update."""
    owners = [module, *module.trainer.callbacks]  # type: ignore[attr-defined]
    return any(hasattr(owner, hook) and is_overridden(hook, owner) for owner in owners for hook in _GRADIENT_HOOKS)


def hooks_see_batches(module: pl.LightningModule, hook: str) -> bool:
    """Whether the user's code gets a step's batches in `hook`, and so may change them. Lightning's own does not."""
    owners = [module, *module.trainer.callbacks]  # type: ignore[attr-defined]
    homes = (getattr(getattr(owner, hook), "__module__", None) or "" for owner in owners)
    return not all(home.startswith(PACKAGES) for home in homes)
