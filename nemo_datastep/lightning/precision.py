"""Backward, clipping and the optimizer step, handed to megatron-core."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from megatron.core.distributed import DistributedDataParallel
from torch.nn.utils import clip_grad

from nemo_datastep.lightning.internals import loops, setting_up
from nemo_datastep.lightning.options import refuse
from nemo_datastep.megatron.optimizer import Updater

_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16}


class MegatronPrecision(Precision):
    """fp32, or Megatron's bf16: bf16 weights and activations, fp32 gradients and master weights."""

    def __init__(self, chosen: Precision) -> None:
        super().__init__()
        if type(chosen) not in (Precision, MixedPrecision, HalfPrecision, DoublePrecision):
            raise refuse(f"the plugin {type(chosen).__name__}", "use precision='32-true' or 'bf16-mixed'")
        if chosen.precision not in _DTYPES:
            raise refuse(f"precision='{chosen.precision}'", "use '32-true' or 'bf16-mixed'")
        self.precision, self.dtype = chosen.precision, _DTYPES[chosen.precision]

    def module_init_context(self) -> AbstractContextManager[Any]:
        return setting_up.default_dtype(self.dtype) if self.dtype is torch.bfloat16 else nullcontext()

    def adopt(
        self,
        optimizer: torch.optim.Optimizer,
        ddp: Sequence[DistributedDataParallel],
        allows_update: Callable[[], bool],
        has_hooks: bool,
    ) -> None:
        if any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__):
            raise refuse(
                "ZeroRedundancyOptimizer", "a checkpoint would lack its moments; use distributed_optimizer=True"
            )
        self.updater, self._allows_update = Updater(optimizer, ddp, self.dtype is torch.bfloat16), allows_update
        self._has_hooks = has_hooks

    def backward(self, *_: object, **__: object) -> None:
        # The schedule has run it. Its gradients sat in `main_grad`, out of reach of Lightning's zero_grad.
        self.updater.take_gradients(show=self._has_hooks)

    def optimizer_step(self, optimizer: object, model: object, closure: Callable[[], object], **_: object) -> object:  # type: ignore[override]
        with self._refusing_partial_norms() if self._has_hooks else nullcontext():
            loss = loops.run_closure(self, model, optimizer, closure)
        self.updater.take_replaced_gradients()
        self.updater.step() if self._allows_update() else loops.note_update(optimizer)
        return loss

    def _refusing_partial_norms(self) -> AbstractContextManager[object]:
        scale = clip_grad._clip_grads_with_norm_

        def checked(parameters: Sequence[torch.Tensor], max_norm: float, *args: Any, **kwargs: Any) -> None:
            if math.isfinite(max_norm) and self.updater.are_partial(parameters):
                raise refuse(
                    "torch's clip_grad_norm_ on one rank's part of the gradient",
                    "use Trainer(gradient_clip_val=...), or self.clip_gradients in configure_gradient_clipping",
                )
            scale(parameters, max_norm, *args, **kwargs)

        return patch.object(clip_grad, "_clip_grads_with_norm_", checked)

    def clip_grad_by_norm(self, optimizer: object, clip_val: int | float) -> None:
        self.updater.take_replaced_gradients()
        self.updater.clip(clip_val)

    def clip_grad_by_value(self, optimizer: torch.optim.Optimizer, clip_val: int | float) -> None:
        self.updater.take_replaced_gradients()
        super().clip_grad_by_value(optimizer, clip_val)
