"""Have a model of transformers give its loss through our head, which never holds a row's logits.

Models do different things to their logits: Granite scales them, Gemma caps them. So while a model runs, a stand-in
takes its head's place and returns logits without values, which note what is done to them. The loss is then computed
before the model's call ends, where FSDP2 has the weights at hand and sees the result.

Only the operations in `_ELEMENTWISE` are noted. At any other, the real logits are computed, and used from then on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_map_only

from nemo_datastep.head import Head, Positions, head_loss
from nemo_datastep.head.watchers import is_watched, output_is_watched
from nemo_datastep.running import fsdp_internals

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HOOKS = "_hooks_for_the_head"
# With numbers or dtypes as their other arguments, these treat every logit alike.
_ELEMENTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "float", "to", "contiguous"}


def add_hooks(model: PreTrainedModel) -> None:
    """A call whose `packing` has positions then returns their `loss`, or else `logits` [1, positions, vocabulary]."""
    if not hasattr(model, _HOOKS):
        hooks = _Hooks()
        setattr(model, _HOOKS, hooks)
        model.register_forward_pre_hook(hooks.before, with_kwargs=True)
        model.register_forward_hook(hooks.after, prepend=True, always_call=True)


class _Hooks:
    def __init__(self) -> None:
        self._replaced: tuple[str, _StandIn] | None = None

    def before(self, model: PreTrainedModel, _: object, kwargs: dict[str, Any]) -> None:
        positions = getattr(kwargs.get("packing"), "positions", None)
        head = model.get_output_embeddings()
        name = next((name for name, child in model.named_children() if child is head), None)
        if positions is not None and name is not None:
            stand_in = _StandIn(head, positions, _may_defer(model, head))
            self._replaced = name, stand_in
            vars(model)[name] = stand_in  # That hides the submodule from `self.lm_head`, and from nothing else.

    def after(self, model: PreTrainedModel, _: object, output: Any) -> object:
        if self._replaced is None:
            return None
        (name, stand_in), self._replaced = self._replaced, None
        del vars(model)[name]
        logits = getattr(output, "logits", None)  # After an error there is no output.
        if not isinstance(logits, _DeferredLogits):
            return None
        if logits.computed is not None:
            return dataclasses.replace(output, logits=logits.computed)
        return dataclasses.replace(output, loss=stand_in.loss(logits.recipe), logits=None)


def _may_defer(model: nn.Module, head: nn.Module) -> bool:
    is_linear = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    is_seen = is_watched(head) or output_is_watched(model)
    return is_linear and not is_seen and not _rounds_its_output(head) and not _rounds_its_output(model)


def _rounds_its_output(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) and fsdp_internals.policy_of(module).output_dtype not in (None, torch.float32)


@dataclass(frozen=True)
class _Recipe:
    """How logits would be computed: by the head from `hidden`, and then through each of `steps`."""

    head: nn.Module
    hidden: Tensor
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()

    def finish(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step(logits)
        return logits


class _DeferredLogits(Tensor):
    recipe: _Recipe
    computed: Tensor | None = None  # It is kept, since the model may change it in place.

    @classmethod
    def of(cls, recipe: _Recipe) -> _DeferredLogits:
        logits = cast(_DeferredLogits, torch.empty(0).as_subclass(cls))
        logits.recipe = recipe
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        logits, *others = args or [None]
        has_plain_arguments = not kwargs and all(isinstance(other, (int, float, torch.dtype)) for other in others)
        is_deferred = isinstance(logits, cls) and logits.computed is None
        if is_deferred and has_plain_arguments and function.__name__ in _ELEMENTWISE:
            steps = *logits.recipe.steps, lambda values: function(values, *others)
            return cls.of(dataclasses.replace(logits.recipe, steps=steps))
        # The model does something else with them, so it gets the real ones after all.
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _compute(self) -> Tensor:
        if self.computed is None:
            self.computed = self.recipe.finish(self.recipe.head(self.recipe.hidden[None]))
        return self.computed


class _StandIn:
    def __init__(self, head: nn.Module, positions: Positions, may_defer: bool) -> None:
        self._head, self._positions, self._may_defer = head, positions, may_defer

    def __getattr__(self, name: str) -> object:
        return getattr(self._head, name)  # Some models look at its weight's dtype.

    def __call__(self, hidden: Tensor) -> Tensor:
        selected = self._positions.select(hidden)
        if self._may_defer and not torch.compiler.is_compiling():  # It cannot trace logits without values.
            return _DeferredLogits.of(_Recipe(self._head, selected))
        return self._head(selected[None])

    def loss(self, recipe: _Recipe) -> Tensor:
        """Through a call of the head, around which FSDP2 gathers the weight if the head is sharded by itself."""
        layer = cast(nn.Linear, self._head)
        head = Head(recipe.finish if recipe.steps else None)

        def forward(hidden: Tensor) -> Tensor:
            losses = head_loss(hidden, layer.weight, layer.bias, self._positions, head)
            return losses.each if self._positions.weights is None else losses.total

        vars(layer)["forward"] = forward
        try:
            return layer(recipe.hidden)
        finally:
            del vars(layer)["forward"]
