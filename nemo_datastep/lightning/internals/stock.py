"""What stock Lightning is doing with a loader or a step.

The step and the feed ask here, so this file does not import Lightning.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from nemo_datastep import live
from nemo_datastep.lightning.internals import PACKAGES, Private, Trainer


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
    packages = [sys.modules[f"{package}.loops"] for package in PACKAGES if f"{package}.loops" in sys.modules]
    if not packages or get_worker_info() is not None:
        return Reading()
    fetchers = tuple(package.fetchers._DataFetcher for package in packages)
    prefetchers = tuple(package.fetchers._PrefetchDataFetcher for package in packages)
    loops = tuple(package._Loop for package in packages)

    is_fetched = False
    is_one_ahead = False
    for caller, method in _calling_objects(sys._getframe(2)):
        kind = type(caller)  # isinstance() would run the attribute hooks of a user's object.
        if issubclass(kind, unless_inside):
            break
        if issubclass(kind, fetchers):
            is_fetched = True
        if issubclass(kind, prefetchers) and method == "__iter__":
            is_one_ahead = True
        if is_fetched and issubclass(kind, loops):
            return _reading_by(caller.trainer, loader, is_one_ahead)
    return Reading(is_one_ahead)


def _calling_objects(innermost: FrameType) -> Iterator[tuple[Private, str]]:
    """The object and the name of each method on the stack, from the inside out."""
    for frame, _ in walk_stack(innermost):
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self"), frame.f_code.co_name


def _reading_by(trainer: Trainer, loader: object, is_one_ahead: bool) -> Reading:
    if not trainer.training:
        return Reading(is_one_ahead, evaluates=True)
    return Reading(
        is_one_ahead,
        is_in_step=trainer.world_size > 1 and not live.runs_megatron(),
        accumulates=trainer.accumulate_grad_batches,
        dropped_state=_state(trainer, loader),
    )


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
