"""What a module and its optimizer have learned stays when the module is validated, tested or fitted again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, ref

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nemo_datastep.lightning import internals


@dataclass(frozen=True)
class _Kept:
    """The module's children that hold weights, and the setting that they were built for."""

    children: dict[str, ref[nn.Module]]
    setting: object


_kept: WeakKeyDictionary[pl.LightningModule, _Kept] = WeakKeyDictionary()


def keep_model(module: pl.LightningModule, setting: object) -> None:
    """From now on the module's weights are trained or loaded, so building them again would lose them."""
    children = {name: ref(child) for name, child in module.named_children() if list(child.parameters())}
    _kept[module] = _Kept(children, setting)


def kept_children(module: pl.LightningModule) -> dict[str, nn.Module]:
    """Empty if there are none, or if the user has taken one away or put another in its place."""
    children, kept = dict(module.named_children()), _kept.get(module)
    if kept is None or any(name not in children or children[name] is not one() for name, one in kept.children.items()):
        return {}
    return {name: children[name] for name in kept.children}


def has_lost_its_model(module: pl.LightningModule) -> bool:
    kept = _kept.get(module)
    return kept is not None and dict(module.named_children()).keys().isdisjoint(kept.children)


@contextmanager
def without_rebuilding(module: pl.LightningModule, setting: object) -> Iterator[None]:
    """Lightning calls `configure_model` for every fit and evaluation. Inside this, that leaves kept weights alone."""
    if not kept_children(module) or _kept[module].setting != setting:
        yield
        return
    vars(module)["configure_model"] = lambda: None
    try:
        yield
    finally:
        del vars(module)["configure_model"]


def put_back_if_replaced(module: pl.LightningModule, before: Mapping[str, nn.Module]) -> None:
    """In another setting `configure_model` has run, and may have replaced what `kept_children` gave before it."""
    if replaced := [name for name, child in before.items() if getattr(module, name, None) is not child]:
        for name in replaced:
            setattr(module, name, before[name])
        raise ValueError(
            f"configure_model() would replace the trained '{replaced[0]}', which was built for another strategy, "
            "layout or precision. Keep those as they were, or save a checkpoint and pass it as ckpt_path."
        )


@dataclass(frozen=True)
class Optimization:
    """`stepped` has, for each parameter, the tensor that the optimizer steps: itself, its master copy or a slice."""

    optimizer: Optimizer
    schedulers: Sequence[LRScheduler | ReduceLROnPlateau]
    stepped: Mapping[Tensor, Tensor]

    @torch.no_grad()
    def go_on_from(self, earlier: Optimization) -> None:
        """Take over the moments, the master weights and the place in the schedule. The settings stay the new ones."""
        is_same_model = any(parameter in earlier.stepped for parameter in self.stepped)
        if not is_same_model or type(self.optimizer) is not type(earlier.optimizer):
            return
        for parameter, stepped in self.stepped.items():
            before = earlier.stepped.get(parameter)
            if before is None or before.shape != stepped.shape:
                continue
            if before is not stepped:
                stepped.copy_(before)
            if before in earlier.optimizer.state:
                self.optimizer.state[stepped] = earlier.optimizer.state[before]
        internals.note_update(self.optimizer)
        for scheduler, scheduler_before in zip(self.schedulers, earlier.schedulers, strict=False):
            if type(scheduler) is type(scheduler_before):
                _catch_up(scheduler, scheduler_before)


def _catch_up(scheduler: LRScheduler | ReduceLROnPlateau, earlier: LRScheduler | ReduceLROnPlateau) -> None:
    """A schedule that goes by the step is run up to it, since a larger `max_steps` may have made it a longer one."""
    if not isinstance(scheduler, ReduceLROnPlateau) and hasattr(scheduler, "last_epoch"):
        for _ in range(earlier.last_epoch - scheduler.last_epoch):
            scheduler.step()
        return
    scheduler.load_state_dict(earlier.state_dict())
    for group, group_before in zip(scheduler.optimizer.param_groups, earlier.optimizer.param_groups, strict=False):
        group["lr"] = group_before["lr"]
