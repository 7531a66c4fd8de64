"""What a module and its optimizer have learned stays when the module is validated, tested or fitted again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nemo_datastep.lightning.internals import loops


@dataclass(frozen=True)
class _Learned:
    """parts: the submodules with weights that were trained or loaded, however they are wrapped since.
    built_for: the strategy, process groups and precision in which those can run.
    """

    parts: WeakSet[nn.Module]
    built_for: object


_learned: WeakKeyDictionary[pl.LightningModule, _Learned] = WeakKeyDictionary()


def note_learning(module: pl.LightningModule, built_for: object) -> None:
    """From now on the module's weights are trained or loaded, so building them again would lose them."""
    owners = {part: list(part.parameters(recurse=False)) for part in module.modules() if part is not module}
    trained = [part for part, own in owners.items() if any(parameter.requires_grad for parameter in own)]
    _learned[module] = _Learned(WeakSet(trained or [part for part, own in owners.items() if own]), built_for)


class Building:
    """Lightning calls `configure_model` for every fit and evaluation. This decides what comes of one such call.

    - If the module holds learned weights that were built for this run too, the call is left out.
    - If they were built for another, it is made, and may replace them only with a checkpoint to load.
    - If the user has taken them away, it is made, and the Trainer that trained them refuses to go on.
    """

    def __init__(self, module: pl.LightningModule, built_for: object) -> None:
        learned = _learned.get(module)
        self._module = module
        self._holders = {} if learned is None else _children_that_hold(module, learned.parts)
        self._fits = learned is not None and learned.built_for == built_for
        self._were_taken_away = learned is not None and not self._holders

    @contextmanager
    def around_the_call(self) -> Iterator[None]:
        if not (self._holders and self._fits):
            yield
            return
        vars(self._module)["configure_model"] = lambda: None
        try:
            yield
        finally:
            del vars(self._module)["configure_model"]

    def check_nothing_is_lost(self, steps_trained: int) -> None:
        """Call afterwards, unless a checkpoint is loaded. What was replaced is put back before this raises."""
        replaced = [name for name, child in self._holders.items() if getattr(self._module, name, None) is not child]
        for name in replaced:
            setattr(self._module, name, self._holders[name])
        if replaced:
            raise ValueError(
                f"configure_model() would replace the trained '{replaced[0]}', which was built for another strategy, "
                "layout or precision. Keep those as they were, or save a checkpoint and pass it as ckpt_path."
            )
        if self._were_taken_away and steps_trained:
            raise ValueError(
                "configure_model() replaced the trained model, which the module no longer held, with a new one. "
                "Pass a ckpt_path, or begin anew with a new Trainer."
            )


def _children_that_hold(module: pl.LightningModule, parts: WeakSet[nn.Module]) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if any(part in parts for part in child.modules())}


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
        loops.note_update(self.optimizer)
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
