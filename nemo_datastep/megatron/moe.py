"""Make a mixture of experts' auxiliary losses those of the samples alone: at any layout, and without padding."""

from __future__ import annotations

import functools
from contextlib import nullcontext

import torch
from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.megatron import compat
from nemo_datastep.step import tree
from nemo_datastep.step.host import to_device
from nemo_datastep.step.share import Part, refuse


def routers_of(chunk: nn.Module) -> list[Router]:
    return [module for module in chunk.modules() if isinstance(module, Router)]


def adapt_routers(chunk: nn.Module) -> None:
    """Call once for a chunk."""
    routers = routers_of(chunk)
    for router in routers:
        router.calculate_per_token_loss = True  # it read the config when it was built
        compat.mend_router(router)
    if counting := [router for router in routers if _counts_tokens(router)]:
        padding = _Padding()
        chunk.register_forward_pre_hook(padding.begin)
        chunk.register_forward_hook(padding.end)
        for router in counting:
            router.register_forward_pre_hook(padding.tell)
            router.forward = functools.partial(padding.route, router)


def _counts_tokens(router: Router) -> bool:
    config = router.config
    return bool(router.is_aux_loss_enabled() or config.moe_z_loss_coeff or config.moe_router_enable_expert_bias)


class _Padding:
    """Hands the running microbatch's padding to the routers, whoever calls the chunk.

    The model's own `padding_mask` would not do: it reaches neither MTP's layers nor a user's own chunk.
    """

    def __init__(self) -> None:
        self._mask: Tensor | None = None
        self._is_empty = False  # then a balance loss would be 0 / 0

    def begin(self, chunk: nn.Module, _: object) -> None:
        part, self._mask = _running_part(), None
        is_filler = (scope := live.current_scope()) is not None and scope.is_filler
        self._is_empty = is_filler or (part is not None and part.padding is not None and not part.rows.real().any())
        if part is None or not chunk.training or part.padding is None or self._is_empty:
            return
        if compat.ROUTER_TAKES_PADDING:
            self._mask = to_device(part.padding, next(chunk.parameters()).device)
        else:
            refuse(
                "The batch has padding, which this release's MoE routers would count in their auxiliary losses. "
                "Use megatron-core 0.16 or later, or rows that need no padding."
            )

    def end(self, _: nn.Module, __: object, output: object) -> None:
        mask, is_empty = self._mask, self._is_empty

        def restore(_: Tensor) -> None:  # for layers that are recomputed, by when other microbatches have run
            self._mask, self._is_empty = mask, is_empty

        for tensor in tree.leaves(output).values():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(restore)

    def route(self, router: Router, *args: object, **kwargs: object) -> object:
        with compat.uncounted(router) if self._is_empty else nullcontext():
            return type(router).forward(router, *args, **kwargs)

    def tell(self, router: Router, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        hidden, given = inputs[0], inputs[1] if len(inputs) > 1 else None
        if (mask := self._mask) is None:
            # Without a mask, the global balance loss takes every DP rank to have as many tokens as this one.
            if given is None and compat.ROUTER_TAKES_PADDING and router.get_aux_loss_coeff("global_aux_loss"):
                return hidden, hidden.new_zeros(hidden.shape[:2], dtype=torch.bool), *inputs[2:]
            return None
        mask = mask.reshape(-1, 1) if hidden.shape[1] == 1 else mask.T  # packed rows reach the model as one
        if router.config.sequence_parallel:
            mask = mask.chunk(router.tp_group.size())[router.tp_group.rank()]
        if mask.shape != hidden.shape[:2]:  # the chunk runs on other tokens than the batch's
            return None
        return hidden, mask if given is None else torch.logical_or(mask, given), *inputs[2:]


def _running_part() -> Part | None:
    if (scope := live.current_scope()) is None:
        return None
    return scope.running or next((known.part for known in scope.carried or ()), None)
