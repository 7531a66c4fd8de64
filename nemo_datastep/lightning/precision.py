"""Backward, clipping and the optimizer step, handed to megatron-core."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, FP32Optimizer, OptimizerConfig

from nemo_datastep.lightning import internals
from nemo_datastep.lightning.options import refuse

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
        self._optimizer: Any = None

    def module_init_context(self) -> AbstractContextManager[Any]:
        return internals.default_dtype(self.dtype) if self.dtype is torch.bfloat16 else nullcontext()

    def adopt(self, optimizer: torch.optim.Optimizer, allows_update: Callable[[], bool]) -> None:
        """Put the user's optimizer inside megatron-core's. Schedulers go on working on the inner one."""
        if any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__):
            raise refuse("ZeroRedundancyOptimizer", "a checkpoint would lack its moments; return a plain optimizer")
        bf16, self._allows_update = self.dtype is torch.bfloat16, allows_update
        config = OptimizerConfig(bf16=bf16, params_dtype=self.dtype, clip_grad=0.0)
        if bf16:
            self._optimizer = Float16OptimizerWithFloat16Params(optimizer, config, None, None)
        else:
            self._optimizer = FP32Optimizer(optimizer, config, None)

    def backward(self, *_: Any, **__: Any) -> None:
        # The schedule has run it. Its gradients sat in `main_grad`, out of reach of Lightning's zero_grad.
        self._optimizer.prepare_grads()

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **_: Any) -> Any:  # type: ignore[override]
        loss = internals.run_closure(self, model, optimizer, closure)
        if not self._allows_update():
            internals.note_update(optimizer)
            return loss
        if self.dtype is torch.bfloat16:
            _refresh_master_weights(model)
        self._optimizer.step_with_ready_grads()
        return loss

    def clip_grad_by_norm(self, optimizer: Any, clip_val: int | float) -> None:
        self._optimizer.clip_grad_norm(clip_val)  # the norm of the whole model, not of this rank's part


@torch.no_grad()
def _refresh_master_weights(model: torch.nn.Module) -> None:
    """Take over weights that were set since the last update, which would otherwise put the old ones back.

    No counter shows a write to `.data`, so the values are compared, on the device and without a wait.
    """
    for parameter in model.parameters():
        master = getattr(parameter, "main_param", None)
        if master is not None and type(parameter) is torch.nn.Parameter:  # a quantized one never equals its master
            torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)
